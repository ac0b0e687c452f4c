"""A chart for each module, with those that tell most first."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from opscope.analysis.catalog import MissingRow
from opscope.analysis.dtypes import LIMITS
from opscope.analysis.inspection.index import Process
from opscope.analysis.overview import charts
from opscope.analysis.overview.allowance import Allowance
from opscope.analysis.overview.measures import Measure
from opscope.analysis.overview.results import Chart, Rise
from opscope.analysis.overview.rises import find_rises
from opscope.recording.records import Site
from opscope.recording.vocabulary import Phase

_POINTS = 60
_MOST, _NOTABLE, _NOTABLE_RISES = 500, 9, 6


def module_charts(
    process: Process, measures: dict[int, Measure], on_path: Sequence[str], harm: Site | None, allowance: Allowance
) -> list[Chart]:
    """The first to grow lead, then comes the origin's, and the others are in order of first use.

    Of those, the nearest to overflow are notable too.
    """
    members: dict[str, charts.Members] = {}
    for measure in measures.values():
        if measure.is_computed_float and (measure.peak or measure.bad_runs):
            phase = measure.site["phase"]
            title = measure.site["module"] or ("(optimizer)" if phase == Phase.OPTIMIZER else "(outside modules)")
            members.setdefault(title, {"values": [], "gradients": []})[charts.curve_of(measure)].append(measure)

    def interest(title: str) -> tuple[bool, float]:
        own = [measure for curve in members[title].values() for measure in curve]
        is_origin = any(measure.site["name"] in on_path[:1] for measure in own)
        return is_origin, max((m.peak[0] / LIMITS[m.site["dtype"]].largest for m in own if m.peak), default=-1)

    ranked = sorted(members, key=interest, reverse=True)
    if not ranked or max(interest(title)[1] for title in ranked[:2]) < 0:
        return []
    kept = set(allowance.first(ranked, _MOST, "modules, the farthest from overflow"))
    drawn = charts.charts(process, [plan for plan in members.items() if plan[0] in kept], _POINTS, set(on_path))
    drawn = [chart for chart in drawn if chart.steps or chart.bad_steps]
    rises: dict[str, Rise] = {}
    with suppress(MissingRow):
        rises = find_rises(process, drawn, members, harm)
    leading = list(dict.fromkeys([*list(rises)[:_NOTABLE_RISES], *(own for own in ranked[:1] if interest(own)[0])]))
    notable = kept if len(kept) <= _NOTABLE * 4 // 3 else set(list(dict.fromkeys(leading + ranked))[:_NOTABLE])
    drawn.sort(key=lambda chart: leading.index(chart.title) if chart.title in leading else len(leading))
    return [replace(chart, notable=chart.title in notable, rise=rises.get(chart.title)) for chart in drawn]
