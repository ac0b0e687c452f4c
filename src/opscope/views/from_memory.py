"""`why` for a process that could not write its recording, and sends what its memory holds down a pipe instead."""

import pickle
import shutil
import sys

from rich.console import Console

from opscope.analysis.why.verdict import why
from opscope.recording.parts import Part
from opscope.recording.reader import Reader
from opscope.views.commands import STATUS
from opscope.views.page import print_lines
from opscope.views.why import draw_why


class _Sent:
    def __init__(self) -> None:
        folder, attempt, rank, facts, tables = pickle.load(sys.stdin.buffer)
        self.path, self._part = folder.parent, Part(folder, attempt, rank, facts, tables=tables)

    def parts(self) -> list[Part]:
        return [self._part]


def main() -> int:
    sent = _Sent()
    answer = why(Reader(sent.path, sent))
    print_lines(draw_why(answer, shutil.get_terminal_size().columns if Console().is_terminal else None), sys.stdout)
    return STATUS[answer.verdict]
