"""Finds the Python state that has changed since the first step, and so would have its first value in a retry."""

import io
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, Protocol

import numpy as np

from opscope.capture.retry.likeness import are_mostly_same
from opscope.capture.retry.scopes import UserFiles
from opscope.capture.retry.trees import NUMBERS, Json, Key, Path

CONTAINERS = (dict, list, tuple, deque, set)
Slot = tuple[object, Key]  # a scope's name or an object's id, and a key in it

_MOST_SLOTS, _MOST_MEMBERS, _LIBRARY_DEPTH, _SAMPLE, _MOST_SUMMED = 100_000, 256, 3, 64, 2**28
_MOST_SETTINGS = 20_000


class Framework(Protocol):
    def mark_of(self, value: Any) -> object:
        """What changes when one of its arrays does, or a constant for state that is saved. None for other values."""

    def members_of(self, value: Any) -> Mapping[str, Any] | None:
        """The attributes of a layer."""

    def numbers_of(self, value: Any) -> Any:
        """One of its arrays, as NumPy's. None for other values."""


class Inventory:
    """It keeps nothing of the program's alive."""

    def __init__(self, files: UserFiles, framework: Framework) -> None:
        self.is_whole = True
        self._files, self._framework = files, framework
        self._marks: dict[Slot, object] = {}
        self._layers: dict[Path, weakref.ref[Any]] = {}
        self._room = _MOST_SUMMED

    def take(self, scopes: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[Path, Any]]:
        """Notes how things stand, as it yields each value."""
        for slot, path, value in self.walk(scopes):
            self._marks[slot] = self._mark(value)
            yield path, value

    def compare(self, scopes: Mapping[str, Mapping[str, Any]]) -> tuple[list[Path], list[tuple[Path, Json]]]:
        """What has changed since `take`, and a digest of each setting that has not."""
        changed, settings = dict[Path, None](), list[tuple[Path, Json]]()
        for slot, path, value in self.walk(scopes, lambda path: path not in changed):
            if self._marks.get(slot) != self._mark(value):
                changed[path] = None
            elif len(settings) < _MOST_SETTINGS and (digest := self.digest(value)):
                settings.append((path, digest))
        return list(changed), settings

    def digest(self, value: Any) -> Json | None:
        """No text is kept, since it may be a credential."""
        if type(value) in NUMBERS:
            return {"text": repr(value)}
        if type(value) is str:
            return {"sum": zlib.crc32(value.encode(errors="replace")) % 2**16}
        if type(value) is list and len(value) > _MOST_MEMBERS and all(type(own) in (int, float) for own in value):
            value = np.array(value, float)
        if (size := getattr(value, "nbytes", 0) if self._is_array(value) else 0) > self._room:
            return None
        array = value if type(value) is np.ndarray else self._framework.numbers_of(value)
        if array is None or array.dtype.kind not in "biuf":
            return None
        self._room -= size
        return {"sum": zlib.crc32(array.tobytes()), "sample": [*map(str, _sample(array).astype(float))]}

    def walk(
        self, scopes: Mapping[str, Mapping[str, Any]], enters: Callable[[Path], bool] = lambda _: True
    ) -> Iterator[tuple[Slot, Path, Any]]:
        """The nearest first."""
        waiting = deque[Any]((scope, (scope,), members, 0) for scope, members in scopes.items())
        seen, count = set(), 0
        while waiting and count < _MOST_SLOTS:
            holder, path, members, depth = waiting.popleft()
            for key, value in list(members.items()):
                if type(key) not in (str, int) or str(key).startswith("__"):
                    continue
                count += 1
                yield (holder, key), (*path, key), value
                if type(value) not in NUMBERS and id(value) not in seen and enters((*path, key)):
                    seen.add(id(value))
                    inner = depth if isinstance(value, CONTAINERS) else 0 if self.is_users(value) else depth + 1
                    is_layer = self._framework.members_of(value) is not None
                    self._layers.update({(*path, key): weakref.ref(value)} if is_layer else {})
                    if (is_layer or inner <= _LIBRARY_DEPTH) and (own := self.members_of(value)):
                        waiting.append((id(value), (*path, key), own, 1 if is_layer and inner else inner))
        self.is_whole &= not waiting

    def members_of(self, value: Any) -> Mapping[Any, Any] | None:
        kind = type(value)
        if issubclass(kind, CONTAINERS):
            if len(value) > _MOST_MEMBERS or issubclass(kind, set):
                return None
            return dict(dict.items(value)) if issubclass(kind, dict) else dict(enumerate(value))
        if (members := self._framework.members_of(value)) is not None:
            return members
        if issubclass(kind, ModuleType | io.IOBase) or self._framework.mark_of(value) is not None:
            return None
        if issubclass(kind, type | FunctionType) and not self.is_users(value):
            return None
        if kind is FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            defaults = {"defaults": value.__defaults__}
            return (
                dict(vars(value))
                | defaults
                | {name: own.cell_contents for name, own in cells if "empty" not in repr(own)}
            )
        try:
            return dict(vars(value) if issubclass(kind, type) else object.__getattribute__(value, "__dict__"))
        except AttributeError:
            slots = getattr(kind, "__slots__", ()) if self.is_users(value) else ()
            return {name: getattr(value, name, None) for name in slots}

    def holder_of(self, path: Path) -> Any:
        """The object that had this value in the latest walk, if it is a layer."""
        return self._layers[path[:-1]]() if path[:-1] in self._layers else None

    def is_users(self, value: Any) -> bool:
        """Whether the user wrote this function or class, or the class of this object."""
        if type(value) is FunctionType:
            return self._files[value.__code__.co_filename]
        return self._files.has_module((value if issubclass(type(value), type) else type(value)).__module__)

    def _is_array(self, value: Any) -> bool:
        return type(value) is np.ndarray or type(self._framework.mark_of(value)) is tuple

    def _mark(self, value: Any) -> object:
        kind = type(value)
        if kind in NUMBERS or kind is str or issubclass(kind, np.generic):
            return value if value == value else "nan"
        if (mark := self._framework.mark_of(value)) is not None:
            return mark
        if kind is np.ndarray:
            return id(value), _sample(value).tobytes() if value.flags.owndata else None
        if issubclass(kind, CONTAINERS):
            is_long = issubclass(kind, list | deque) and len(value) > _MOST_MEMBERS
            return id(value), len(value), (id(value[0]), id(value[-1])) if is_long else None
        if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
            return object()  # how far an iterator has got cannot be seen
        return id(value)


def is_other_data(saved: Json, today: Json) -> bool:
    """By their digests. Else it is the same data, perhaps repaired."""
    samples = [np.array(own["sample"], float) for own in (saved, today) if "sample" in own]
    return len(samples) == 2 and not are_mostly_same(*samples)


def _sample(array: Any) -> Any:
    return array.flat[:: max(array.size // _SAMPLE, 1) | 1] if array.size else np.empty(0)
