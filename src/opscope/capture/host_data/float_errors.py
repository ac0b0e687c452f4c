"""Hears of NumPy's floating-point errors. The program still gets its warnings, and sees the settings that it chose.

A warning is shown once for a line, or is filtered out, so only NumPy's own hook hears of each error.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import numpy as np

from opscope.capture.patches import Function, patch
from opscope.capture.sources import OWN_FOLDER

_KINDS = ("divide", "over", "invalid")


class _Log:
    def __init__(self, heard: Callable[[str, FrameType], None]) -> None:
        self.heard: Callable[[str, FrameType], None] | None = heard

    def write(self, text: str) -> None:
        message, frame = text.removeprefix("Warning: ").strip(), sys._getframe(1)
        if self.heard and not frame.f_code.co_filename.startswith(OWN_FOLDER):
            self.heard(message, frame)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def listen(undo: ExitStack, heard: Callable[[str, FrameType], None]) -> None:
    """In this thread, to the errors that would be warned of, unless the program has a hook of its own."""
    get, set_, get_hook, set_hook = np.geterr, np.seterr, np.geterrcall, np.seterrcall
    if get_hook() is not None:
        return
    log = _Log(heard)

    def borrowed() -> dict[str, Any]:
        """The settings that are ours, as the program knows them."""
        return {kind: "warn" for kind, mode in get().items() if mode == "log"} if get_hook() is log else {}

    def settings(call: Function, /, *args: Any, **kwargs: Any) -> Any:
        shown = borrowed()
        return call(*args, **kwargs) | shown

    def borrow() -> None:
        if get_hook() is log:
            set_(**{kind: "log" if mode == "warn" and kind in _KINDS else mode for kind, mode in get().items()})  # type: ignore[arg-type]

    def change_settings(call: Function, /, *args: Any, **kwargs: Any) -> Any:
        """The program is likely to be putting back those that it was shown."""
        old = settings(call, *args, **kwargs)
        borrow()
        return old

    def hook(call: Function, /) -> Any:
        return None if (found := call()) is log else found

    def step_aside() -> None:
        if get_hook() is log:
            set_(**borrowed())
            set_hook(None)

    def replace_hook(call: Function, /, *args: Any, **kwargs: Any) -> Any:
        step_aside()
        return call(*args, **kwargs)

    def make_state(call: Function, /, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **(borrowed() | kwargs if "call" in kwargs and not kwargs.get("all") else kwargs))

    set_hook(log)
    borrow()
    undo.callback(step_aside)
    undo.callback(setattr, log, "heard", None)
    patch(undo, np, "geterr", settings)
    patch(undo, np, "seterr", change_settings)
    patch(undo, np, "geterrcall", hook)
    patch(undo, np, "seterrcall", replace_hook)
    patch(undo, np.errstate, "__init__", make_state)
