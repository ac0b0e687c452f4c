"""Tells what a program only logs about its model's result from what it goes on to compute."""

from opscope.analysis.diff.events import Events
from opscope.analysis.diff.ports.twins import Twins
from opscope.recording.vocabulary import Kind

_MOST_VISITED = 200


def is_statistic(twins: Twins, event: int) -> bool:
    """It leads only to single numbers, and from a shared value to those nothing else is read, such as labels."""
    events = twins.events
    after = following(events, event)
    if any(events.size[own] > 1 and not events.has_reader[own] for own in after):
        return False
    ops = list(after)
    for op in ops:
        for source in events.inputs(op):
            if source in ops or (twins.agrees[source] and events.is_deep[source]):
                continue
            if events.is_deep[source] and len(ops) < 2 * _MOST_VISITED:
                ops.append(source)
            elif events.size[source] > 1 and events.min[source] != events.max[source] and not _is_saved(twins, source):
                return False
    return True


def checks_a_result(twins: Twins, event: int) -> bool:
    """It compares a result with the one that the other run has saved."""
    events = twins.events
    inputs = events.inputs(event)
    subtracts = events.facts(event).kind == Kind.SUB and bool(events.is_deep[inputs].any())
    return subtracts and any(_is_saved(twins, own) for own in inputs)


def _is_saved(twins: Twins, event: int) -> bool:
    """This run only reads it in, and the other computes it."""
    return bool(twins.agrees[event] and twins.events.is_deep[twins.partner[event]] and not twins.events.is_deep[event])


def following(events: Events, event: int) -> list[int]:
    """It, and the nearest ops of the forward pass that are computed from it."""
    found = [event]
    for op in found:
        readers = dict.fromkeys(events.readers(op)[:_MOST_VISITED].tolist()) if len(found) < _MOST_VISITED else {}
        found += [own for own in readers if not events.from_gradient[own] and own not in found]
    return found
