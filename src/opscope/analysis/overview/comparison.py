"""Sets the overviews of two runs side by side."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from opscope.analysis.diff.results import Diff
from opscope.analysis.dtypes import narrowest
from opscope.analysis.overview.results import Chart, Comparison, Curve, Overview, Point
from opscope.recording.records import Site

if TYPE_CHECKING:
    from opscope.analysis.api import Recording

_POINTS = 240


def compare(diff: Diff, a: "Recording", b: "Recording", values: bool, share: float) -> Comparison:
    def side(recording: "Recording", letter: str) -> Overview:
        sites: list[Site | None] = [getattr(op, letter) for op in (diff.first, *diff.path) if op]
        along = list({site.seq: site for site in sites if site and sites[0]}.values())
        return recording.overview(along=along, values=values, share=share / 2)

    left, right = side(a, "a"), side(b, "b")
    others = {chart.title: chart for chart in right.modules}
    modules = [_paired(chart, others.pop(chart.title, None)) for chart in left.modules]
    modules += [_paired(None, replace(chart, notable=chart.notable and not left.modules)) for chart in others.values()]
    origin, loss = _paired(left.origin, right.origin), _paired(left.loss, right.loss)
    return Comparison(diff, left, right, _error_chart(diff), origin, loss, list(filter(None, modules)))


def _paired(a: Chart | None, b: Chart | None) -> Chart | None:
    """The first curve of each, which is the result or the forward values."""
    if not (both := [chart for chart in (a, b) if chart]):
        return None
    curves = [Curve(label, chart.curves[0].points if chart else []) for label, chart in (("run A", a), ("run B", b))]
    is_mixed = any(chart.is_mixed or chart.dtype != both[0].dtype for chart in both)
    dtype = narrowest(chart.dtype for chart in both if chart.dtype)
    return Chart(both[0].title, dtype, curves, both[0].notable, is_mixed)


def _error_chart(diff: Diff) -> Chart | None:
    points = [Point(step.step, step.error, False) for step in diff.growth if step.error and math.isfinite(step.error)]
    span = math.ceil(len(points) / _POINTS) or 1
    peaks = [max(points[at : at + span], key=lambda point: point.value or 0) for at in range(0, len(points), span)]
    return Chart("relative error", None, [Curve("relative error", peaks)]) if peaks else None
