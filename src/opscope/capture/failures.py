"""What becomes of an exception in opscope's own code, which must neither crash the program nor hide one of its own."""

import functools
import inspect
import itertools
import os
import signal
import traceback
from types import CodeType, FrameType
from typing import Any

DEBUG = "OPSCOPE_DEBUG"


def absorb(error: Exception) -> None:
    """Called by each handler that is about to carry on after a failure of ours. It raises if that would be wrong."""
    pass_on_signal(error)
    if os.environ.get(DEBUG, "0") not in ("", "0"):
        raise error


def pass_on_signal(error: Exception) -> None:
    """Python runs a signal handler inside whatever code is running. What the handler raises is the program's."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(is_signal_handler(inner.f_code) or _was_given(inner, outer) for outer, inner in itertools.pairwise(frames)):
        raise error


def is_signal_handler(code: CodeType) -> bool:
    return any(code is _code_of(signal.getsignal(number)) for number in _signals())


def in_one_line(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


@functools.cache
def _signals() -> list[int]:
    return [int(number) for number in signal.valid_signals()]


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = handler.__call__
    return getattr(handler, "__code__", None)


def _was_given(inner: FrameType, outer: FrameType) -> bool:
    """Whether it was called with a number and its caller's frame, as is a handler that has since removed itself."""
    names, rest, _, values = inspect.getargvalues(inner)
    more = values.get(rest or "")
    given = [*map(values.get, names), *(more if type(more) is tuple else ())]
    return any(type(number) is int and frame is outer for number, frame in itertools.pairwise(given))
