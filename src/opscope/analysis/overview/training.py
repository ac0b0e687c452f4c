"""The loss, the gradient norm, the learning rate and the loss scale over steps."""

from opscope.analysis.inspection.index import Process
from opscope.analysis.overview.charts import POINTS, span_of
from opscope.analysis.overview.results import Chart, Curve, Point, Training

# A span of steps has the end at which trouble shows, so that no spike and no collapse is lost.
_FIGURES = {"loss": "max", "gradient_norm": "max", "learning_rate": "max", "loss_scale": "min"}


def training(process: Process, fault_step: int | None) -> Training:
    span = span_of(process, POINTS)
    columns = "min(step) AS step, count(DISTINCT step) AS count"
    skips = process.select("steps", f"skipped GROUP BY step // {span} ORDER BY 1", columns=columns)
    (ends,) = process.select("steps", columns="min(step) AS first, max(step) AS last")
    steps = [step for step in (*ends.values(), fault_step) if step is not None]
    charts = (_chart(process, column, span) for column in _FIGURES)
    return Training(
        charts=[chart for chart in charts if chart.steps],
        extent=(min(steps, default=0), max(steps, default=0)),
        skipped=[row["step"] for row in skips],
        skipped_count=sum(row["count"] for row in skips),
        fault_step=fault_step,
    )


def _chart(process: Process, column: str, span: int) -> Chart:
    end, title = _FIGURES[column], column.replace("_", " ")
    columns = f"""if(bad, min(step), arg_{end}(step, {column})) AS step, if(bad, NULL, {end}({column})) AS value, bad"""
    rows = process.reader.query(f"""
        SELECT {columns} FROM (SELECT step, {column}, NOT isfinite({column}) AS bad FROM steps WHERE {process.own})
        WHERE bad IS NOT NULL GROUP BY step // {span}, bad ORDER BY 1""")
    return Chart(title, None, [Curve(title, [Point(**row) for row in rows])])
