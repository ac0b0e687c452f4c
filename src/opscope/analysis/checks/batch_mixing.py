"""A reshape puts the examples of a batch out of order, so a prediction is compared with the target of another."""

from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass
from opscope.analysis.training.placement import Placement, Placements, batch_lengths
from opscope.analysis.training.run import CannotLook, Run, shape_of
from opscope.analysis.training.values import Value, reachable
from opscope.recording.vocabulary import Kind

_COMPARING = ("gather", "takealongaxis")


def batch_mixing(run: Run) -> Iterator[Finding]:
    run.require_passes()
    batches = [(one, length) for one in run.latest_passes for length in batch_lengths(one)]
    if not batches:
        raise CannotLook("no batch of several examples was seen")
    for one, length in batches:
        placements = Placements(one, length)
        for value in _after_the_model(one):
            if (astray := _astray(one, placements, value)) and (reshape := astray.reshape) and reshape.is_forward:
                text = (
                    f"This reshape of {shape_of(reshape.inputs[0])} to {shape_of(reshape)} puts the {length} examples "
                    f"out of order. Where prediction and target meet, at {run.line(value.op.stack)}, a row of one does "
                    "not hold the same example as that row of the other."
                )
                remedy = "A reshape only regroups elements. Move the axes first, with a transpose, and then reshape."
                yield run.finding(reshape, "suspected" if astray.is_guess else "certain", text, remedy)


def _after_the_model(one: Pass) -> list[Value]:
    found = reachable([one.loss], lambda value: () if value.kind == Kind.MATMUL else one.inputs_of(value))
    return [value for value in one.computed if value in found and value.is_forward]


def _astray(one: Pass, placements: Placements, value: Value) -> Placement | None:
    """If the op compares a prediction with a target whose examples lie otherwise."""
    if not (value.is_pointwise or value.kind in (Kind.LOSS, Kind.CROSS_ENTROPY) or value.primitive in _COMPARING):
        return None
    placed = [own for own in value.inputs if own in placements.of]
    prediction = next((own for own in placed if own in one.trained), None)
    target = next((own for own in placed if one.is_data(own)), None)
    if not (prediction and target) or (prediction.shape or ())[:1] != (target.shape or ())[:1]:
        return None
    ours, theirs = placements.of[prediction], placements.of[target]
    if value.is_pointwise and prediction.size == target.size and ours.stride == theirs.stride:
        return None
    axes = placements.axis(prediction), placements.axis(target)
    if axes[0] == axes[1]:
        return None
    astray = [own for own in (ours, theirs) if own.has_impostor]
    if not astray and all(axes) and {own[0] for own in axes if own} == {0}:
        astray = [own for own in (ours, theirs) if own.reshape]  # the same rows, folded in two orders
    return astray[0] if astray else None
