"""A weak map for the program's objects, whose `__eq__` and `__hash__` may do anything, as in torchmetrics."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakIdentityMap(MutableMapping[K, V]):
    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def get(self, key: K, default: Any = None) -> Any:
        entry = self._entries.get(id(key))  # not inherited, since each call of a module asks
        return default if entry is None else entry[1]

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __getitem__(self, key: K) -> V:
        return self._entries[id(key)][1]

    def __setitem__(self, key: K, value: V) -> None:
        entries, number = self._entries, id(key)
        entries[number] = weakref.ref(key, lambda _: entries.pop(number, None)), value

    def __delitem__(self, key: K) -> None:
        del self._entries[id(key)]

    def __iter__(self) -> Iterator[K]:
        return (key for reference, _ in self._entries.copy().values() if (key := reference()) is not None)

    def __len__(self) -> int:
        return len(self._entries)
