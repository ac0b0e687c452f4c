"""Names the setting behind an update that differs, since its ops show only numbers that were derived from it."""

import math

from opscope.analysis.diff.events import Events
from opscope.analysis.wording import number


def step_figure(events: Events, event: int, name: str) -> float | None:
    """The loss or the learning rate of its step, if that was recorded."""
    rows = events.catalog(event).select("steps", f"step = {events.step[event]}")
    return rows[0].get(name) if rows else None


def learning_rates(events: Events, a: int, b: int) -> list[str]:
    """A sentence, if they are known to differ by more than a rounding to float32."""
    ours, theirs = (step_figure(events, op, "learning_rate") for op in (a, b))
    if ours is None or theirs is None or math.isclose(ours, theirs, rel_tol=1e-6):
        return []
    return [f"The learning rate of this step is {number(ours, '.7g')} in A and {number(theirs, '.7g')} in B."]
