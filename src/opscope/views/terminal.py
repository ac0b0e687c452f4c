"""Runs commands without the full-screen UI: one from the command line, or many from standard input."""

import os
import shutil
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from opscope.recording.errors import OpscopeError, surprises
from opscope.views.about import about
from opscope.views.command_table import Request
from opscope.views.page import Page, print_lines, text_of
from opscope.views.pause import Pause, leave
from opscope.views.progress import progress
from opscope.views.prompt_line import parse_line
from opscope.views.text import plain

if TYPE_CHECKING:
    from opscope.views.commands import Commands

_WIDTH_OF_A_PIPE = 120


def run_once(request: Request) -> int:
    if not request.command.reads:
        _show(page := about(request), request)
        return page.status
    with surprises(path := request.options["recording"]):
        with _progress(request):
            page = _commands(path).run(request)
        _show(page, request)
    return page.status


def inspect(path: str, paused: str | None) -> int:
    with progress(f"opscope: opening {path}"):
        commands = _commands(path)
    pause = None if paused is None else Pause.read(Path(paused))
    if os.isatty(0) and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        from opscope.views.ui.app import run_app

        return run_app(commands.recording, pause)
    if pause is not None:
        print_lines(
            [plain(f"Paused: {pause.reason}", "bold"), plain("run goes on, and help lists the rest.")], sys.stdout
        )
    while (line := _read_line()) is not None:
        try:
            if (request := parse_line(line)) is None:
                continue
            if request.command.prompt_only:
                leave(request, pause)
                return 0
            with surprises(path):
                with _progress(request):
                    commands.recording.update()
                    page = commands.run(request)
                _show(page, request)
        except OpscopeError as error:
            _say(str(error))
    if pause is not None:
        pause.answer(None)
    return 0


def _commands(path: str) -> "Commands":
    from opscope.analysis.api import Recording
    from opscope.views.commands import Commands

    recording = Recording(path)
    if Path(recording.path) != Path(path):
        _say(f"reading the newest recording, {recording.path}")
    return Commands(recording, shutil.get_terminal_size((_WIDTH_OF_A_PIPE, 0)).columns, wraps=Console().is_terminal)


def _progress(request: Request) -> AbstractContextManager[None]:
    return progress(f"opscope {request.command.name}: reading", is_wanted=not request.options.get("json"))


def _show(page: Page, request: Request) -> None:
    print_lines(text_of(page, request), sys.stdout)
    for note in page.notes if request.options.get("json") else ():
        _say(note)


def _say(text: str) -> None:
    print_lines([plain(f"opscope: {text}")], sys.stderr)


def _read_line() -> str | None:
    """A byte at a time, since whatever follows this line may belong to the paused program, or to its next pause."""
    if os.isatty(0):
        print("opscope> ", end="", file=sys.stderr, flush=True)
    line = bytearray()
    try:
        while (byte := os.read(0, 1)) not in (b"", b"\n"):
            line += byte
    except OSError:  # closed, as under some job schedulers
        return None
    return line.decode(errors="replace") if line or byte else None
