"""Runs a reading command, and prints its result."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.text import Text

from opscope.analysis.api import Recording
from opscope.views.as_json import to_json
from opscope.views.info import draw_run_info
from opscope.views.text import plain
from opscope.views.why import draw_why

_STATUS = {"healthy": 0, "fault": 3, "unknown": 4}


def run_command(arguments: argparse.Namespace) -> int:
    recording = Recording(arguments.recording)
    if recording.path != Path(arguments.recording):
        _show([plain(f"opscope: reading the newest recording, {recording.path}")], stderr=True)
    if arguments.command == "why":
        answer = recording.why()
        print(to_json(answer)) if arguments.json else _show(draw_why(answer))
        return _STATUS[answer.verdict]
    info = recording.run_info()
    print(to_json(info)) if arguments.json else _show(draw_run_info(info))
    return 0


def _show(lines: Iterable[Text], *, stderr: bool = False) -> None:
    Console(file=sys.stderr if stderr else sys.stdout).print(Text("\n").join(lines), soft_wrap=True)
