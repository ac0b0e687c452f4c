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

_LINES = 6

# A site, its magnitude and the step that had it, and its room in its own dtype and in float16.
_Candidate = tuple[Measure, float, int, float, float]


def nearest_overflow(process: Process, measures: Iterable[Measure], stacks: StackTable) -> list[Margin]:
    found = []
    for measure in measures:
        if (peak := measure.peak) and peak[0]:
            own, half = (LIMITS[dtype].largest / peak[0] for dtype in (measure.site["dtype"], "float16"))
            found.append((measure, *peak, own, half))
    return _by_line(process, found, stacks)


def nearest_underflow(process: Process, measures: Iterable[Measure], stacks: StackTable) -> list[Margin]:
    """By the largest element of a tensor, since a few tiny ones are ordinary. Zeros and constants do not count."""
    found = []
    for measure in measures:
        is_constant = measure.min == measure.max and (measure.runs > 1 or measure.site["kind"] == Kind.INPUT)
        if measure.least and measure.peak and measure.least <= min(measure.peak[0], 1) and not is_constant:
            own, half = (measure.least / smallest_normal(dtype) for dtype in (measure.site["dtype"], "float16"))
            found.append((measure, measure.least, measure.least_step, own, half))
    return _by_line(process, found, stacks)


def _by_line(process: Process, found: list[_Candidate], stacks: StackTable) -> list[Margin]:
    """The op with the least room on each line. Of ops with the same room, the first is the one that made the value."""
    margins: dict[object, Margin] = {}
    seen = set()
    for measure, magnitude, step, room, room_in_float16 in sorted(found, key=lambda entry: entry[3]):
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
    return list(margins.values())
