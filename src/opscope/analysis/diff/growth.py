"""How a difference grows: through the ops of its step, and over the steps that follow."""

from typing import Protocol

import numpy as np

from opscope.analysis.diff.events import Array, Events
from opscope.analysis.diff.results import Stage, StepGrowth
from opscope.recording.records import Frame

_MOST_STAGES = 10
_FIRST_STEPS, _MOST_STEPS = 4, 100


class Pairs(Protocol):
    """Each event's counterpart in the other run, however it was found."""

    events: Events
    partner: Array
    error: Array
    is_compared: Array
    agrees: Array
    differs: Array


def path_from(matching: Pairs, start: int) -> list[Stage]:
    """Some ops on a long way from the event `start` of run A to the end of its pass."""
    events = matching.events
    is_passed = (events.step == events.step[start]) & ~events.in_b & (np.arange(events.count) >= start)
    is_passed &= events.from_gradient == events.from_gradient[start]
    is_passed &= ~matching.agrees | (matching.error > 0)
    along = is_passed[events.source] & is_passed[events.reader]
    came_from, length = {start: start}, {start: 0}
    for source, reader in zip(events.source[along].tolist(), events.reader[along].tolist(), strict=True):
        if source in length and length[source] >= length.get(reader, 0):
            came_from[reader], length[reader] = source, length[source] + 1
    path = [max(length, key=lambda event: length[event])]
    while path[-1] != start:
        path.append(came_from[path[-1]])
    shown = [start] + [
        event
        for event in reversed(path[:-1])
        if matching.is_compared[event] and not (events.facts(event).only_moves or events.is_read_out[event])
    ]
    chosen = [shown[at] for at in np.unique(np.linspace(0, len(shown) - 1, _MOST_STAGES).round().astype(int))]
    for side, catalog in enumerate(events.catalogs):
        catalog.load_sites(events.facts(matching.partner[event] if side else event).id for event in chosen)
    return [
        Stage(events.record(a), events.record(b), float(matching.error[a]), _library(events, a), _library(events, b))
        for a, b in zip(chosen, matching.partner[chosen].tolist(), strict=True)
    ]


def _library(events: Events, event: int) -> Frame | None:
    return next((excerpt.frame for excerpt in events.excerpts(event)[1:]), None)


def over_steps(matching: Pairs, first: int) -> list[StepGrowth]:
    """From step `first`: the next few steps, then evenly spaced ones up to the last."""
    events = matching.events
    compared = np.flatnonzero(matching.is_compared & ~events.in_b & (events.step >= first))
    if not len(compared):
        return []
    compared = compared[np.argsort(events.step[compared], kind="stable")]
    steps, starts = np.unique(events.step[compared], return_index=True)
    ends = [*starts[1:], len(compared)]
    spaced = np.linspace(0, len(steps) - 1, _MOST_STEPS).round().astype(int)
    losses_a, losses_b = ({row["step"]: row["loss"] for row in catalog.select("steps")} for catalog in events.catalogs)
    found = []
    for at in np.union1d(spaced, np.arange(min(_FIRST_STEPS, len(steps)))):
        step, chosen = int(steps[at]), compared[starts[at] : ends[at]]
        errors = matching.error[chosen][matching.error[chosen] > 0]
        typical = float(np.quantile(errors, 0.5, method="lower")) if len(errors) else 0.0
        differing = int(matching.differs[chosen].sum())
        found.append(StepGrowth(step, len(chosen), differing, typical, losses_a.get(step), losses_b.get(step)))
    return found
