"""Puts back the state that the failing step made non-finite, and names what it cannot put back."""

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opscope.capture.stop import Rollback
from opscope.capture.torch import private
from opscope.capture.torch.memory import Memories
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.ranges import ranges
from opscope.capture.torch.storages import Layout, can_read, pieces_of
from opscope.capture.torch.values import summarize


@dataclass(eq=False, slots=True)
class Pass:
    """A forward or a backward pass. What is written after a backward pass is an update."""

    step: int
    is_backward: bool


class Backup(ABC):
    """What was in one `place` before it was first changed `after` a pass."""

    after: Pass
    place: Hashable
    old: Tensor

    @property
    def is_alive(self) -> bool:
        return True

    @abstractmethod
    def present(self) -> Tensor | None: ...

    @abstractmethod
    def put_back(self) -> None: ...


class Contents(Backup):
    """Of a tensor that is written in place."""

    def __init__(self, after: Pass, tensor: Tensor, old: Tensor) -> None:
        self.after, self.old, self._storage = after, old, weakref.ref(tensor.untyped_storage())
        _, self._layout = self.place = self.place_of(tensor)

    @staticmethod
    def place_of(tensor: Tensor) -> tuple[int, Layout]:
        return id(tensor.untyped_storage()), Layout.of(tensor)

    @property
    def is_alive(self) -> bool:
        return self._storage() is not None

    def present(self) -> Tensor | None:
        storage = self._storage()
        return self._layout.over(storage) if storage is not None and can_read(storage) else None

    def put_back(self) -> None:
        if (present := self.present()) is not None:
            present.copy_(self.old)


class Item(Backup):
    """Of a parameter, a buffer or an optimizer's state that another tensor may replace."""

    def __init__(self, after: Pass, table: dict[Any, Any], key: Hashable) -> None:
        self.after, self.place, self.old, self._table, self._key = after, (id(table), key), table[key], table, key

    @property
    def is_replaced(self) -> bool:
        return self._table.get(self._key) is not self.old

    def present(self) -> Tensor | None:
        return value if isinstance(value := self._table.get(self._key), Tensor) else None

    def put_back(self) -> None:
        self._table[self._key] = self.old


class Data(Backup):
    """Of a tensor whose `data` is assigned."""

    def __init__(self, after: Pass, tensor: Tensor) -> None:
        self.after, self.place, self.old, self._tensor = after, id(tensor), tensor.detach(), tensor

    def present(self) -> Tensor:
        return self._tensor

    def put_back(self) -> None:
        self._tensor.data = self.old


def storage_ids(tensor: Tensor | None) -> list[int]:
    return [private.identity(piece.untyped_storage()) for piece in pieces_of(tensor)]


def needed(backups: list[Backup]) -> list[Backup]:
    """For each place that has gained non-finite elements, the last backup from before it did."""
    by_place = defaultdict[Hashable, list[Backup]](list)
    for backup in backups:
        if backup.is_alive:
            by_place[backup.place].append(backup)
    found = []
    for own in by_place.values():
        if any(now := _badness(own[-1].present())):
            best = min(reversed(own), key=lambda backup: _badness(backup.old))
            found += [best] if _badness(best.old) < now else []
    return found


def roll_back(backups: list[Backup], modules: Modules, memories: Memories) -> Rollback:
    """Undoes each write that left state non-finite, and the rest of any update that did."""
    holders = [holder[:2] for holder in modules.holders()]
    names = {key: name for name, tensor in reversed(holders) for key in storage_ids(tensor)}
    keys = {backup: storage_ids(backup.present()) + storage_ids(backup.old) for backup in backups}
    named = {backup: names[key] for backup in backups for key in keys[backup] if key in names}
    spoilt = dict.fromkeys(backup for backup in needed(backups) if backup in named)
    places, updates = (
        {backup.place for backup in spoilt},
        {backup.after for backup in spoilt if backup.after.is_backward},
    )
    gradients = {key for _, tensor in holders if tensor.requires_grad for key in storage_ids(_gradient(tensor))}
    for backup in reversed(backups):
        is_moment = backup.old.dim() and backup.old.shape in modules.leaf_shapes and gradients.isdisjoint(keys[backup])
        is_in_update = backup.after in updates and backup.place not in places and (backup in named or is_moment)
        if is_in_update or backup in spoilt:
            backup.put_back()
    return Rollback([named[backup] for backup in spoilt], _still_spoilt(modules, memories))


def _still_spoilt(modules: Modules, memories: Memories) -> list[str]:
    """An infinity counts only in a weight, as buffers hold masks and the starts of running extremes."""
    holders = [(name, tensor, pieces_of(tensor)) for name, tensor, *_ in modules.holders()]
    holders = [holder for holder in holders if all(can_read(piece.untyped_storage()) for piece in holder[2])]
    found = []
    for (name, tensor, pieces), range_ in zip(holders, ranges([pieces for *_, pieces in holders]), strict=True):
        taints = [memory.taint for memory in map(memories.find, pieces) if memory and memory.taint]
        taint_sources = [flow.source for taint in taints for flow in taint.flows]
        is_intended = bool(taint_sources) and all(source.is_deliberate or source.is_initial for source in taint_sources)
        if (range_.has_nan or (range_.is_bad and tensor.requires_grad)) and not is_intended:
            found.append((name, pieces[0]))
    return [*{id(piece.untyped_storage()): name for name, piece in reversed(found)}.values()][::-1]


def _gradient(tensor: Tensor) -> Tensor | None:
    return tensor.grad if private.is_leaf(tensor) else None


def _badness(tensor: Tensor | None) -> tuple[int, int]:
    summaries = [summarize(piece) for piece in pieces_of(tensor) if can_read(piece.untyped_storage())]
    return sum(summary.bad for summary in summaries), sum(summary.nan or 0 for summary in summaries)
