"""Who last wrote each storage. Dataflow edges come from here, which makes them right through views and aliases."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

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
        if self.views and (view := self.views.get(private.identity(tensor))) and view[1] == tensor.shape:
            return (view[0],)
        if not self.pieces:
            return (self.writer,)
        region, found = Region.of(tensor), []
        for piece, seq in reversed(self.pieces.items()):
            if piece.overlaps(region):
                found.append(seq)
                if piece.contains(region):
                    return tuple(found)
        return (*found, self.writer)

    def viewed(self, identity: int, shape: Sequence[int], seq: int) -> None:
        if self.views is None or len(self.views) >= _MOST_VIEWS:
            self.views = {}
        self.views[identity] = seq, shape

    def crowded_writers(self) -> tuple[int, ...]:
        """When a storage has too many pieces, the next write takes edges to them all and stands for them."""
        return (*self.pieces.values(), self.writer) if self.pieces and len(self.pieces) >= _MOST_PIECES else ()

    def written(self, tensor: Tensor, seq: int, *, is_whole: bool) -> None:
        self.views = None
        if is_whole or self.crowded_writers():
            self.writer, self.pieces = seq, None
            return
        region = Region.of(tensor)
        self.pieces = {piece: writer for piece, writer in (self.pieces or {}).items() if not region.contains(piece)}
        self.pieces[region] = seq


class Memories:
    """No callback of a weak reference is written in Python, where a signal's handler could run and go unheard."""

    def __init__(self) -> None:
        self.by_storage: dict[int, Memory] = {}
        self.tainted: dict[int, Memory] = {}

    def find(self, tensor: Tensor) -> Memory | None:
        return self.by_storage.get(id(tensor.untyped_storage()))

    def add(self, storage: UntypedStorage, seq: int, holds_floats: bool) -> Memory:
        memory = Memory(storage, functools.partial(self.by_storage.pop, id(storage)))
        memory.key, memory.writer, memory.holds_floats = id(storage), seq, holds_floats
        memory.pieces = memory.views = memory.taint = None
        memory.is_foreign = False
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
