"""Takes opscope's frames out of the tracebacks that the user sees."""

import os
import threading
from types import TracebackType

import wrapt

from opscope.capture.sources import OWN_FOLDER

_PLUMBING = (OWN_FOLDER, os.path.dirname(wrapt.__file__) + os.sep)
_OP_CALL = os.path.join("torch", "_ops.py")


def hide_own_frames(error: BaseException | None, seen: set[int] | None = None) -> None:
    seen = set() if seen is None else seen
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    kept: list[TracebackType] = []
    entry, follows_ours = error.__traceback__, False
    while entry is not None:
        filename = entry.tb_frame.f_code.co_filename
        # Where we ran an op, PyTorch's Python entry to it is also there only because of us.
        follows_ours = filename.startswith(_PLUMBING) or (follows_ours and filename.endswith(_OP_CALL))
        if not follows_ours:
            kept.append(entry)
        entry = entry.tb_next
    error.__traceback__ = None
    for entry in reversed(kept):
        error.__traceback__ = TracebackType(error.__traceback__, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for linked in (error.__cause__, error.__context__, *members):
        hide_own_frames(linked, seen)


def hide_own_frames_in_threads() -> None:
    report = threading.excepthook

    def report_without_ours(failure: threading.ExceptHookArgs) -> None:
        hide_own_frames(error := failure.exc_value)
        report(threading.ExceptHookArgs((failure.exc_type, error, error and error.__traceback__, failure.thread)))

    threading.excepthook = report_without_ours
