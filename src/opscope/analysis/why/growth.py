"""Tells an overflow that built up over steps from one that came at once."""

import itertools
import statistics

from opscope.analysis.catalog import Catalog
from opscope.analysis.results import TrendPoint

_POINTS = 8
_FEWEST_POINTS = 3
_LEAST_GROWTH = 30
_LEAST_RISE = 1.05
_USUAL_SPREAD, _STEEP_RISE = 2, 2


def magnitudes(catalog: Catalog, name: str, before_step: int | None = None) -> list[TrendPoint]:
    """The largest finite magnitude of one tensor in each step, from its events or from their trends once dropped."""
    ids = ", ".join(str(row["id"]) for row in catalog.select("sites", "name = ?", name, columns="id"))
    if not ids:
        return []
    by_step: dict[int, float] = {}
    for table, step in (("trends", "last_step"), ("events", "step")):
        where = f"site IN ({ids}) AND isfinite(min) AND isfinite(max) AND {step} < ? GROUP BY 1"
        columns = f"{step} AS step, max(greatest(abs(min), abs(max))) AS magnitude"
        for row in catalog.select(table, where, 2**62 if before_step is None else before_step, columns=columns):
            by_step[row["step"]] = max(row["magnitude"], by_step.get(row["step"], 0.0))
    return [TrendPoint(step, magnitude) for step, magnitude in sorted(by_step.items())]


def losses(catalog: Catalog, before_step: int) -> list[TrendPoint]:
    """What there is to go by in guard mode, and for a tensor in compiled code, which has no range."""
    where, columns = "isfinite(loss) AND step < ? GROUP BY 1 ORDER BY 1", "step, max(abs(loss)) AS magnitude"
    return [TrendPoint(**row) for row in catalog.select("steps", where, before_step, columns=columns)]


def rising_tail(points: list[TrendPoint]) -> list[TrendPoint]:
    """A few points that show sustained growth up to the last step, over the longest span that has it. Or none."""
    best: list[TrendPoint] = []
    width = 1
    while width * _FEWEST_POINTS <= len(points):
        # The peak of each bucket, so that a value that oscillates as it grows still counts.
        ends = range(len(points), max(len(points) - width * _POINTS, width - 1), -width)
        peaks = [max(points[end - width : end], key=lambda point: point.magnitude) for end in ends]
        pairs = itertools.takewhile(
            lambda pair: pair[0].magnitude > pair[1].magnitude * _LEAST_RISE > 0, itertools.pairwise(peaks)
        )
        tail = peaks[: 1 + len(list(pairs))][::-1]
        if _is_sustained(tail) and (not best or _growth(tail) > 2 * _growth(best)):
            best = tail
        width *= 2
    return best


def _growth(tail: list[TrendPoint]) -> float:
    return tail[-1].magnitude / tail[0].magnitude


def _is_sustained(tail: list[TrendPoint]) -> bool:
    if len(tail) < _FEWEST_POINTS:
        return False
    # One jump among small rises is a spike.
    largest_jump = max(later.magnitude / earlier.magnitude for earlier, later in itertools.pairwise(tail))
    return _growth(tail) >= _LEAST_GROWTH and _growth(tail) / largest_jump >= 2


def onset(points: list[TrendPoint], tail: list[TrendPoint]) -> TrendPoint:
    """The last point that is still of the size that was usual before the rise which `tail` samples."""
    start = points.index(tail[0])
    usual = statistics.median(point.magnitude for point in points[: start + 1][-_POINTS * 2 :])
    is_usual = (point.magnitude <= _USUAL_SPREAD * usual and point.step < tail[-1].step for point in points)
    last_usual, at = [*itertools.compress(points, is_usual)][-1], len(points) - 1
    while at and points[at].magnitude > _STEEP_RISE * points[at - 1].magnitude > 0:
        at -= 1
    # A steep rise may follow a gentle one, as of a running sum that is still filling.
    is_main_rise = points[at].magnitude < _LEAST_GROWTH * last_usual.magnitude and at < len(points) - 1
    return points[at] if is_main_rise and (points[at].step > last_usual.step or not at) else last_usual
