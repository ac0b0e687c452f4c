"""Draws the values of a tensor or an expression, for `pt`, `pf` and `ev`."""

import itertools
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rich.text import Text

from opscope.analysis.inspection.results import Evaluation, Statistics, TensorDetail, Values
from opscope.recording.phrases import count
from opscope.views import cells
from opscope.views.links import op_link, tensor_link
from opscope.views.text import heading, plain, table

_MOST_ELEMENTS = 1000
_MOST_ROWS = 60
_MOST_RESULT_LINES = 100
_EDGE = 3
_BAR_WIDTH = 30


def draw_tensor(tensor: TensorDetail, width: int, *, whole: bool, summary: bool) -> Iterator[Text]:
    when = f"  step {tensor.step}" * (tensor.seq >= 0) + (f", rank {tensor.rank}" if tensor.rank else "")
    yield Text.assemble(
        op_link(tensor, style="bold"), plain(f"  {cells.kind(tensor)}{when}  "), cells.place(tensor.file, tensor.line)
    )
    measured = {"min": tensor.min, "max": tensor.max, "mean": tensor.mean, "norm": tensor.norm, "zeros": tensor.zeros}
    facts = [f"{name} {cells.short(value)}" for name, value in measured.items() if value is not None]
    yield Text(", ").join([cells.health(tensor), *map(Text, facts)])
    if tensor.runs > 1:
        yield Text(f"This is -n {tensor.number} of {tensor.runs} runs in the step, counted from 0.", "dim")
    if tensor.values is None:
        yield Text()
        yield Text("The variable was not initialised.", "yellow") if tensor.uninitialised else not_kept(tensor.watch)
        return
    if tensor.slice:
        yield plain(f"Slice {tensor.slice}, of shape {list(tensor.values.array.shape)}:")
    yield Text()
    yield from _values(tensor.values, width, whole=whole, summary=summary)


def not_kept(watch: str | None) -> Text:
    if watch is None:
        return Text("Its values are not in this file. A dump has them under FULL_TENSOR, or in v1 under DebugIdentity.")
    return Text.assemble(
        "Its values were not kept. To keep them, run with ", plain(f"--watch {shlex.quote(watch)}", "bold")
    )


def draw_evaluation(result: Evaluation, width: int, *, whole: bool, summary: bool) -> Iterator[Text]:
    if result.values is None:
        lines = repr(result.result).split("\n")
        yield from map(plain, lines if whole else lines[:_MOST_RESULT_LINES])
        if not whole and len(lines) > _MOST_RESULT_LINES:
            yield Text(f"… {count(len(lines) - _MOST_RESULT_LINES, 'more line')}; -a prints all.", "dim")
    else:
        if (array := result.values.array).ndim:
            yield Text(f"{array.dtype}{list(array.shape)}", "bold")
        yield from _values(result.values, width, whole=whole, summary=summary)
    if len({tensor.step for tensor in result.tensors}) > 1:
        yield from heading("The tensors are from different steps:")
        yield from table(("", ""), [(tensor_link(tensor), f"step {tensor.step}") for tensor in result.tensors], "  ")


def _values(values: Values, width: int, *, whole: bool, summary: bool) -> Iterator[Text]:
    array, statistics = values.array, values.statistics
    is_short = array.size <= _MOST_ELEMENTS and array.size <= _MOST_ROWS * (array.shape or (1,))[-1]
    axes = [range(size) for size in array.shape] if whole or is_short else _edges(array.shape)
    if not array.size:
        yield Text("(no elements)", "dim")
    else:
        yield from _grid(values, axes, width) if array.ndim else [_element(values, ())]
    if array.size and not (whole or is_short):
        yield Text(
            f"Part of {array.size:,} elements is shown; -a prints all, and a slice such as [0, :8] picks.", "dim"
        )
    if values.non_finite_at and array.ndim:
        rest = statistics.nan + statistics.pos_inf + statistics.neg_inf - len(values.non_finite_at)
        more = f" and {rest:,} more" if rest else ""
        yield Text(f"Not finite at {', '.join(map(str, values.non_finite_at))}{more}.", "yellow")
    if values.count_in_ranges is not None:
        ranges = " or ".join(f"[{low:g}, {high:g}]" for low, high in values.ranges)
        share = values.count_in_ranges / max(array.size, 1)
        yield Text(
            f"* Highlighted {values.count_in_ranges:,} of {count(array.size, 'element')} ({share:.1%}), in {ranges}."
        )
    if summary:
        yield from _statistics(statistics)


def _edges(shape: Sequence[int]) -> list[Sequence[int]]:
    """The indices to show on each axis: both ends, and fewer on the outer axes once the rows would be too many."""
    axes: list[Sequence[int]] = []
    rows = 1
    for size in reversed(shape):
        edge = (_EDGE if len(shape) > 1 else 10 * _EDGE) if not axes else min(_EDGE, _MOST_ROWS // rows // 2)
        shown = range(size) if size <= 2 * edge else [*range(edge), *range(size - edge, size)] or [0]
        rows *= len(shown) if axes else 1
        axes.insert(0, shown)
    return axes


def _grid(values: Values, axes: Sequence[Sequence[int]], width: int) -> Iterator[Text]:
    """Each line starts with the index of its first element."""
    *outer, columns = axes
    rows = {row: [_element(values, (*row, at)) for at in columns] for row in itertools.product(*outer)}
    cell_width = max(len(cell) for row in rows.values() for cell in row) + 2
    label_width = len(str([axis[-1] for axis in axes]))
    per_line = max((width - label_width - 3) // cell_width, 1)
    previous = None
    for row, elements in rows.items():
        position = np.ravel_multi_index(row, values.array.shape[:-1]) if row else 0
        if previous is not None and position != previous + 1:
            yield Text(f"{'…':>{label_width}}", "dim")
        previous = position
        for start in range(0, len(elements), per_line):
            if start and columns[start] != columns[start - 1] + 1:
                yield Text(f"{'…':>{label_width}}", "dim")
            line = Text.assemble((f"{[*row, columns[start]]!s:>{label_width}}", "dim"))
            for at in range(start, min(start + per_line, len(elements))):
                if at > start and columns[at] != columns[at - 1] + 1:
                    line.append("  …", "dim")
                line.append(" " * (cell_width - len(elements[at]))).append_text(elements[at])
            yield line


def _element(values: Values, index: tuple[int, ...]) -> Text:
    value: Any = values.array[index]
    if isinstance(value, str):
        return plain(repr(value))
    if values.in_ranges is not None and values.in_ranges[index]:
        return Text(f"*{value!s}", "reverse")
    return Text(str(value), "" if np.isfinite(value) else cells.name_style("nan" if np.isnan(value) else "inf"))


def _statistics(statistics: Statistics) -> Iterator[Text]:
    yield from heading("Numeric summary")
    counts = {"total": statistics.count, "NaN": statistics.nan, "-Inf": statistics.neg_inf}
    counts |= {"negative": statistics.negative, "zero": statistics.zero, "positive": statistics.positive}
    counts |= {"+Inf": statistics.pos_inf}
    yield from table([f">{name}" for name in counts], [[f"{amount:,}" for amount in counts.values()]], "  ")
    moments = {name: getattr(statistics, name) for name in ("min", "max", "mean", "std")}
    if statistics.histogram:
        yield Text()
        yield from table([f">{name}" for name in moments], [[f"{value:.6g}" for value in moments.values()]], "  ")
        yield from heading("Histogram of the finite elements")
        tallest = max(each.count for each in statistics.histogram)
        rows = [
            (
                cells.span(each.low, each.high),
                f"{each.count:,}",
                Text(cells.bar(each.count / tallest, _BAR_WIDTH), "blue"),
            )
            for each in statistics.histogram
        ]
        yield from table((">", ">", ""), rows, "  ")
