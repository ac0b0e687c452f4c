"""How a difference grows: through the ops of its step, and over the steps that follow."""

import numpy as np

from opscope.analysis.diff.matching import Matching
from opscope.analysis.diff.relevance import Relevance
from opscope.analysis.diff.results import Stage, StepGrowth

_MOST_STAGES = 10
_FIRST_STEPS, _MOST_STEPS = 4, 100


def path_from(matching: Matching, relevance: Relevance, start: int) -> list[Stage]:
    """Some ops on a long way from the event `start` of run A to the end of its pass."""
    events = matching.events
    is_passed = (events.step == events.step[start]) & ~events.in_b & (np.arange(events.count) >= start)
    is_passed &= relevance.from_gradient == relevance.from_gradient[start]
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
        Stage(events.record(event), events.record(matching.partner[event]), float(matching.error[event]))
        for event in chosen
    ]


def over_steps(matching: Matching, first: int) -> list[StepGrowth]:
    """From step `first`: the next few steps, then evenly spaced ones up to the last."""
    events = matching.events
    compared = np.flatnonzero(matching.is_compared & ~events.in_b & (events.step >= first))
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
