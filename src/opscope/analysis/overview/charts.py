"""Magnitude over steps, for the origin, the whole program, or any other set of ops."""

import math
from collections.abc import Collection
from dataclasses import replace

from opscope.analysis.catalog import among
from opscope.analysis.dtypes import LIMITS, narrowest
from opscope.analysis.inspection.index import Process
from opscope.analysis.inspection.tallies import ranges
from opscope.analysis.overview.measures import Measure
from opscope.analysis.overview.results import Chart, Curve, Point
from opscope.recording.vocabulary import Phase

POINTS = 240

Members = dict[str, list[Measure]]  # the sites behind each curve of a chart


def origin_chart(process: Process, measures: dict[int, Measure], name: str, inputs: Collection[str]) -> Chart | None:
    floats = [measure for measure in measures.values() if measure.site["dtype"] in LIMITS]
    own = [measure for measure in floats if measure.site["name"] == name]
    given = [measure for measure in floats if measure.site["name"] in inputs and measure.site["name"] != name]
    if not any(measure.least for measure in own + given):
        return None
    (chart,) = charts(process, [(name, {"result": own, "inputs": given})], POINTS, {name})
    if len({point.step for curve in chart.curves for point in curve.points}) < 2:
        return None  # the path has the figures of that one step
    return replace(chart, dtype=narrowest(measure.site["dtype"] for measure in own or given))


def whole_chart(process: Process, measures: dict[int, Measure]) -> Chart | None:
    curves: Members = {"values": [], "gradients": []}
    for measure in measures.values():
        if measure.peak:
            curves[curve_of(measure)].append(measure)
    whole = charts(process, [("all ops", curves)], POINTS, set()) if any(curves.values()) else []
    return next((chart for chart in whole if len(chart.steps) > 1), None)


def charts(process: Process, plans: list[tuple[str, Members]], most_points: int, on_path: set[str]) -> list[Chart]:
    """One for each title and its members."""
    members = [curve for _, curves in plans for curve in curves.values()]
    found = iter(series(process, members, span_of(process, most_points), on_path))
    drawn = []
    for title, curves in plans:
        dtypes = {measure.site["dtype"] for curve in curves.values() for measure in curve}
        own = [Curve(label, next(found)) for label in curves]
        drawn.append(Chart(title, narrowest(sorted(dtypes)), own, is_mixed=len(dtypes) > 1))
    return drawn


def series(
    process: Process, members: list[list[Measure]], span: int, on_path: set[str], within: str = "true"
) -> list[list[Point]]:
    """One scan for all, of the runs `within` a condition in SQL.

    A site that is non-finite in every run is a mask, and marks steps only if on the path.
    """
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
        SELECT curve, coalesce(min(step) FILTER (bad), arg_max(step, value), max(step)) AS step,
            coalesce(bool_or(bad), false) AS bad, max(value) AS value
        FROM (
            SELECT curve, step, bad AND marks = 1 AS bad,
                greatest(if(min_is_mask = 1, NULL, abs(min)), if(max_is_mask = 1, NULL, abs(max))) AS value
            FROM {ranges(process)} JOIN (SELECT {chosen}) USING (site)
            WHERE {among("site", (row[0] for row in rows))} AND {within})
        GROUP BY curve, step // {span} ORDER BY 2"""
    for row in process.reader.query(query, lists):
        points[row.pop("curve")].append(Point(**row))
    return points


def curve_of(measure: Measure) -> str:
    return "gradients" if measure.site["phase"] == Phase.BACKWARD else "values"


def span_of(process: Process, most_points: int) -> int:
    """How many steps one point stands for. The count in process.json lags in a killed run, so the rows decide."""
    spans = [process.select(table, columns="max(step) - min(step) AS span")[0]["span"] for table in ("events", "steps")]
    if process.has_rows("trends"):
        spans.append(process.part.facts.get("steps"))
    return math.ceil((max(span or 0 for span in spans) + 1) / most_points)
