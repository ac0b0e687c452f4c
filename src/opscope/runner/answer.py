"""Runs reading commands in a fresh process, so that the training process imports no query or view library."""

import os
import pickle
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import opscope
from opscope.capture.session import Session
from opscope.capture.stop import FAULT, UNKNOWN
from opscope.recording.layout import MANIFEST
from opscope.runner import startup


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
    options["env"] = {**options.get("env", os.environ), startup.VARIABLE: ""}
    return subprocess.Popen([startup.this.python, "-P", *python_running(module), *arguments], **options)


def ask_why(folder: Path, attempt: int | None, *, for_terminal: bool, session: Session | None = None) -> Answer:
    """The text comes back through a pipe, so that it can be shown in one piece, or raised. The folder gets a copy.

    A rank gives its `attempt`. Its launcher may be signalling its whole process group, which `why` therefore leaves.
    """
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8"}
    environment.pop("FORCE_COLOR", None)
    if for_terminal:
        environment.update(FORCE_COLOR="1", COLUMNS=str(os.get_terminal_size(2).columns or 80))
    words, given = [str(folder), *([] if attempt is None else [str(attempt)])], b""
    if session and session.writer.failure and (session.has_harm or not (folder / MANIFEST).exists()):
        words, given = [], pickle.dumps((session.part, session.attempt, session.rank, *session.writer.from_memory()))
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": environment}
    try:
        with start_opscope(words, "opscope.views.answer", start_new_session=attempt is not None, **options) as why:
            text = why.communicate(given)[0].decode(errors="replace")
    except OSError as error:
        return Answer(UNKNOWN, f"opscope: could not start `opscope why`: {error}\n")
    if why.returncode not in (0, FAULT, UNKNOWN):  # as when it is killed for want of memory
        return Answer(UNKNOWN, f"{text}`opscope why {folder}` gave no answer (exit status {why.returncode}).\n")
    return Answer(why.returncode, text)
