"""Runs `why` in a fresh process, so that the training process imports no query or view library."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import opscope

FAULT, UNKNOWN = 3, 4


class Answer(NamedTuple):
    status: int
    text: str


def ask_why(folder: Path, *, colour: bool) -> Answer:
    # The program may have changed its folder or its environment, so the way to this very package is spelled out.
    start = "import sys; sys.path.append(sys.argv.pop(1)); from opscope.cli import main; sys.exit(main())"
    command = [sys.executable, "-P", "-c", start, str(Path(opscope.__file__).parent.parent), "why", str(folder)]
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8"}
    if colour:
        environment["FORCE_COLOR"] = "1"
    else:
        environment.pop("FORCE_COLOR", None)
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
        )
    except OSError as error:
        return Answer(UNKNOWN, f"opscope: could not start `opscope why`: {error}\n")
    return Answer(done.returncode, done.stdout.decode(errors="replace"))
