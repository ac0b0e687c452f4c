"""Draws the answer of `why`."""

import math
import textwrap
from collections.abc import Iterator

from rich.cells import cell_len
from rich.text import Text

from opscope.analysis.results import Excerpt, PathSite, TrendPoint, Why
from opscope.analysis.wording import element, file_name, number
from opscope.recording.records import Site
from opscope.views.text import plain, short_path

_VERDICT_STYLES = {"fault": "bold red", "healthy": "bold green", "unknown": "bold yellow"}
_MOST_SOURCE_LINES = 6
_PATH_ENDS = 5
_BAR_WIDTH = 30


def draw_why(answer: Why) -> Iterator[Text]:
    yield plain(answer.summary, _VERDICT_STYLES[answer.verdict])
    if answer.source:
        yield Text()
    for excerpt in answer.source:
        yield from _excerpt(excerpt)
    if answer.mechanism:
        yield _indented(plain(answer.mechanism, "bold"))
    for item in answer.elements[1:]:
        if item.inputs:
            given = ", ".join(f"{name} = {number(value)}" for name, value in item.inputs.items())
            yield _indented(plain(f"Also {element('result', item.index)} = {number(item.value)}, from {given}.", "dim"))
    yield from (_indented(plain(detail)) for detail in answer.details)
    if answer.remedy:
        yield _indented(plain(answer.remedy, "green"))
    if answer.trend:
        yield Text()
        yield from _trend(answer.trend)
    if answer.path:
        yield Text()
        yield _indented(_path(answer.path))
    notes = [f"Also non-finite on this path: {site.op}, {_line(site)}." for site in answer.other_sources]
    notes += [f"Separately, {harm.text}." for harm in answer.other_harms]
    notes += [f"Note: {gap}." for gap in answer.gaps if gap not in answer.summary]
    if notes and answer.path:
        yield Text()
    yield from (_indented(plain(note, "dim")) for note in dict.fromkeys(notes))


def _indented(text: Text) -> Text:
    return Text("  ") + text


def _line(site: Site) -> str:
    return f"{file_name(site.file)}:{site.line}" if site.file else "no source line"


def _excerpt(excerpt: Excerpt) -> Iterator[Text]:
    frame = excerpt.frame
    yield _indented(plain(f"{short_path(frame.file)}:{frame.line}", "cyan") + plain(f" in {frame.function}"))
    lines = excerpt.lines[:_MOST_SOURCE_LINES]
    margin = len(lines[0]) - len(textwrap.dedent("\n".join(lines)).split("\n")[0]) if lines else 0
    for at, line in enumerate(lines):
        shown = plain(line[margin:].expandtabs(4))
        yield Text.assemble((f"  {(frame.line or 0) + at:>5} │ ", "dim"), shown)
        if excerpt.start is not None and excerpt.end is not None:
            start = excerpt.start if at == 0 else len(line) - len(line.lstrip())
            end = excerpt.end if at == len(excerpt.lines) - 1 else len(line.rstrip())
            left, right = (cell_len(plain(line[margin:stop].expandtabs(4)).plain) for stop in (start, end))
            yield Text.assemble(("        │ ", "dim"), " " * left, ("^" * (right - left), "bold red"))


def _trend(points: list[TrendPoint]) -> Iterator[Text]:
    low, high = math.log(points[0].magnitude), math.log(points[-1].magnitude)
    yield Text("  Largest magnitude, on a log scale:", "dim")
    width = len(str(points[-1].step))
    for point in points:
        bar = "█" * (1 + round((_BAR_WIDTH - 1) * (math.log(point.magnitude) - low) / (high - low)))
        yield Text.assemble(f"    step {point.step:>{width}}  {number(point.magnitude):>10}  ", (bar, "yellow"))


def _path(path: list[PathSite]) -> Text:
    pieces: list[Text] = []
    hidden = 0
    for at, site in enumerate(path):
        is_middle = len(path) > 2 * _PATH_ENDS + 2 and _PATH_ENDS <= at < len(path) - _PATH_ENDS
        if is_middle and not site.note:
            hidden += 1
            continue
        if hidden or site.after_break:
            pieces.append(Text("…", "dim"))
            hidden = 0
        piece = plain(site.op)
        if at and site.step != path[at - 1].step:
            piece += Text(f" at step {site.step}", "dim")
        if site.note:
            piece += plain(f" ({site.note})", "yellow")
        pieces.append(piece)
    return Text.assemble((" → ", "dim")).join(pieces) + plain(f", {_line(path[-1])}", "cyan")
