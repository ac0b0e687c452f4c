"""Who last wrote each storage. Dataflow edges come from here, which makes them right through views and aliases."""

import functools
import weakref
from typing import Any, TypeVar

from torch import Tensor, UntypedStorage

from opscope.capture.torch import private
from opscope.capture.torch.storages import Region
from opscope.capture.torch.taints import StorageTaint

_MOST_PIECES = 256
_MOST_VIEWS = 1024


class Memory(weakref.ref[UntypedStorage]):
    """One storage, held weakly. `is_foreign` says that code outside PyTorch may write to it."""

    __slots__ = ("holds_floats", "is_foreign", "key", "pieces", "taint", "untaint", "views", "writer")
    key: int
    writer: int
    pieces: dict[Region, int] | None
    views: dict[int, tuple[int, Any]] | None
    taint: StorageTaint | None
    untaint: object
    is_foreign: bool
    holds_floats: bool

    def producers(self, tensor: Tensor) -> tuple[int, ...]:
        """The events whose values `tensor` holds."""
        if (view := self._view(tensor)) >= 0:
            return (view,)
        if not self.pieces:
            return (self.writer,)
        region, found = Region.of(tensor), []
        for piece, seq in reversed(self.pieces.items()):
            if piece.overlaps(region):
                found.append(seq)
                if piece.contains(region):
                    return tuple(found)
        return (*found, self.writer)

    def viewed(self, tensor: Tensor, seq: int) -> None:
        if self.views is None or len(self.views) >= _MOST_VIEWS:
            self.views = {}
        self.views[private.identity(tensor)] = seq, tensor.shape

    def _view(self, tensor: Tensor) -> int:
        """The event that took it as a view, or -1."""
        view = self.views and self.views.get(private.identity(tensor))
        return view[0] if view and view[1] == tensor.shape else -1

    def _rewritten(self, writer: int) -> None:
        self.writer, self.views = writer, None

    def crowded_writers(self) -> tuple[int, ...]:
        """When a storage has too many pieces, the next write takes edges to them all and stands for them."""
        return (*self.pieces.values(), self.writer) if self.pieces and len(self.pieces) >= _MOST_PIECES else ()

    def written(self, tensor: Tensor, seq: int, *, is_whole: bool) -> None:
        if is_whole or self.crowded_writers():
            self._rewritten(seq)
            self.pieces = None
            return
        self._rewritten(self.writer)
        region = Region.of(tensor)
        left = {piece: writer for piece, writer in (self.pieces or {}).items() if not region.contains(piece)}
        self.pieces = left | {region: seq}


AnyMemory = TypeVar("AnyMemory", bound=Memory)


class Memories:
    """No callback of a weak reference is written in Python, where a signal's handler could run and go unheard."""

    def __init__(self) -> None:
        self.by_storage: dict[int, Memory] = {}
        self.tainted: dict[int, Memory] = {}

    def find(self, tensor: Tensor) -> Memory | None:
        return self.of(tensor.untyped_storage())

    def of(self, storage: UntypedStorage) -> Memory | None:
        return self.by_storage.get(id(storage))

    def add(self, storage: UntypedStorage, seq: int, holds_floats: bool) -> Memory:
        memory = self._new(Memory, storage)
        memory.writer, memory.holds_floats, memory.is_foreign = seq, holds_floats, False
        memory.pieces = memory.views = memory.taint = None
        return memory

    def _new(self, kind: type[AnyMemory], storage: UntypedStorage) -> AnyMemory:
        memory = kind(storage, functools.partial(self.by_storage.pop, id(storage)))
        memory.key = id(storage)
        self.by_storage[memory.key] = memory
        return memory

    def set_taint(self, memory: Memory, taint: StorageTaint | None) -> None:
        memory.taint = taint
        if taint is None:
            self.tainted.pop(memory.key, None)
        elif (storage := memory()) is not None:
            self.tainted[memory.key] = memory
            memory.untaint = weakref.ref(storage, functools.partial(self.tainted.pop, memory.key))

    @property
    def has_unintended(self) -> bool:
        taints = (memory.taint for memory in list(self.tainted.values()))
        return any(flow.is_unintended for taint in taints if taint and not taint.is_unwritten for flow in taint.flows)

    def clear(self) -> None:
        self.by_storage.clear()
        self.tainted.clear()
