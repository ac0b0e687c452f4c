"""Operands of shapes [N, 1] and [N] give [N, N], which the loss only averages."""

from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass
from opscope.analysis.training.run import Run, shape_of
from opscope.analysis.training.values import BROADCASTS, SUMS, Value
from opscope.recording.vocabulary import Kind

_AVERAGING = (Kind.SUM, Kind.MEAN, Kind.LOSS, Kind.NORM)
_LINEAR = (Kind.MUL, Kind.DIV, Kind.ADD, Kind.SUB, Kind.VIEW, Kind.CAST, *_AVERAGING)
_WIDENING = (*BROADCASTS, "reshape", "expanddims")


def loss_broadcast(run: Run) -> Iterator[Finding]:
    for one in run.require_passes():
        explained: set[Value] = set()
        for value in one.computed:
            if value in explained or not value.is_forward or not (pair := _crossed(value)):
                continue
            (column, row), length = pair, (pair[1].shape or ())[0]
            if _are_examples(one, *pair) and not _is_meant(run, one, value, *pair) and _is_averaged(one, value, length):
                explained |= one.after(value)
                text = (
                    f"{value.op.name} broadcasts {shape_of(column)} with {shape_of(row)}, so each of the {length} "
                    "examples is paired with every other, and the loss only averages the pairs."
                )
                remedy = f"Give both the same shape: drop the axis of length 1 from the {shape_of(column)}."
                yield run.finding(value, "certain", text, remedy)


def _crossed(value: Value) -> tuple[Value, Value] | None:
    """Two of its operands whose first axes have one length, and do not line up."""
    if not (value.is_pointwise or value.kind == Kind.LOSS) or len(value.inputs) < 2:
        return None
    operands = [own for own in (_as_given(value, own) for own in value.inputs) if own.shape and own.shape[0] > 1]
    for column in operands:
        for row in operands:
            wide, narrow = column.shape or (), row.shape or ()
            if len(wide) > len(narrow) and wide[0] == narrow[0] and wide[-len(narrow)] == 1:
                return column, row
    return None


def _as_given(value: Value, operand: Value) -> Value:
    """Before the framework broadcast it for this op."""
    while operand.primitive in _WIDENING and operand.op.caller == value.op.caller and operand.inputs:
        operand = operand.inputs[0]
    return operand


def _are_examples(one: Pass, column: Value, row: Value) -> bool:
    """Unlike a weight or a table of bins that happens to have the batch's length."""
    length = (row.shape or ())[0]

    def holds_examples(value: Value) -> bool:
        is_joined = value.kind == Kind.MOVE and len(value.inputs) == length  # one by one, as an episode's steps are
        return is_joined or (one.is_data(value) and length in (value.shape or ())[:2])

    data = [list(filter(holds_examples, one.behind(side))) for side in (column, row)]
    are_fresh = [any(own.origin.step == one.step or _is_a_part(own) for own in side) for side in data]
    return all(data) and are_fresh[0] == are_fresh[1]


def _is_a_part(value: Value) -> bool:
    """Of a data set that was split into batches beforehand."""
    return value.origin.kind == Kind.VIEW


def _is_meant(run: Run, one: Pass, value: Value, column: Value, row: Value) -> bool:
    if column.origin is row.origin:
        return True
    was_widened = column.source is not None and column.source.shape != column.shape and not one.is_given(column)
    is_label = one.is_data(column) and len(column.shape or ()) == 2
    is_for_this = run.line(column.op.stack) == run.line(value.op.stack) or (column.shape or ())[-1] != 1
    if was_widened and is_for_this and not (is_label or value.kind == Kind.LOSS):
        return True
    # Two scores of one model are compared on purpose.
    scorers = [one.behind(side) & one.weights.keys() for side in (column, row)]
    return {column, row} <= one.trained and value.kind in SUMS and scorers[0] == scorers[1]


def _is_averaged(one: Pass, pairs: Value, length: int) -> bool:
    """Whether nothing on its way to the loss tells one pair from another."""
    later = one.after(pairs)
    for value in later:
        given = [own for own in value.inputs if own in later or own is pairs]
        if all(own.size == 1 for own in given) or value.source:
            continue
        if all((own.shape or ()).count(length) < 2 for own in given):  # averaged along one axis already
            if value.kind not in _LINEAR and value.primitive != "neg":
                return False
        elif not (value.is_pointwise or value.kind in _AVERAGING) or any(
            _is_pair_mask(_as_given(value, own), length) for own in value.inputs if own not in given
        ):
            return False
    return not one.trained.isdisjoint({pairs, *later})


def _is_pair_mask(value: Value, length: int) -> bool:
    is_uniform = value.kind == Kind.FILL and value.primitive != "iota" and value.low == value.high
    return (value.shape or ()).count(length) > 1 and not (is_uniform or _crossed(value))
