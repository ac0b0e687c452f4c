"""Charts and heat maps as inline SVG, drawn by Matplotlib. They hold numbers and opscope's own words, never a name."""

import io
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib import colors, style, ticker
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.text import Text

from opscope.analysis.dtypes import LIMITS, smallest_normal
from opscope.analysis.overview.results import Chart, HeatMap, Training
from opscope.views.report.words import figure as written

# Stand-ins, which become the page's CSS variables so that a drawing follows light and dark.
_FIRST, _SECOND, _BAD, _MUTED, _RULE, _PAPER, _INK, _LIMIT = (f"#0a0b0{at}" for at in range(8))
_VARIABLES = ("first", "second", "bad", "muted", "rule", "paper", "ink", "limit")
_SHADES = [(0, "#c98a2bff"), (0.5, "#c98a2b0a"), (0.5, "#3b82d60a"), (1, "#3b82d6ff")]  # as .scale in page.css
_HEAT = colors.LinearSegmentedColormap.from_list("heat", _SHADES)
_STYLE: dict[str, Any] = {"svg.fonttype": "none", "font.family": "DejaVu Sans", "font.size": 11, "text.color": _MUTED}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_LOG_FROM = 100
_FARTHEST = 1e300  # beyond it, the arithmetic of a linear axis overflows
_DECADES_TO_A_LIMIT = 8  # a dtype's limit that is farther from the data is named at the edge, off the scale
_FLAT = 1e-3  # a smaller change is rounding, and would give ticks that look the same
_FEW_POINTS, _FEW_MARKS = 24, 3
_MANY_CELLS, _MARK_ROOM = 64, 20


class Plotter:
    """Draws on one figure over and over, which is several times faster than a new one for each drawing."""

    def __init__(self) -> None:
        self._figure = Figure(dpi=72, frameon=False)
        self._canvas = FigureCanvasSVG(self._figure)
        self._axes = self._figure.add_axes((0, 0, 1, 1))
        self._axes.set_axis_off()
        self._numbers = itertools.count()

    def chart(self, chart: Chart, width: int, height: int, training: Training | None = None) -> Markup:
        """Magnitudes are drawn as their logarithms, since a log axis cannot reach the limits of float64.

        The charts of one `training` share their steps, and its marks.
        """
        axes = self._begin(width, height, left=48, right=10, top=20, bottom=22)
        points = [point for curve in chart.curves for point in curve.points]
        values = [point.value for point in points if point.value is not None]
        is_log = chart.dtype is not None or _needs_log(values)
        first, last = min((point.step for point in points), default=0), max((point.step for point in points), default=0)
        first, last = training.extent if training else (0 if first < last / 30 else first, last)
        axes.set_xlim((first, last) if first < last else (first - 1, last + 1))
        for step in _ticks(first, last, width // 70, integer=True):
            _label(axes, (step, 0), f"{step:,.0f}", (0, -16), ("data", "axes fraction"), ha="center")
        _label(axes, (0, 0), "step", (-48, -16), "axes fraction")

        def level(value: float | None) -> float:
            if value is None or (is_log and value <= 0):
                return math.nan
            return math.log10(value) if is_log else min(max(value, -_FARTHEST), _FARTHEST)

        levels = [at for value in values if not math.isnan(at := level(value))]
        low, high = _mark_limits(axes, levels, chart.dtype, height) if chart.dtype else _padded(levels)
        axes.set_ylim(low, high)
        is_constant = chart.dtype is None and len(set(levels)) == 1
        rules = levels[:1] if is_constant else _ticks(low, high, height // 36, integer=is_log)
        for tick in rules:
            _label(
                axes, (0, tick), _tick_text(tick, high - low, is_log), (-7, -4), ("axes fraction", "data"), ha="right"
            )
        _rules(axes, rules, color=_RULE, zorder=0)
        for curve, color, dashes in zip(chart.curves, (_FIRST, _SECOND), ("solid", (0, (3, 2.5))), strict=False):
            drawn = [point for point in curve.points if point.value is not None or not training]
            steps, heights = [point.step for point in drawn], np.array([level(point.value) for point in drawn])
            line: dict[str, Any] = {"color": color, "linestyle": dashes, "linewidth": 1.75, "clip_on": False}
            line["zorder"] = Text.zorder + 1  # a limit's label would hide just the part that passes the limit
            # A point with no neighbour would draw no line.
            known = np.pad(np.isfinite(heights), 1)
            dots = known[1:-1] & (
                (len(steps) <= _FEW_POINTS and (height > 200 or bool(training))) | ~(known[:-2] | known[2:])
            )
            marker = "o" if color == _FIRST else "s"
            axes.plot(steps, heights, marker=marker if dots.any() else "", markevery=list(dots), markersize=3.5, **line)
        _mark_steps(axes, chart, training, height)
        return self._svg(width, height)

    def heat_map(self, grid: HeatMap, width: int) -> Markup:
        rows, columns = grid.nan.shape
        height = 22 + min(rows * 28, 256)
        spare = max(width - 38 - columns * 134, 0)
        axes = self._begin(width, height, left=36, right=2 + spare, top=20, bottom=2)
        if grid.cells is not None and grid.min is not None and grid.max is not None:
            shades = _shades(grid.cells, grid.min, grid.max)
            axes.imshow(shades, cmap=_HEAT, vmin=-1, vmax=1, aspect="auto", interpolation="none")
        bad = grid.nan | grid.pos_inf | grid.neg_inf
        for row in np.flatnonzero(bad.any(axis=1)):
            edges = np.flatnonzero(np.diff(np.pad(bad[row], 1))).reshape(-1, 2)
            axes.broken_barh([(a - 0.5, b - a) for a, b in edges], (row - 0.5, 1), color=_BAD, linewidth=0.6)
        cell = min((width - 38 - spare) / columns, (height - 22) / rows)
        size = min(max(cell * 0.62, min(cell, 6.5)), 9)
        apart = math.ceil(_MARK_ROOM * rows / (height - 22)), math.ceil(_MARK_ROOM * columns / (width - 38 - spare))
        falling = grid.neg_inf & ~(grid.nan | grid.pos_inf)
        for marked, marker in ((grid.nan, "X"), (grid.pos_inf & ~grid.nan, "^"), (falling, "v")):
            axes.plot(*_spaced(marked, apart), marker, color=_PAPER, markersize=size * 1.15, markeredgewidth=0)
        ring: dict[str, Any] = {"color": _INK, "fillstyle": "none", "markeredgewidth": 1.25}
        axes.plot(*_spaced(grid.blamed & ~bad, apart), "o", markersize=size + 1, **ring)
        left, right, top, bottom = -0.5, columns - 0.5, -0.5, rows - 0.5
        axes.plot([left, right, right, left, left], [top, top, bottom, bottom, top], color=_RULE, lw=1, clip_on=False)
        axes.set(xlim=(left, right), ylim=(bottom, top))
        for at in _ticks(0, columns - 1, 5, integer=True):
            _label(axes, (at, 1), f"{at * grid.block[1]:.0f}", (0, 6), ("data", "axes fraction"), ha="center")
        for at in _ticks(0, rows - 1, 5, integer=True) if rows > 1 else ():
            text = ticker.EngFormatter(sep="", places=0)(first) if (first := at * grid.block[0]) > 9999 else int(first)
            _label(axes, (0, at), str(text), (-6, -4), ("axes fraction", "data"), ha="right")
        return self._svg(width, height)

    def _begin(self, width: int, height: int, *, left: int, right: int, top: int, bottom: int) -> Axes:
        axes = self._axes
        for artist in [*axes.lines, *axes.texts, *axes.images, *axes.collections]:
            artist.remove()
        self._figure.set_size_inches(width / 72, height / 72)
        axes.set_position((left / width, bottom / height, 1 - (left + right) / width, 1 - (top + bottom) / height))
        return axes

    def _svg(self, width: int, height: int) -> Markup:
        text = io.StringIO()
        matplotlib.rcParams["svg.hashsalt"] = str(next(self._numbers))  # so that the ids in a page differ
        self._canvas.print_svg(text, metadata=_NO_METADATA)  # type: ignore[no-untyped-call]
        body = text.getvalue().partition("</defs>")[2]  # past the header, and a style rule for every element
        body = re.sub(r'<g id="[^"]*"', "<g", " ".join(body.split())).replace("> <", "><")
        body = re.sub(r' (d|x|y)="[^"]*"', lambda match: re.sub(r"(\.\d)\d+", r"\1", match[0]), body)
        body = re.sub(r' transform="rotate\(-?0 [^"]*"|font(-size|-family)?: [^;"]*;? ?', "", body)
        body = re.sub(r"#0a0b0(\d)", lambda match: f"var(--{_VARIABLES[int(match[1])]})", body)
        return Markup(f'<svg viewBox="0 0 {width} {height}" width="{width}" aria-hidden="true">{body}')


@contextmanager
def plotting() -> Iterator[Plotter]:
    """A notebook's own Matplotlib settings neither reach the drawings nor are changed by them."""
    with style.context(["default", _STYLE]):
        yield Plotter()


def _needs_log(values: list[float]) -> bool:
    """A warm-up may begin at zero, and a loss may touch it."""
    positive = sorted(value for value in values if value > 0)
    if not positive or min(values) < 0:
        return False
    return positive[0 if len(positive) == len(values) else len(positive) // 2] * _LOG_FROM < positive[-1]


def _mark_steps(axes: Axes, chart: Chart, training: Training | None, height: int) -> None:
    upright: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}

    def named(step: int, text: str, color: str, rise: int) -> None:
        axes.plot([step, step], [0, 1], color=color, linewidth=1, **upright)
        side, gap = ("right", -7) if step > sum(axes.get_xlim()) / 2 else ("left", 7)
        _label(axes, (step, 1), text, (gap, rise), ("data", "axes fraction"), ha=side, color=color)

    if bad := chart.bad_steps:
        axes.plot(bad, [1 + 10 / (height - 42)] * len(bad), "x", color=_BAD, markersize=6, mew=1.75, **upright)
        for step in () if training else bad if len(bad) <= _FEW_MARKS else bad[:1]:
            axes.plot([step, step], [0, 1], color=_BAD, linewidth=1, alpha=0.4, **upright)
    if chart.rise:
        named(chart.rise.step, f"grows from step {chart.rise.step:,}", _INK, 6 if height < 200 else -26)
    if training and training.skipped:
        axes.plot(training.skipped, [0] * len(training.skipped), "^", color=_LIMIT, markersize=7, mew=0, **upright)
    if training and training.fault_step is not None:
        named(training.fault_step, f"fault at step {training.fault_step:,}", _BAD, 6 if len(bad) < 2 else -12)


def _mark_limits(axes: Axes, levels: list[float], dtype: str, height: int) -> tuple[float, float]:
    """Draws the limits of float16 and of `dtype`, and returns a range that holds them and the data."""
    own = {"max": LIMITS[dtype].largest, "min": smallest_normal(dtype)}
    half = {"max": LIMITS["float16"].largest, "min": smallest_normal("float16")}
    drawn = {(end, "float16"): value for end, value in half.items()}
    for end, value in own.items():
        is_near = any(abs(math.log10(value) - level) < _DECADES_TO_A_LIMIT for level in levels)
        if is_near or half["min"] < value < half["max"]:
            drawn |= {} if value == half[end] else {(end, dtype): value}
        elif end == "max" and value != half[end] and height > 200:
            _label(axes, (0, 1), f"↑ {dtype} max {written(value)}", (0, 7), "axes fraction")
    low, high = _padded([*levels, *map(math.log10, drawn.values())], 14 / (height - 42 - 28))
    for (end, name), value in drawn.items():
        level = math.log10(value)
        _rules(axes, [level], color=_INK, alpha=0.7, linestyle=(0, (1, 2)) if name == "float16" else "solid")
        # The two dtypes' labels take opposite sides, since their lines can be close.
        x, side = (0, "left") if name == "float16" else (1, "right")
        text = f"{name} {'max' if end == 'max' else 'min normal'} {written(value)}"
        offset = (0, 4 if end == "max" else -12)
        _label(axes, (x, level), text, offset, ("axes fraction", "data"), ha=side)
    return low, high


def _padded(levels: list[float], margin: float = 0.06) -> tuple[float, float]:
    low, high = min(levels, default=0.0), max(levels, default=0.0)
    is_flat = high - low <= abs(high) * _FLAT
    pad = (abs(high) / 2 or 1) if is_flat else (high - low) * margin
    return low - pad, high + pad


def _ticks(low: float, high: float, most: int, *, integer: bool) -> list[float]:
    locator = ticker.MaxNLocator(max(most, 2), steps=[1, 2, 4, 5, 10], integer=integer)
    return [low] if low == high else [tick + 0.0 for tick in locator.tick_values(low, high) if low <= tick <= high]


def _tick_text(tick: float, extent: float, is_log: bool) -> str:
    if is_log:
        return f"{10**tick:g}" if abs(tick) < 3 else f"1e{tick:.0f}"
    if abs(tick) <= extent * 1e-9:
        return "0"
    text = np.format_float_scientific(tick, 4, trim="-") if abs(tick) < 0.999e-3 else f"{tick:.5g}"
    return re.sub(r"\.?e\+?(-?)0*", r"e\1", text)


def _rules(axes: Axes, levels: list[float], **line: Any) -> None:
    xs, ys = [0, 1, math.nan] * len(levels), np.repeat(levels, 3)
    axes.plot(xs, ys, transform=axes.get_yaxis_transform(), linewidth=1, clip_on=False, scaley=False, **line)


def _label(axes: Axes, at: tuple[float, float], text: str, offset: tuple[int, int], within: Any, **font: Any) -> None:
    axes.annotate(text, at, offset, xycoords=within, textcoords="offset points", annotation_clip=False, **font)


def _spaced(marked: Any, apart: tuple[int, int]) -> tuple[Any, Any]:
    """The columns and rows of the cells that get a sign. Where there are many, signs would run into each other."""
    rows, columns = np.nonzero(marked)
    if len(rows) > _MANY_CELLS:
        _, firsts = np.unique(np.stack([rows // apart[0], columns // apart[1]]), axis=1, return_index=True)
        rows, columns = rows[firsts], columns[firsts]
    return columns, rows


def _shades(cells: Any, low: float, high: float) -> Any:
    """From -1 to 1 about zero if there are both signs, and otherwise from 0 at the least to 1 at the greatest.

    Where a few elements dwarf the rest, the scale is like a logarithm.
    """
    sizes = np.abs(cells[np.isfinite(cells) & (cells != 0)])
    typical = float(np.median(sizes)) if sizes.size else 1.0
    is_skewed = max(-low, high) / _LOG_FROM > typical

    def scaled(values: Any) -> Any:
        return np.sign(values) * (np.log(np.abs(values) + typical) - np.log(typical)) if is_skewed else values / 2

    if low < 0 < high:
        return scaled(cells) / scaled(max(-low, high))
    return (
        (scaled(cells) - scaled(low)) / (scaled(high) - scaled(low)) if low < high else cells * 0 + 0.5 * np.sign(low)
    )
