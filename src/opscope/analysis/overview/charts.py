"""Magnitude over steps, for the origin and for each module, and the loss."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from opscope.analysis.catalog import among
from opscope.analysis.dtypes import LIMITS, narrowest
from opscope.analysis.inspection.index import Process
from opscope.analysis.inspection.tallies import ranges
from opscope.analysis.overview.allowance import Allowance
from opscope.analysis.overview.measures import Measure
from opscope.analysis.overview.results import Chart, Curve, Point
from opscope.recording.vocabulary import Phase

_POINTS, _MODULE_POINTS = 240, 60
_MOST_MODULES, _NOTABLE_MODULES = 500, 9

# A chart's title, and the sites behind each of its curves.
_Plan = tuple[str, dict[str, list[Measure]]]


def origin_chart(process: Process, measures: dict[int, Measure], name: str, inputs: Collection[str]) -> Chart | None:
    floats = [measure for measure in measures.values() if measure.site["dtype"] in LIMITS]
    own = [measure for measure in floats if measure.site["name"] == name]
    given = [measure for measure in floats if measure.site["name"] in inputs and measure.site["name"] != name]
    if not any(measure.least for measure in own + given):
        return None
    (chart,) = _charts(process, [(name, {"result": own, "inputs": given})], _POINTS, {name})
    return replace(chart, dtype=narrowest(measure.site["dtype"] for measure in own or given))


def whole_chart(process: Process, measures: dict[int, Measure]) -> Chart | None:
    curves: dict[str, list[Measure]] = {"values": [], "gradients": []}
    for measure in measures.values():
        if measure.peak:
            curves[_curve_of(measure)].append(measure)
    charts = _charts(process, [("all ops", curves)], _POINTS, set()) if any(curves.values()) else []
    return next((chart for chart in charts if len(chart.steps) > 1), None)


def module_charts(
    process: Process, measures: dict[int, Measure], on_path: Sequence[str], allowance: Allowance
) -> list[Chart]:
    """In order of first use. Those that the fault passed through first, or else nearest to overflow, are notable."""
    plans: dict[str, dict[str, list[Measure]]] = {}
    for measure in measures.values():
        if measure.is_computed_float and (measure.peak or measure.bad_runs):
            phase = measure.site["phase"]
            title = measure.site["module"] or ("(optimizer)" if phase == Phase.OPTIMIZER else "(outside modules)")
            curves = plans.setdefault(title, {"values": [], "gradients": []})
            curves[_curve_of(measure)].append(measure)

    def interest(title: str) -> tuple[bool, float]:
        members = [measure for curve in plans[title].values() for measure in curve]
        is_origin = any(measure.site["name"] in on_path[:1] for measure in members)
        return is_origin, max((m.peak[0] / LIMITS[m.site["dtype"]].largest for m in members if m.peak), default=-1)

    ranked = sorted(plans, key=interest, reverse=True)
    if not ranked or max(interest(title)[1] for title in ranked[:2]) < 0:
        return []
    kept = set(allowance.first(ranked, _MOST_MODULES, "modules, the farthest from overflow"))
    notable = kept if len(kept) <= _NOTABLE_MODULES * 4 // 3 else set(ranked[:_NOTABLE_MODULES])
    charts = _charts(process, [plan for plan in plans.items() if plan[0] in kept], _MODULE_POINTS, set(on_path))
    return [replace(chart, notable=chart.title in notable) for chart in charts if chart.steps or chart.bad_steps]


def loss_chart(process: Process) -> Chart | None:
    """A span of steps has its largest loss, so that no spike is lost."""
    columns = "max(step) AS step, max(loss) FILTER (isfinite(loss)) AS value, bool_or(NOT isfinite(loss)) AS bad"
    where = f"loss IS NOT NULL GROUP BY step // {_span(process, _POINTS)} ORDER BY 1"
    points = [Point(**row) for row in process.select("steps", where, columns=columns)]
    return Chart("loss", None, [Curve("loss", points)]) if any(point.value is not None for point in points) else None


def _charts(process: Process, plans: list[_Plan], most_points: int, on_path: set[str]) -> list[Chart]:
    """One scan for all. A site that is non-finite in every run is a mask, and marks steps only if on the path."""
    members = [curve for _, curves in plans for curve in curves.values()]
    rows = [
        (m.site["id"], at, m.min_is_mask, m.max_is_mask, m.bad_runs < m.runs or m.site["name"] in on_path)
        for at, curve in enumerate(members)
        for m in curve
    ]
    names = ("site", "curve", "min_is_mask", "max_is_mask", "marks")
    # As strings, since DuckDB converts a long Python list slowly.
    lists = [",".join(str(int(value)) for value in column) for column in zip(*rows, strict=True)]
    chosen = ", ".join(f"unnest(string_split(?, ','))::INTEGER AS {name}" for name in names)
    points: list[list[Point]] = [[] for _ in members]
    query = f"""
        SELECT curve, max(step) AS step, coalesce(bool_or(bad AND marks = 1), false) AS bad,
            max(greatest(if(min_is_mask = 1, NULL, abs(min)), if(max_is_mask = 1, NULL, abs(max)))) AS value
        FROM {ranges(process)} JOIN (SELECT {chosen}) USING (site) WHERE {among("site", (row[0] for row in rows))}
        GROUP BY curve, step // {_span(process, most_points)} ORDER BY 2"""
    for row in process.reader.query(query, lists):
        points[row.pop("curve")].append(Point(**row))
    found = iter(points)
    charts = []
    for title, curves in plans:
        dtypes = {measure.site["dtype"] for curve in curves.values() for measure in curve}
        drawn = [Curve(label, next(found)) for label in curves]
        charts.append(Chart(title, narrowest(sorted(dtypes)), drawn, is_mixed=len(dtypes) > 1))
    return charts


def _curve_of(measure: Measure) -> str:
    return "gradients" if measure.site["phase"] == Phase.BACKWARD else "values"


def _span(process: Process, most_points: int) -> int:
    """How many steps one point stands for. The count in process.json lags in a killed run, so the rows decide."""
    spans = [process.select(table, columns="max(step) - min(step) AS span")[0]["span"] for table in ("events", "steps")]
    if process.has_rows("trends"):
        spans.append(process.part.facts.get("steps"))
    return math.ceil((max(span or 0 for span in spans) + 1) / most_points)
