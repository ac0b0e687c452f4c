"""Words a fork in the loss, the backward pass or the update, whose ops have no counterparts between frameworks."""

import math

from opscope.analysis.diff.events import Events
from opscope.analysis.diff.expressions import Expressions
from opscope.analysis.diff.ports.reason import Reason, arguments
from opscope.analysis.diff.results import Cause
from opscope.analysis.wording import number
from opscope.recording.vocabulary import Kind, Phase

_MOST_NUMBERS = 12
_MOST_VISITED = 200


def in_training(terms: Expressions, a: int, b: int) -> Reason:
    events = terms.events
    if events.facts(a).phase == events.facts(b).phase == Phase.BACKWARD:
        text = "The forward pass agrees, and the gradients part here."
        hint = "Look for a detach or a stop_gradient that only one run has, or for a gradient written by hand."
        return Reason(Cause.OP, a, b, text, (a, b), [hint])
    text = "The runs update a weight differently."
    details = ["Look at the learning rate and its schedule, the weight decay, the betas, the epsilon and any clipping."]
    for run, op in (("A", a), ("B", b)):
        if numbers := _numbers_of_update(terms, op):
            details.append(f"The update of {run} uses {', '.join(number(value, '.6g') for value in numbers)}.")
    return Reason(Cause.ATTRIBUTE, a, b, text, (a, b), details)


def in_loss(events: Events, a: int, b: int) -> Reason | None:
    """If these ops only reduce the model's result to a loss, and the losses differ."""
    ours, theirs = (_loss_after(events, op) for op in (a, b))
    if ours is None or theirs is None or not ours * theirs > 0 or math.isclose(ours, theirs, rel_tol=1e-6):
        return None
    text = f"From the same values, the loss comes to {number(ours)} in A and {number(theirs)} in B."
    ratio = max(ours / theirs, theirs / ours)
    if 1.5 < ratio < 2**31 and math.isclose(ratio, round(ratio), rel_tol=1e-5):
        return Reason(
            Cause.OP,
            a,
            b,
            text,
            (a, b),
            [f"One is {number(round(ratio), 'd')} times the other, as a sum is against a mean."],
        )
    return Reason(Cause.OP, a, b, text, (a, b), arguments(events, a, b))


def _loss_after(events: Events, event: int) -> float | None:
    found = [event]
    for op in found:
        if len(found) > _MOST_VISITED or (op != event and events.facts(op).kind == Kind.MATMUL):
            return None
        found += [own for own in events.readers(op).tolist() if not events.from_gradient[own] and own not in found]
    rows = events.catalog(event).select("steps", f"step = {events.step[event]}")
    return rows[0]["loss"] if rows and events.is_deep[events.inputs(event)].any() else None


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
