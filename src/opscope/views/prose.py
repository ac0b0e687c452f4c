"""Draws the parts of an answer: its sentences, and its excerpts of source."""

import textwrap
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from opscope.analysis.results import Excerpt
from opscope.views.text import plain, short_path

VERDICT_STYLES = {
    **dict.fromkeys(("fault", "diverged"), "bold red"),
    **dict.fromkeys(("healthy", "same"), "bold green"),
    "unknown": "bold yellow",
}
_MOST_SOURCE_LINES = 6


def wrapped(text: Text, width: int | None, indent: str = "  ") -> Iterator[Text]:
    for line in text.wrap(Console(), max(width - len(indent), 20)) if width else [text]:
        line.rstrip()
        yield Text(indent) + line


def draw_excerpt(excerpt: Excerpt) -> Iterator[Text]:
    frame = excerpt.frame
    yield Text.assemble(
        "  ",
        plain(f"{short_path(frame.file)}:{frame.line}", "cyan"),
        plain(f" in {frame.function}" if frame.function else ""),
    )
    lines = excerpt.lines[:_MOST_SOURCE_LINES]
    margin = len(lines[0]) - len(textwrap.dedent("\n".join(lines)).split("\n")[0]) if lines else 0
    for at, line in enumerate(lines):
        yield Text.assemble((f"  {(frame.line or 0) + at:>5} │ ", "dim"), plain(line[margin:].expandtabs(4)))
        if excerpt.start is not None and excerpt.end is not None:
            start = excerpt.start if at == 0 else len(line) - len(line.lstrip())
            end = excerpt.end if at == len(excerpt.lines) - 1 else len(line.rstrip())
            left, right = (cell_len(plain(line[margin:stop].expandtabs(4)).plain) for stop in (start, end))
            yield Text.assemble(("        │ ", "dim"), " " * left, ("^" * (right - left), "bold red"))
