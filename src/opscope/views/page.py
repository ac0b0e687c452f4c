"""What a command gives, and how it reaches a terminal, a pipe or a file."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from opscope.recording.errors import file_errors
from opscope.recording.records import Site
from opscope.views.as_json import json_lines
from opscope.views.command_table import Request
from opscope.views.text import plain


@dataclass
class Page:
    """A result and its drawing. `notes` say what was left out. The rest guides the UI.

    `subject` is the op that the page is about, `row` the line to open at, and `is_prose` lets long lines wrap.
    """

    result: Any
    lines: Iterable[Text]
    notes: list[str] = field(default_factory=list)
    status: int = 0
    subject: Site | None = None
    row: int | None = None
    is_prose: bool = False


def text_of(page: Page, request: Request) -> Iterator[Text]:
    """The page in the form that was asked for, also written to the request's file if it has one."""
    lines = _in_form(page, request)
    if request.redirect is None:
        return lines
    copy = list(lines)
    with file_errors("write", request.redirect):
        Path(os.path.expanduser(request.redirect)).write_text("".join(line.plain + "\n" for line in copy), "utf-8")
    return iter(copy)


def print_lines(lines: Iterable[Text], stream: TextIO) -> None:
    console = Console(file=stream)
    is_styled = console.color_system is not None and not console.no_color
    for line in lines:
        if is_styled:
            with console.capture() as capture:
                console.print(line, soft_wrap=True, end="")
        stream.write((capture.get() if is_styled else line.plain) + "\n")
    stream.flush()


def _in_form(page: Page, request: Request) -> Iterator[Text]:
    if request.options.get("json"):
        yield from map(Text, json_lines(page.result))
    else:
        yield from page.lines
        yield from (plain(note, "dim") for note in page.notes)
