"""Operands of shapes [N, 1] and [N] give [N, N], which the loss only averages."""

from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass
from opscope.analysis.training.run import Run, shape_of
from opscope.analysis.training.values import BROADCASTS, Value, downstream, in_order, reachable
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
            column, row = pair
            length = (row.shape or (0,))[0]
            if (
                _are_examples(one, column, row)
                and not _is_asked_for(run, one, value, column, row)
                and _is_averaged(one, value, length)
            ):
                explained |= downstream(value, one.cone.__contains__)
                text = f"{value.op.name} broadcasts {shape_of(column)} with {shape_of(row)}, so each of the {length} examples is paired"
                text += " with every other, and the loss only averages the pairs. That pulls each prediction to the mean of the batch."
                yield run.finding(
                    value,
                    "certain",
                    text,
                    f"Give both the same shape: drop the axis of length 1 from the {shape_of(column)}.",
                )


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
    length = (row.shape or ())[:1]
    data = [
        [own for own in reachable([side], one.inputs_of) if one.is_data(own) and (own.shape or ())[:1] == length]
        for side in (column, row)
    ]
    are_fresh = [any(own.origin.step == one.step for own in side) for side in data]
    return all(data) and are_fresh[0] == are_fresh[1]


def _is_asked_for(run: Run, one: Pass, value: Value, column: Value, row: Value) -> bool:
    if column.origin is row.origin:
        return True
    added = column if column.source and column.source.shape != column.shape and not one.is_given(column) else None
    is_same_line = added is not None and run.line(added.op.stack) == run.line(value.op.stack)
    if added and value.kind != Kind.LOSS and not (one.is_data(column) and len(column.shape or ()) == 2):
        if is_same_line or (column.shape or (1,))[-1] != 1:
            return True
    # Two scores of one model are compared on purpose.
    scorers = [reachable([side], one.inputs_of) & one.weights.keys() for side in (column, row)]
    return (
        column in one.trained and row in one.trained and value.kind in (Kind.ADD, Kind.SUB) and scorers[0] == scorers[1]
    )


def _is_averaged(one: Pass, pairs: Value, length: int) -> bool:
    """Whether nothing on its way to the loss tells one pair from another."""
    later = downstream(pairs, one.cone.__contains__)
    for value in in_order(later):
        given = [own for own in value.inputs if own in later or own is pairs]
        rank = max((own.shape or ()).count(length) for own in given)
        if all(own.size == 1 for own in given):
            continue
        if rank < 2:  # averaged along one axis
            is_plain = value.kind in _LINEAR or value.primitive == "neg" or value.source is not None
        else:
            others = [_as_given(value, own) for own in value.inputs if own not in given]
            has_pair_mask = any(
                (own.shape or ()).count(length) > 1 and not _is_uniform(own) and not _crossed(own) for own in others
            )
            is_plain = not has_pair_mask and (
                value.is_pointwise or value.kind in _AVERAGING or value.source is not None
            )
        if not is_plain:
            return False
    return pairs in one.differentiated or any(own in one.trained for own in later)


def _is_uniform(value: Value) -> bool:
    return value.kind == Kind.FILL and value.primitive != "iota" and value.low == value.high
