"""What the comparison of two processes comes to, and what it could not compare."""

from dataclasses import dataclass, field

import numpy as np

from opscope.analysis.diff.distance import Tolerance
from opscope.analysis.diff.events import NONE, Events
from opscope.analysis.diff.results import Counts, Parting, Stage, StepGrowth
from opscope.recording.phrases import count

MOST_PARTINGS = 4
_MOST_SPANS = 4


@dataclass
class Outcome:
    """`doubts` are the reasons why agreement here would not show that the runs are the same."""

    counts: Counts
    steps: list[int]
    doubts: list[str]
    notes: list[str] = field(default_factory=list)
    partings: list[Parting] = field(default_factory=list)
    path: list[Stage] = field(default_factory=list)
    growth: list[StepGrowth] = field(default_factory=list)


def spans(numbers: list[int], noun: str) -> str:
    """Such as `steps 0 to 4, 7`."""
    runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1)
    texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_SPANS]]
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(texts)}{' and more' * (len(runs) > _MOST_SPANS)}"


def without_values(events: Events, tolerance: Tolerance | None) -> list[str]:
    doubts = []
    for run, is_own in (("A", ~events.in_b), ("B", events.in_b)):
        is_tensor = is_own & events.are(lambda site: site.roundoff)
        if not is_own.any():
            doubts.append(f"{run} holds no ops to compare")
        elif not (events.fingerprint[is_own] != NONE).any():
            ranges = count(int((is_tensor & events.is_measured).sum()), "result")
            doubts.append(
                f"{run} was recorded without --detail stats, so only shapes, NaN and Inf counts, and the minimum and "
                f"maximum could be compared, for {ranges} of {is_tensor.sum():,}"
            )
        elif (events.is_measured & (events.fingerprint == NONE) & is_own).any():
            doubts.append(f"some results of {run} have no fingerprint, and only their ranges were compared")
        elif tolerance and np.isnan(events.sketch[0][is_own]).all():
            doubts.append(f"{run} has no sketches, so a tolerant comparison cannot see the order of elements")
    return doubts
