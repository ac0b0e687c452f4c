"""The values that the backlog has yet to look at, kept as they were whatever the program writes meanwhile."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from opscope.capture.torch import private
from opscope.capture.torch.batches import LARGEST_JOINED
from opscope.capture.torch.storages import covers_storage, flat
from opscope.capture.torch.values import NATIVE_FLOATS


class Target(NamedTuple):
    """What an op is about to write."""

    tensor: Tensor
    is_updated: bool = False  # the op reads it first
    is_wanted: bool = False  # as it is now, even if it is not held


@dataclass(slots=True)
class _Held:
    """A storage, and our own views of it. To hold the program's would keep autograd from reusing a gradient."""

    storage: UntypedStorage
    views: list[Tensor] = field(default_factory=list)
    is_fragile: bool = False


class _Copy(NamedTuple):
    """Of one storage, as a part of a tensor that has the copies of several."""

    part: Tensor
    views: list[Tensor]


class Holdings:
    """They may take `limit` bytes. Callers hold the session's lock."""

    def __init__(self) -> None:
        self.bytes = self.limit = 0
        self._held: dict[int, _Held] = {}  # by storage
        self._copies = defaultdict[int, list[_Copy]](list)  # by the storage that was overwritten

    def hold(self, tensor: Tensor, *, is_fragile: bool) -> Tensor:
        """A view that keeps its values. It `is_fragile` if the op that wrote it cannot be run again."""
        view, storage = tensor.detach(), tensor.untyped_storage()
        if (held := self._held.get(id(storage))) is None:
            held = self._held[id(storage)] = _Held(storage)
            self.bytes += 0 if type(tensor) is Parameter else storage.nbytes()  # which would live on anyway
        held.views.append(view)
        held.is_fragile |= is_fragile
        return view

    def holds(self, storage: UntypedStorage) -> bool:
        return id(storage) in self._held

    def is_fragile(self, storage: UntypedStorage) -> bool:
        return self.holds(storage) and self._held[id(storage)].is_fragile

    def keep(self, targets: list[Target]) -> list[Tensor | None] | None:
        """Copies them, unless that would pass the limit. Gives the old values of each updated one that it copied.

        There is room left for the caller to copy those that are wanted and are only a part of their storages.
        """
        storages = [target.tensor.untyped_storage() for target in targets]
        at_risk = {id(own): self._held[id(own)] for own in storages if self.holds(own)}
        others = [own.tensor for own in targets if own.is_wanted and not self.holds(own.tensor.untyped_storage())]
        size = sum(held.storage.nbytes() for held in at_risk.values()) + sum(tensor.nbytes for tensor in others)
        if self.bytes + size > self.limit:
            return None
        self.bytes += size
        for storage in (tensor.untyped_storage() for tensor in others if covers_storage(tensor)):
            at_risk[id(storage)] = _Held(storage)
        old: list[Tensor | None] = [None] * len(targets)
        for at, target in enumerate(targets):
            if target.is_updated and (held := at_risk.get(id(storages[at]))):
                old[at] = view = target.tensor.detach()
                held.views.append(view)
        self._move_to_copies([held for held in at_risk.values() if held.views])
        return old

    def separate(self, storage: UntypedStorage) -> None:
        """Gives each copy of it a storage of its own."""
        for part, views in self._copies.pop(id(storage), ()):
            _move(views, part.clone().untyped_storage(), -part.storage_offset())

    def clear(self) -> None:
        self.bytes, self._held, self._copies = 0, {}, defaultdict(list)

    def _move_to_copies(self, at_risk: list[_Held]) -> None:
        """Small storages are copied together, end to end."""
        alike = defaultdict[tuple[torch.device, torch.dtype], list[_Held]](list)
        for held in at_risk:
            dtype, size, held.is_fragile = held.views[0].dtype, held.storage.nbytes(), False
            is_plain = size % dtype.itemsize == 0 and all(view.dtype is dtype for view in held.views)
            if len(at_risk) > 1 and is_plain and dtype in NATIVE_FLOATS and 0 < size <= LARGEST_JOINED:
                alike[held.storage.device, dtype].append(held)
            else:
                _move(held.views, held.storage.clone(), 0)
                held.views = []
        for (_, dtype), group in alike.items():
            wholes = [flat(held.storage, dtype) for held in group]
            joined = torch.cat(wholes)
            for held, part in zip(group, joined.split([whole.numel() for whole in wholes]), strict=True):
                _move(held.views, joined.untyped_storage(), part.storage_offset())
                self._copies[id(held.storage)].append(_Copy(part, held.views))
                held.views = []


class NativeHoldings:
    """The same over the native tap's table, so that one copy serves the ops that either side has recorded."""

    def __init__(self, extension: Any) -> None:
        self.table = extension.Holdings(LARGEST_JOINED)

    @property
    def bytes(self) -> int:
        return int(self.table.bytes)

    @property
    def limit(self) -> int:
        return int(self.table.limit)

    @limit.setter
    def limit(self, limit: int) -> None:
        self.table.limit = limit

    def hold(self, tensor: Tensor, *, is_fragile: bool) -> Tensor:
        self.table.hold(view := tensor.detach(), type(tensor) is Parameter, is_fragile)
        return view

    def holds(self, storage: UntypedStorage) -> bool:
        return bool(self.table.holds(private.identity(storage)))

    def is_fragile(self, storage: UntypedStorage) -> bool:
        return bool(self.table.is_fragile(private.identity(storage)))

    def keep(self, targets: list[Target]) -> list[Tensor | None] | None:
        old: list[Tensor | None] | None = self.table.keep(targets)
        return old

    def separate(self, storage: UntypedStorage) -> None:
        self.table.separate(private.identity(storage))

    def clear(self) -> None:
        self.table.clear()


def _move(views: list[Tensor], storage: UntypedStorage, shift: int) -> None:
    for view in views:
        view.set_(storage, view.storage_offset() + shift, view.shape, view.stride())
