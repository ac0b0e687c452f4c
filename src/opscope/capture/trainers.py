"""Reads a trainer's own count of steps from its running frame, which needs no hook and so holds after a resume."""

import operator
from contextlib import suppress
from types import FrameType
from typing import Any

from opscope.capture.threads import frames_of

# The function that trains, the end of its file's path, and each count: its name, where it is, and what to add to it.
_TRAINERS = {
    "train": [("transformers/trainer.py", {"global_step": ("self.state.global_step", 0)})],
    "_run": [("/trainer/trainer.py", {"global_step": ("self.global_step", 0)})],
    "fit": [("keras/src/backend/", {"epoch": ("epoch", 1), "batch": ("begin_step", 1)})],
}


def trainer_clock(thread: int | None) -> dict[str, int]:
    clock = {}
    for frame in frames_of(thread):
        for path, counts in _TRAINERS.get(frame.f_code.co_name, ()):
            for name, (where, offset) in counts.items() if path in _path_of(frame) else ():
                with suppress(AttributeError, KeyError, TypeError):
                    clock[name] = operator.index(_look_up(frame, where)) + offset
    return clock


def fitted_data(thread: int | None) -> list[Any]:
    """What Keras's `fit` is training on, if it is running."""
    for frame in frames_of(thread):
        if frame.f_code.co_name == "evaluate" and "keras/src/backend/" in _path_of(frame):
            break
        if frame.f_code.co_name == "fit" and "keras/src/backend/" in _path_of(frame):
            return [frame.f_locals.get(name) for name in ("x", "y")]
    return []


def _path_of(frame: FrameType) -> str:
    return frame.f_code.co_filename.replace("\\", "/")


def _look_up(frame: FrameType, where: str) -> Any:
    name, _, rest = where.partition(".")
    return operator.attrgetter(rest)(frame.f_locals[name]) if rest else frame.f_locals[name]
