"""A loss takes the softmax of what is a softmax already, or picks classes along another axis than the softmax's."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from opscope.analysis.axes import RESHAPES, dimensions_of
from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass
from opscope.analysis.training.placement import Placements, batch_lengths
from opscope.analysis.training.run import Run, shape_of
from opscope.analysis.training.values import BROADCASTS, Value, in_order
from opscope.recording.vocabulary import Kind

_FROM_LOGITS = ("softmaxcrossentropywithlogits", "sparsesoftmaxcrossentropywithlogits", "binarycrossentropywithlogits")
_PICKING = ("gather", "gathernd", "takealongaxis", "index")
_ALONG_THE_CLASSES = "Take the softmax along the axis of the classes."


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
            yield from list(_along_the_batch(run, one, softmax)) or _across_the_classes(run, one, softmax, softmaxes)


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
    if value.kind != Kind.LOG:
        return None
    total = logits.inputs[0] if logits.primitive == "abs" and logits.inputs else logits  # as in JAX's logsumexp
    return _written_out(_unbroadcast(total), value, gives_probabilities=False)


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
        yield run.finding(softmax.result, "certain", text, _ALONG_THE_CLASSES)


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


def _across_the_classes(run: Run, one: Pass, softmax: _Softmax, softmaxes: list[_Softmax]) -> Iterator[Finding]:
    """For any other axis, such as time, and for a batch that cannot be told by its length."""
    logits, shape = softmax.logits, softmax.logits.shape or ()
    if softmax.axis is None or not 0 <= softmax.axis < len(shape) or not _is_for_loss(one, softmax):
        return
    if any(other.axis != softmax.axis and other.logits.origin is logits.origin for other in softmaxes):
        return  # both axes of a contrastive matrix
    for pick in in_order(one.after(softmax.result)):
        scores = pick.inputs[0]
        axis = _axis_picked(pick) if scores.size == logits.size and _only_rearranges(softmax, scores) else None
        if axis is None or not _is_last_choice(one, pick) or _may_be_a_matching(scores):
            continue
        if _stride_and_length(scores.shape or (), axis) != _stride_and_length(shape, softmax.axis):
            text = (
                f"This softmax of {shape_of(logits)} runs along axis {softmax.axis}, while the loss at "
                f"{run.line(pick.op.stack)} picks a class along another. So the classes do not compete."
            )
            yield run.finding(softmax.result, "certain", text, _ALONG_THE_CLASSES)


def _only_rearranges(softmax: _Softmax, scores: Value) -> bool:
    """Whether the scores are the softmax or its logarithm, with each element in its place."""
    while scores is not softmax.result and len(scores.inputs) == 1 and scores.primitive in (*RESHAPES, "log", "clone"):
        scores = scores.inputs[0]
    is_written_out = scores.primitive == "sub" and softmax.result in map(_unbroadcast, scores.inputs[1:])
    return scores is softmax.result or (is_written_out and softmax.logits.size == scores.inputs[0].size)


def _axis_picked(pick: Value) -> int | None:
    before, after = pick.inputs[0].shape or (), pick.shape or ()
    if pick.primitive.startswith("nllloss"):
        return 1 if len(before) > 1 else None
    changed = [axis for axis, lengths in enumerate(zip(before, after, strict=False)) if lengths[0] != lengths[1]]
    is_pick = pick.primitive in _PICKING and len(before) == len(after) and len(changed) == 1 == after[changed[0]]
    return changed[0] if is_pick else None


def _is_last_choice(one: Pass, pick: Value) -> bool:
    """Of labels, after which there is only an average. Otherwise it may choose a time step, or an expert."""
    labels, later = pick.inputs[1:2], one.after(pick)
    is_averaged = all(own.size == 1 or (len(own.inputs) == 1 and own.primitive in (*RESHAPES, "neg")) for own in later)
    sums = (own for own in later if own.size == 1 and own.inputs[0].size != 1)
    return any(map(one.is_data, labels)) and is_averaged and all(own.kind in (Kind.SUM, Kind.MEAN) for own in sums)


def _may_be_a_matching(scores: Value) -> bool:
    """If the labels name each column of a square once, either axis will do."""
    return len(set((scores.shape or ())[-2:])) == 1


def _stride_and_length(shape: tuple[int, ...], axis: int) -> tuple[int, int]:
    return math.prod(shape[axis + 1 :]), shape[axis]
