"""Decides in which threads the program is stopped, and at which op."""

import ast
import functools
import linecache
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NamedTuple

from opscope.capture.failures import is_signal_handler
from opscope.capture.syntax import parse

FAULT, UNKNOWN = 3, 4  # exit statuses
_CLEANING_METHODS = ("__exit__", "__aexit__", "__del__")


class Stop(SystemExit):
    """Unwinds the program after harm. As a SystemExit it passes `except Exception`."""


class Rollback(NamedTuple):
    """The state that the failing step had made non-finite, by name: what was put back, and what could not be."""

    restored: list[str]
    spoilt: list[str]


class _Thread(threading.local):
    is_due = was_stopped = False


class Stopper:
    """Stops the program's own thread and the one that met the harm, once each. The others run to their end."""

    def __init__(self, program: threading.Thread) -> None:
        self.is_stopping = False
        self.kind: Callable[[int], Stop] = Stop
        self.status = FAULT  # with which a program exits that nothing else sees to its end
        self.has_stopped_program = self.has_program_ended = False
        self._program, self._thread, self._was_raised = program.ident, _Thread(), False

    def request(self) -> None:
        self.is_stopping, self._thread.is_due = True, not self._thread.was_stopped

    def is_due(self, *, trains: bool) -> bool:
        """In this thread. The training may be in another than the one that found the harm, as in a job."""
        if threading.get_ident() == self._program:
            return self.is_stopping and not (self.has_stopped_program or self.has_program_ended)
        return self._thread.is_due or (trains and self.is_stopping and not self._was_raised)

    def take(self) -> SystemExit:
        """The exception that stops this thread."""
        self._was_raised = self._thread.was_stopped = True
        self._thread.is_due = False
        if threading.get_ident() != self._program:
            return SystemExit(1)  # which, unlike its subclasses, ends a thread silently
        self.has_stopped_program = True
        return self.kind(self.status)


def is_cleaning_up() -> bool:
    """Whether this thread is in code that runs as a program ends, which is where the last checkpoint is written."""
    if sys.exception() is not None:
        return True
    return any(
        frame.f_code.co_name in _CLEANING_METHODS
        or line in _finally_lines(frame.f_code.co_filename)
        or is_signal_handler(frame.f_code)
        for frame, line in traceback.walk_stack(sys._getframe(1))
    )


@functools.lru_cache(maxsize=256)
def _finally_lines(filename: str) -> frozenset[int]:
    """From the source, since the bytecode of a `finally` block that no exception has entered is like any other."""
    tree = parse("".join(linecache.getlines(filename))).root
    blocks = (node.finalbody for node in ast.walk(tree) if isinstance(node, ast.Try | ast.TryStar) and node.finalbody)
    return frozenset(line for block in blocks for line in range(block[0].lineno, (block[-1].end_lineno or 0) + 1))
