"""Looks at what the threads of the process are running."""

import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType


def current_frames() -> dict[int, FrameType]:
    """Python 3.11 deadlocks if a collection begins inside this call (CPython issue 106883)."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collects:
            gc.enable()


def frames_of(thread: int | None) -> Iterator[FrameType]:
    """From the innermost out."""
    innermost = sys._getframe(1) if thread == threading.get_ident() else current_frames().get(thread or 0)
    return (frame for frame, _ in traceback.walk_stack(innermost)) if innermost else iter(())
