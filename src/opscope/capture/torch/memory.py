"""Who last wrote each storage. Dataflow edges come from here, which makes them right through views and aliases."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor, UntypedStorage

from opscope.capture.lineage import Flow
from opscope.capture.rules.endings import is_unintended
from opscope.capture.torch import private
from opscope.recording.vocabulary import Kind

if TYPE_CHECKING:
    pass

_MOST_PIECES = 256
_MOST_VIEWS = 1024
_OVERLAP_EFFORT = 1000


class Region(NamedTuple):
    """The bytes of a storage that one view covers."""

    start: int
    end: int
    item_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_solid: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Region":
        size = tensor.element_size()
        shape, strides = tuple(tensor.shape), tuple(stride * size for stride in tensor.stride())
        start = int(tensor.storage_offset()) * size
        span = size + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        return cls(start, start + span if tensor.numel() else start, size, shape, strides, tensor.is_contiguous())

    def overlaps(self, other: "Region") -> bool:
        if self.start >= other.end or other.start >= self.end:
            return False
        return (self.is_solid and other.is_solid) or _interleaved_regions_meet(self, other)

    def contains(self, other: "Region") -> bool:
        return self == other or (self.is_solid and self.start <= other.start and other.end <= self.end)


@functools.lru_cache(maxsize=4096)
def _interleaved_regions_meet(first: Region, second: Region) -> bool:
    """NumPy solves this exactly, given arrays with the same layout. Their memory is never touched."""

    def phantom(region: Region) -> Any:
        interface = {
            "version": 3,
            "data": (4096 + region.start, True),
            "typestr": f"|V{region.item_size}",
            "shape": region.shape,
            "strides": region.strides,
        }
        return np.asarray(type("Phantom", (), {"__array_interface__": interface})())

    return bool(np.may_share_memory(phantom(first), phantom(second), max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]


@dataclass(slots=True)
class Taint:
    """The sources that may be in a storage. With several, `labels` holds for each element the index of its own."""

    flows: list[Flow]
    labels: Tensor | None = None
    is_fresh: bool = True  # nothing has written to the storage since, so a view of all of it does hold them
    bytes_written: int = 0
    choice: Flow | None = None  # instead, the storage holds indices that a NaN decided
    tests: Sequence["NanTest"] = ()  # or the result of a test for non-finite values


def is_unwritten(taint: Taint) -> bool:
    return taint.is_fresh and len(taint.flows) == 1 and taint.flows[0].site.place.type.kind == Kind.EMPTY


class Memory(weakref.ref[UntypedStorage]):
    """One storage, held weakly. `is_foreign` says that code outside PyTorch may write to it."""

    __slots__ = ("holds_floats", "is_foreign", "key", "pieces", "taint", "untaint", "views", "writer")
    key: int
    writer: int
    pieces: dict[Region, int] | None
    views: dict[int, tuple[int, Any]] | None
    taint: Taint | None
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


def covers_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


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

    def set_taint(self, memory: Memory, taint: Taint | None) -> None:
        memory.taint = taint
        if taint is None:
            self.tainted.pop(memory.key, None)
        elif (storage := memory()) is not None:
            self.tainted[memory.key] = memory
            memory.untaint = weakref.ref(storage, functools.partial(self.tainted.pop, memory.key))

    @property
    def has_unintended(self) -> bool:
        taints = (memory.taint for memory in list(self.tainted.values()))
        return any(is_unintended(flow) for taint in taints if taint and not is_unwritten(taint) for flow in taint.flows)

    def clear(self) -> None:
        self.by_storage.clear()
        self.tainted.clear()
