"""A loss takes the softmax of what is a softmax already, or picks classes along another axis than the softmax's."""

from collections.abc import Iterator
from typing import NamedTuple

from opscope.analysis.axes import dimensions_of
from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass
from opscope.analysis.training.placement import Placements, batch_lengths
from opscope.analysis.training.run import Run, shape_of
from opscope.analysis.training.values import BROADCASTS, Value, in_order
from opscope.recording.vocabulary import Kind

_FROM_LOGITS = ("softmaxcrossentropywithlogits", "sparsesoftmaxcrossentropywithlogits", "binarycrossentropywithlogits")
_PICKING = ("gather", "gathernd", "takealongaxis", "index")


class _Softmax(NamedTuple):
    logits: Value
    result: Value  # for one that is written out in logarithms, only the sum of its exponentials
    axis: int | None
    gives_probabilities: bool


def softmax_misuse(run: Run) -> Iterator[Finding]:
    run.require_passes()
    for one in run.latest_passes:
        softmaxes = [*filter(None, (_softmax_at(own) for own in one.computed if own in one.trained and own.is_forward))]
        probabilities = {own.result for own in softmaxes if own.gives_probabilities}
        twice = [
            (first, second)
            for second in softmaxes
            for first in probabilities.intersection(second.logits.sources())
            if _is_for_loss(one, second)
        ]
        for first, second in twice:
            text = (
                f"The softmax here gives probabilities, and {second.result.op.name} at "
                f"{run.line(second.result.op.stack)} takes them for logits. Scores between 0 and 1 cannot make a class "
                "likely, so the loss stays high and the gradients are small."
            )
            yield run.finding(first, "certain", text, "Give the loss the logits, and take the softmax only to predict.")
        for softmax in () if twice else softmaxes:
            yield from _along_the_batch(run, one, softmax)


def _softmax_at(value: Value) -> _Softmax | None:
    if not value.inputs:
        return None
    logits, rank = value.inputs[0], len(value.inputs[0].shape or ())
    if value.primitive in _FROM_LOGITS:
        return _Softmax(logits, value, None, False)
    if value.kind in (Kind.SOFTMAX, Kind.LOGSUMEXP) and value.primitive != "sub":
        axes = dimensions_of(value, rank) or [rank - 1]
        return _Softmax(logits, value, axes[0], value.kind == Kind.SOFTMAX and "log" not in value.primitive)
    if value.kind == Kind.DIV and len(value.inputs) == 2 and logits.primitive == "exp":
        total = _unbroadcast(value.inputs[1])
        return _written_out(total, value, gives_probabilities=True) if total.inputs[:1] == [logits] else None
    return _written_out(_unbroadcast(logits), value, gives_probabilities=False) if value.kind == Kind.LOG else None


def _written_out(total: Value, result: Value, *, gives_probabilities: bool) -> _Softmax | None:
    if total.kind != Kind.SUM or not total.inputs or total.inputs[0].primitive != "exp" or not total.inputs[0].inputs:
        return None
    logits = total.inputs[0].inputs[0]
    if logits.primitive == "sub" and len(logits.inputs) == 2 and (logits.inputs[1].size or 0) < (logits.size or 0):
        logits = logits.inputs[0]  # less its maximum
    axes = dimensions_of(total, len(logits.shape or ())) or []
    return _Softmax(logits, result, axes[0] if len(axes) == 1 else None, gives_probabilities)


def _unbroadcast(value: Value) -> Value:
    while value.inputs and (value.primitive in BROADCASTS or value.source):
        value = value.inputs[0]
    return value


def _is_for_loss(one: Pass, softmax: _Softmax) -> bool:
    """Unlike weights of attention or of a gate, which other values are multiplied by."""
    later = one.after(softmax.result)
    takes_logarithm = not softmax.gives_probabilities or any(own.kind in (Kind.LOG, Kind.LOSS) for own in later)
    return takes_logarithm and not one.has_layer_after(softmax.result)


def _along_the_batch(run: Run, one: Pass, softmax: _Softmax) -> Iterator[Finding]:
    logits, shape, axis = softmax.logits, softmax.logits.shape or (), softmax.axis
    if axis is None or not 0 <= axis < len(shape) or (length := shape[axis]) not in batch_lengths(one):
        return
    # With no other axis it ranks the examples, and with two of the batch's it is contrastive.
    if logits.size == length or shape.count(length) > 1 or not _is_for_loss(one, softmax):
        return
    placements = Placements(one, length)
    picks = [own for own in in_order(one.after(softmax.result)) if _picks_classes(one, own, softmax, placements)]
    if picks and placements.own_axis(logits) == axis and not placements.of[logits].is_guess:
        text = (
            f"This softmax of {shape_of(logits)} runs along the axis of the {length} examples, while the loss at "
            f"{run.line(picks[0].op.stack)} picks a class for each example. So the examples compete with each other, "
            "and the classes do not."
        )
        yield run.finding(softmax.result, "certain", text, "Take the softmax along the axis of the classes.")


def _picks_classes(one: Pass, value: Value, softmax: _Softmax, placements: Placements) -> bool:
    scores = [own for own in value.inputs if own in one.trained and own.size == softmax.logits.size]
    labels = [own for own in value.inputs if one.is_data(own) and placements.own_axis(own) is not None]
    if len(scores) != 1 or not labels:
        return False
    if value.kind == Kind.CROSS_ENTROPY or value.primitive in _PICKING:
        return True
    # By labels that are one-hot, and were not themselves normalised over the batch.
    is_normalised = any(_softmax_at(own) for own in labels[0].sources())
    return value.kind in (Kind.MUL, Kind.XLOGY, Kind.LOSS) and labels[0].size == scores[0].size and not is_normalised
