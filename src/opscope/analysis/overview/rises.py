"""Which modules grow over steps, from which step on, and which of them began it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from opscope.analysis.inspection.index import Process
from opscope.analysis.overview import charts
from opscope.analysis.overview.measures import Measure
from opscope.analysis.overview.results import Chart, Point, Rise
from opscope.analysis.results import TrendPoint
from opscope.analysis.why import growth
from opscope.recording.records import Site

_LEAST_FACTOR = 30
_LEAST_PEAK = 100  # what starts at zero, as an adapter's output does, grows by any factor
_USUAL_STEPS = 64
_MOST_SITES, _MOST_POINTS = 128, 1000


class _Growth(NamedTuple):
    before: TrendPoint
    first: int  # the step at which it leaves its usual range
    under_way: int  # and that by which it has grown by the least factor
    peak: TrendPoint


def find_rises(
    process: Process, modules: Sequence[Chart], members: dict[str, charts.Members], harm: Site | None
) -> dict[str, Rise]:
    """By title, in the order in which they began. Gradients count only if no value grows, as they follow suit.

    What ran after the `harm` cannot have led to it.
    """
    (scales,) = process.select("steps", columns="coalesce(max(loss_scale) > 2 * min(loss_scale), false) AS vary")
    for at, label in enumerate(["values"] if scales["vary"] else ["values", "gradients"]):  # which carry the scale
        rough = {chart.title: own for chart in modules if (own := _growth(chart.curves[at].points))}
        rough = {
            title: own
            for title, own in rough.items()
            if own.peak.magnitude >= _LEAST_PEAK and not _may_be_a_total(own, members[title][label][0])
        }
        sites = [(title, own) for title in rough for own in members[title][label] if _has_range_to_grow(own)]
        # A chart's points are too far apart to tell which came first, so the ops are looked at step by step.
        sites.sort(key=lambda pair: (rough[pair[0]].first, pair[1].site["id"]))
        if rises := _closer_look(process, sites[:_MOST_SITES], rough, label, harm):
            return rises
    return {}


def _may_be_a_total(own: _Growth, measure: Measure) -> bool:
    """Outside the model, a sum of losses or of squared gradients rightly keeps pace with the steps."""
    return not measure.site["module"] and own.peak.magnitude < _LEAST_FACTOR * own.peak.step * own.before.magnitude


def _has_range_to_grow(measure: Measure) -> bool:
    return bool(measure.peak and measure.least and measure.peak[0] >= _LEAST_FACTOR * measure.least)


def _closer_look(
    process: Process, sites: list[tuple[str, Measure]], rough: dict[str, _Growth], label: str, harm: Site | None
) -> dict[str, Rise]:
    if not sites:
        return {}
    start, end = min(rough[title].before.step for title, _ in sites), max(rough[title].peak.step for title, _ in sites)
    steps = range(max(start - max(_USUAL_STEPS, (end - start) // 2), 0), end + 1)
    within = f"step BETWEEN {steps.start} AND {end}"
    if harm:
        within += f" AND coalesce(seq <= {harm.seq}, step <= {harm.step})"
    series = charts.series(process, [[own] for _, own in sites], math.ceil(len(steps) / _MOST_POINTS), set(), within)
    grown = [(own, *site) for site, points in zip(sites, series, strict=True) if (own := _growth(points))]
    if not (grown := [entry for entry in grown if not _may_be_a_total(entry[0], entry[2])]):
        return {}
    # A square shows a slow growth sooner than its source does. Of those that begin together, the first to run leads.
    earliest = min((own for own, _, _ in grown), key=lambda own: own.first)
    together = max(earliest.first, earliest.under_way - 1)
    grown.sort(key=lambda entry: (max(entry[0].first, together), entry[2].site["id"]))
    by_module: defaultdict[str, list[tuple[_Growth, Measure]]] = defaultdict(list)
    for own, title, measure in grown:
        by_module[title].append((own, measure))
    rises = {}
    for title, ((own, measure), *_) in by_module.items():
        frames = process.inner_frames(measure.site["id"])
        place = process.frame(frames[-1]) if frames else None
        figures = own.before.magnitude, own.peak.magnitude, own.peak.step
        rises[title] = Rise(own.first, label, measure.site["name"], place, *figures)
    return rises


def _growth(series: list[Point]) -> _Growth | None:
    """Up to the peak, whether by degrees or in one jump."""
    points = [TrendPoint(point.step, point.value) for point in series if point.value]
    points = points[: max(range(len(points)), key=lambda at: points[at].magnitude, default=0) + 1]
    if len(points) < 2:
        return None
    peak = points[-1]
    if tail := growth.rising_tail(points):
        at = points.index(growth.onset(points, tail)) + 1
    else:
        at = next(at for at, point in enumerate(points) if point.magnitude * math.sqrt(_LEAST_FACTOR) >= peak.magnitude)
    usual = [point.magnitude for point in points[:at][-_USUAL_STEPS:]]
    if not usual or peak.magnitude < _LEAST_FACTOR * statistics.median(usual) or peak.magnitude < 4 * max(usual):
        return None
    at = next(later for later in range(at, len(points)) if points[later].magnitude > max(usual))
    enough = _LEAST_FACTOR * statistics.median(usual)
    under_way = next(point.step for point in points[at:] if point.magnitude >= enough)
    return _Growth(points[at - 1], points[at].step, under_way, peak)
