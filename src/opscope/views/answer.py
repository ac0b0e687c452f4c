"""`why` at the end of a run, in a process of its own. It also leaves the answer in the recording's folder.

Its arguments are the folder and perhaps an attempt. With none, the run could not write its recording, and sends what
its memory holds down a pipe.
"""

import pickle
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from rich.console import Console

from opscope.analysis.results import Why
from opscope.analysis.why.verdict import why
from opscope.recording.access import mode_for
from opscope.recording.errors import OpscopeError, surprises
from opscope.recording.layout import ANSWER_JSON, ANSWER_TEXT, MANIFEST, write_atomically
from opscope.recording.parts import Part
from opscope.recording.printable import printable
from opscope.recording.reader import Reader
from opscope.views.as_json import json_lines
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
    folder, attempt = [*sys.argv[1:], None, None][:2]
    try:
        with surprises(folder):
            answer = _from_disk(Path(folder), int(attempt) if attempt else None) if folder else _from_memory()
    except OpscopeError as error:
        print(f"opscope: {printable(str(error))}")
        return 2
    print_lines(draw_why(answer, shutil.get_terminal_size().columns if Console().is_terminal else None), sys.stdout)
    return STATUS["fault" if any(own.certainty == "certain" for own in answer.findings) else answer.verdict]


def _from_memory() -> Why:
    sent = _Sent()
    return why(Reader(sent.path, sent))


def _from_disk(folder: Path, attempt: int | None) -> Why:
    reader = Reader(folder)
    whole = why(reader)
    forms = {ANSWER_TEXT: (line.plain for line in draw_why(whole)), ANSWER_JSON: json_lines(whole)}
    for name, lines in forms.items():
        with suppress(OSError):  # as on a full disk, of which the answer tells
            text = "".join(f"{line}\n" for line in lines)
            mode = mode_for(folder / name, [folder / MANIFEST, *reader.originals])
            write_atomically(folder / name, text.encode(errors="replace"), mode)
    is_whole = attempt is None or all(part.attempt == attempt for part in reader.parts)
    return whole if is_whole else why(reader, attempt)
