"""The lines that come closest to overflow, and to underflow."""

from collections.abc import Iterable
from contextlib import suppress

from opscope.analysis.catalog import MissingRow
from opscope.analysis.dtypes import LIMITS, smallest_normal
from opscope.analysis.inspection.index import Process
from opscope.analysis.overview.measures import Measure
from opscope.analysis.overview.results import Margin
from opscope.analysis.overview.stacks import StackTable
from opscope.recording.vocabulary import Kind

NEAR = 16  # less room than this is worth a warning
_LINES, _FEWEST_OTHERS = 6, 2

# A site, its magnitude and the step that had it, and its room in its own dtype and in float16.
_Candidate = tuple[Measure, float, int, float, float]


def nearest_overflow(process: Process, measures: Iterable[Measure], stacks: StackTable) -> list[Margin]:
    found = []
    for measure in measures:
        if (peak := measure.peak) and peak[0]:
            own, half = (LIMITS[dtype].largest / peak[0] for dtype in (measure.site["dtype"], "float16"))
            found.append((measure, *peak, own, half))
    return _listed(process, found, stacks)


def nearest_underflow(process: Process, measures: Iterable[Measure], stacks: StackTable) -> list[Margin]:
    """By the largest element of a tensor, since a few tiny ones are ordinary. Zeros and constants do not count."""
    found = []
    for measure in measures:
        is_constant = measure.min == measure.max and (measure.runs > 1 or measure.site["kind"] == Kind.INPUT)
        if measure.least and measure.peak and measure.least <= min(measure.peak[0], 1) and not is_constant:
            own, half = (measure.least / smallest_normal(dtype) for dtype in (measure.site["dtype"], "float16"))
            found.append((measure, measure.least, measure.least_step, own, half))
    return _listed(process, found, stacks)


def _listed(process: Process, found: list[_Candidate], stacks: StackTable) -> list[Margin]:
    """Lines that are near their own limit, then those that float16 could not hold, then the nearest of the others."""
    nearest = _by_line(process, sorted(found, key=lambda entry: entry[3]), stacks)
    wider = (entry for entry in found if entry[4] < 1 and entry[3] >= NEAR)
    beyond = _by_line(process, sorted(wider, key=lambda entry: entry[4]), stacks)
    tight = {line: margin for line, margin in nearest.items() if margin.room < NEAR}
    listed = [*tight.values(), *(margin for line, margin in beyond.items() if line not in tight)]
    others = [margin for line, margin in nearest.items() if line not in tight and margin not in listed]
    return listed + others[: max(_LINES - len(listed), _FEWEST_OTHERS * (not tight))]


def _by_line(process: Process, ranked: list[_Candidate], stacks: StackTable) -> dict[object, Margin]:
    """The first op of each line. Of ops with the same room, the first is the one that made the value."""
    margins: dict[object, Margin] = {}
    seen = set()
    for measure, magnitude, step, room, room_in_float16 in ranked:
        site = measure.site
        if len(margins) == _LINES:
            break
        if site["stack"] in seen:
            continue
        seen.add(site["stack"])
        with suppress(MissingRow):
            frames = process.inner_frames(site["id"])
            call = stacks.call(process, frames[-1]) if frames else None
            text = call.text if call else None
            figures = step, magnitude, room, room_in_float16, measure.bad_runs
            margin = Margin(call, text, site["name"], site["dtype"], *figures)
            margins.setdefault((call.file, call.line) if call else site["name"], margin)
    return margins
