"""The answer of `opscope retry`, in a process of its own. The retried process sends its findings down a pipe."""

import json
import shutil
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from opscope.analysis.retry import Retried, judge
from opscope.recording.errors import OpscopeError, surprises
from opscope.recording.printable import printable
from opscope.recording.reader import Reader
from opscope.recording.saved_step import Findings
from opscope.views.commands import STATUS
from opscope.views.page import print_lines
from opscope.views.prose import VERDICT_STYLES, wrapped
from opscope.views.text import plain
from opscope.views.why import draw_why


def draw_retry(result: Retried, width: int | None) -> Iterator[Text]:
    if result.answer:
        yield Text()
        yield from draw_why(result.answer, width)
        yield Text()
    yield from wrapped(plain(result.summary, VERDICT_STYLES[result.verdict]), width, "")
    for note in result.notes:
        yield from wrapped(plain(note), width)


def main() -> int:
    request = json.load(sys.stdin)
    try:
        with surprises(request["recorded"]):
            result = judge(Reader(request["recorded"]), Reader(request["retried"]), Findings(**request["findings"]))
    except OpscopeError as error:
        print(f"opscope: {printable(str(error))}")
        return 2
    print_lines(draw_retry(result, shutil.get_terminal_size().columns if Console().is_terminal else None), sys.stdout)
    return STATUS[result.verdict]
