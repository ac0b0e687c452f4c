"""Shows on a terminal that a long read is under way, and leaves no trace once it is over."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from opscope.recording.printable import printable

_QUIET_SECONDS = 1.0


@contextmanager
def progress(text: str, *, is_wanted: bool = True) -> Iterator[None]:
    """A pager that reads the output shares the terminal, so the output too must go straight to it."""
    if not (is_wanted and sys.stderr.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        yield
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    display = Progress(*columns, console=Console(stderr=True), transient=True)
    display.add_task(printable(text), total=None)
    timer = threading.Timer(_QUIET_SECONDS, display.start)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if display.live.is_started:
            display.stop()
