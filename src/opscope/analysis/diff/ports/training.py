"""Words a fork in the loss, the backward pass or the update, whose ops have no counterparts between frameworks."""

import math

from opscope.analysis.diff.expressions import Expressions
from opscope.analysis.diff.ports.reason import Reason, arguments
from opscope.analysis.diff.ports.statistics import following
from opscope.analysis.diff.results import Cause
from opscope.analysis.diff.updates import learning_rates, step_figure
from opscope.analysis.wording import number
from opscope.recording.vocabulary import Kind, Phase

_MOST_NUMBERS = 12
_MOST_VISITED = 200
_SMALL_FACTORS = range(2, 257)
_LOSSES = (Kind.CROSS_ENTROPY, Kind.CTC, Kind.LOSS)
_UPDATE_HINT = "Look at the learning rate and its schedule, the weight decay, the betas, the epsilon and any clipping."
_LOSS_HINT = "Look at the targets and any shift of them, at which of them count, and at the formula and its reduction."


def in_training(terms: Expressions, a: int, b: int) -> Reason:
    events = terms.events
    if events.facts(a).phase == events.facts(b).phase == Phase.BACKWARD:
        text = "The forward pass agrees, and the gradients part here."
        hint = "Look for a detach or a stop_gradient that only one run has, or for a gradient written by hand."
        return Reason(Cause.OP, a, b, text, (a, b), [hint], may_be_unlike=True)
    text = "The runs update a weight differently."
    details = learning_rates(events, a, b) or [_UPDATE_HINT]
    for run, op in (("A", a), ("B", b)):
        if events.facts(op).phase == Phase.OPTIMIZER and (numbers := _numbers_of_update(terms, op)):
            details.append(f"The update of {run} uses {', '.join(number(value, '.6g') for value in numbers)}.")
    return Reason(Cause.ATTRIBUTE, a, b, text, (a, b), details, may_be_unlike=True)


def in_loss(terms: Expressions, a: int, b: int) -> Reason | None:
    """If these ops only reduce the model's result to a loss, and the losses differ."""
    events = terms.events
    sides = [following(events, op) for op in (a, b)]
    if not all(events.is_deep[events.inputs(op)].any() for op in (a, b)) or any(
        events.facts(op).kind == Kind.MATMUL for ops in sides for op in ops[1:]
    ):
        return None
    ours, theirs = (step_figure(events, op, "loss") for op in (a, b))
    if None in (ours, theirs) and any(events.facts(op).kind in _LOSSES for ops in sides for op in ops):
        ours, theirs = (_last_number(terms, ops) for ops in sides)
    if ours is None or theirs is None or math.isclose(ours, theirs, rel_tol=1e-6):
        return None
    text = f"From the same predictions, the loss comes to {number(ours)} in A and {number(theirs)} in B."
    sizes = {int(events.size[own]) for ops in sides for op in ops for own in events.inputs(op)}
    details = _between_losses(ours, theirs, sizes) or [_LOSS_HINT, *arguments(events, a, b)]
    return Reason(Cause.OP, a, b, text, (a, b), details, may_be_unlike=True)


def _between_losses(ours: float, theirs: float, sizes: set[int]) -> list[str]:
    if math.isclose(ours, -theirs, rel_tol=1e-5):
        return ["They differ only in their sign."]
    ratio = max(ours / theirs, theirs / ours) if ours * theirs > 0 else 0
    # Any large ratio is near a whole number, so that must be a count of something.
    for whole in {size for size in sizes if size > 1}.union(_SMALL_FACTORS):
        if math.isclose(ratio, whole, rel_tol=1e-5):
            return [f"One is {number(whole, 'd')} times the other: look for a factor, or for a sum against a mean."]
    return []


def _last_number(terms: Expressions, ops: list[int]) -> float | None:
    """The one in which these ops end, unless that is a perplexity. Without a gradient, nothing else marks a loss."""
    events = terms.events
    computed = [op for op in ops if events.roundoff[op] and not (events.facts(op).only_moves or events.facts(op).slot)]
    ends = [op for op in computed if events.size[op] == 1 and not terms.users(op)]
    if len(ends) != 1 or terms.kind(ends[0]) == Kind.EXP or not math.isfinite(events.min[ends[0]]):
        return None
    return float(events.min[ends[0]])


def _numbers_of_update(terms: Expressions, event: int) -> list[float]:
    """Those of the update's ops that are linked to this one, without the trivial ones."""
    events, found = terms.events, [event]
    for op in found:
        linked = {*events.inputs(op), *events.readers(op)[:_MOST_VISITED].tolist()} - set(found)
        if len(found) < _MOST_VISITED and events.size[op] == events.size[event]:
            found += [
                own
                for own in linked
                if events.facts(own).phase == Phase.OPTIMIZER and events.step[own] == events.step[op]
            ]
    numbers = []
    for op in sorted(own for own in found if events.size[own] == events.size[event]):
        numbers += [*(value for value in events.attributes(op).values() if isinstance(value, float)), terms.number(op)]
    rounded = (float(f"{value:.6g}") for value in numbers if value is not None and abs(value) not in (0, 1))
    return list(dict.fromkeys(rounded))[:_MOST_NUMBERS]
