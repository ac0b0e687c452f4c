"""The variables of the user's running frames, by names that hold from one run to the next."""

import ctypes
import inspect
import sys
from types import FrameType
from typing import Any

from opscope.capture.sources import OWN_FOLDER, Sources
from opscope.recording.vocabulary import Owner


class UserFiles(dict[str, bool]):
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def __missing__(self, path: str) -> bool:
        is_own = self[path] = not path.startswith(OWN_FOLDER) and self._sources.owner(path, {}) == Owner.USER
        return is_own

    def has_module(self, name: object) -> bool:
        module = sys.modules.get(name) if isinstance(name, str) else None
        path = object.__getattribute__(module, "__dict__").get("__file__") if type(module) is type(sys) else None
        return name == "__main__" or (isinstance(path, str) and self[path])

    def frames(self, launcher: FrameType | None) -> list[FrameType]:
        """Of this thread, from the outermost in."""
        frames, frame = [], sys._getframe().f_back
        while frame is not None and frame is not launcher:
            if self[frame.f_code.co_filename]:
                frames.append(frame)
            frame = frame.f_back
        return frames[::-1]

    def modules(self) -> dict[str, dict[str, Any]]:
        """The globals of each of the user's modules, read so as not to load a lazy one."""
        found = ((name, own) for name, own in list(sys.modules.items()) if issubclass(type(own), type(sys)))
        spaces = ((name, object.__getattribute__(own, "__dict__")) for name, own in found)
        named = ((name, own) for name, own in spaces if own.get("__name__") == name)  # as `__mp_main__` is not
        return {name: own for name, own in named if isinstance(own.get("__file__"), str) and self[own["__file__"]]}


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def scope_of(frame: FrameType) -> str:
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    return f"{module_of(frame)}:{frame.f_code.co_qualname}" if is_function else module_of(frame)


def is_readable(frame: FrameType) -> bool:
    """To look at a frame's variables would change the dict that it has from `locals()`."""
    return "locals" not in frame.f_code.co_names


def variables_of(frames: list[FrameType]) -> dict[str, dict[str, Any]]:
    scopes = {}
    for frame in frames:
        scopes[module_of(frame)] = frame.f_globals
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_readable(frame):
            scopes[scope_of(frame)] = dict(own := frame.f_locals)
            if type(own) is dict and sys.gettrace() is None:
                own.clear()  # the frame's copy, which would keep this step's tensors alive through the next
    return scopes


def assign(frames: list[FrameType], scope: str, name: str, value: Any) -> None:
    for frame in reversed(frames):
        if scope == module_of(frame):
            frame.f_globals[name] = value
            return
        if scope == scope_of(frame):
            frame.f_locals[name] = value
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
            return
