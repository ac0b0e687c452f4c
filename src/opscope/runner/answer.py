"""Runs reading commands in a fresh process, so that the training process imports no query or view library."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import opscope

FAULT, UNKNOWN = 3, 4

# The program may have changed its folder or its environment, so the way to this very package is spelled out.
_START = "import sys; sys.path.append(sys.argv.pop(1)); from opscope.cli import main; sys.exit(main())"


class Answer(NamedTuple):
    status: int
    text: str


def start_opscope(arguments: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    package_root = str(Path(opscope.__file__).parent.parent)
    return subprocess.Popen([sys.executable, "-P", "-c", _START, package_root, *arguments], **options)


def ask_why(folder: Path, *, for_terminal: bool) -> Answer:
    """The text comes back through a pipe, so that it can be shown in one piece, or raised."""
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8"}
    environment.pop("FORCE_COLOR", None)
    if for_terminal:
        environment.update(FORCE_COLOR="1", COLUMNS=str(os.get_terminal_size(2).columns or 80))
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        with start_opscope(["why", str(folder)], env=environment, **streams) as why:
            text = why.communicate()[0].decode(errors="replace")
    except OSError as error:
        return Answer(UNKNOWN, f"opscope: could not start `opscope why`: {error}\n")
    return Answer(why.returncode, text)
