"""Runs reading commands in a fresh process, so that the training process imports no query or view library."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import opscope
from opscope.capture.session import Session
from opscope.recording.layout import MANIFEST

FAULT, UNKNOWN = 3, 4


class Answer(NamedTuple):
    status: int
    text: str


def python_running(module: str) -> list[str]:
    """Python's arguments to run `main` of one of our modules.

    The program may have changed its folder or its environment, so the way to this very package is spelled out.
    """
    code = f"import sys; sys.path.append(sys.argv.pop(1)); from {module} import main; sys.exit(main())"
    return ["-c", code, str(Path(opscope.__file__).parent.parent)]


def start_opscope(arguments: list[str], module: str = "opscope.cli", **options: Any) -> "subprocess.Popen[bytes]":
    return subprocess.Popen([sys.executable, "-P", *python_running(module), *arguments], **options)


def why_words(folder: Path | str, attempt: int | None) -> list[str]:
    return ["why", str(folder), *(["--attempt", str(attempt)] if attempt else [])]


def ask_why(session: Session, attempt: int | None, *, for_terminal: bool) -> Answer:
    """The text comes back through a pipe, so that it can be shown in one piece, or raised.

    A rank gives its `attempt`. Its launcher may be signalling its whole process group, which `why` therefore leaves.
    """
    folder = session.folder
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8"}
    environment.pop("FORCE_COLOR", None)
    if for_terminal:
        environment.update(FORCE_COLOR="1", COLUMNS=str(os.get_terminal_size(2).columns or 80))
    words, module, given = why_words(folder, attempt), "opscope.cli", b""
    if session.writer.failure and (session.has_harm or not (folder / MANIFEST).exists()):
        words, module = [], "opscope.views.from_memory"
        given = pickle.dumps((session.part, session.attempt, session.rank, *session.writer.from_memory()))
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        with start_opscope(words, module, env=environment, start_new_session=attempt is not None, **streams) as why:
            text = why.communicate(given)[0].decode(errors="replace")
    except OSError as error:
        return Answer(UNKNOWN, f"opscope: could not start `opscope why`: {error}\n")
    if why.returncode not in (0, FAULT, UNKNOWN):  # as when it is killed for want of memory
        return Answer(UNKNOWN, f"{text}`opscope why {folder}` gave no answer (exit status {why.returncode}).\n")
    return Answer(why.returncode, text)
