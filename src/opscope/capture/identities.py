"""A weak map for the program's objects, whose `__eq__` and `__hash__` may do anything, as in torchmetrics."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakIdentityMap(MutableMapping[K, V]):
    def __init__(self) -> None:
        self.entries: dict[int, tuple[weakref.ref[K], V]] = {}  # by id

    def get(self, key: K, default: Any = None) -> Any:
        entry = self.entries.get(id(key))  # not inherited, since each call of a module asks
        return default if entry is None else entry[1]

    def __contains__(self, key: object) -> bool:
        return id(key) in self.entries

    def __getitem__(self, key: K) -> V:
        return self.entries[id(key)][1]

    def __setitem__(self, key: K, value: V) -> None:
        entries, number = self.entries, id(key)
        entries[number] = weakref.ref(key, lambda _: entries.pop(number, None)), value

    def __delitem__(self, key: K) -> None:
        del self.entries[id(key)]

    def __iter__(self) -> Iterator[K]:
        return (key for reference, _ in self.entries.copy().values() if (key := reference()) is not None)

    def __len__(self) -> int:
        return len(self.entries)
