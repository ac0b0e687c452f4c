"""The memory under a tensor: where the tensor lies in it, whose it is, and whether it can be read."""

import ctypes
import functools
import os
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy
from torch.utils.dlpack import from_dlpack

from opscope.capture.torch import private
from opscope.capture.torch.values import PLAIN_TYPES, elements_of

_OVERLAP_EFFORT = 1000


class Layout(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return tuple.__new__(cls, (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()))

    def over(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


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


def flat(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    return Layout(dtype, 0, (storage.nbytes() // dtype.itemsize,), (1,)).over(storage)


def covers_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def has_storage(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN_TYPES or not (private.has_own_dispatch(type(tensor)) or is_lazy(tensor))
    return is_plain and private.has_storage(tensor) and not tensor.is_nested


def size_of(tensors: Iterable[Tensor]) -> int:
    """In bytes, of those that are strided."""
    return sum(tensor.nbytes for tensor in tensors if has_storage(tensor))


def pieces_of(tensor: Tensor | None) -> list[Tensor]:
    """The strided tensors that hold its elements."""
    inner = () if tensor is None or is_lazy(tensor) else map(elements_of, private.unwrapped(tensor))
    return [piece for piece in inner if piece is not None and has_storage(piece)]


def is_private(storage: UntypedStorage) -> bool:
    """PyTorch allocated it for this process alone. Any other may be unmapped, or costs a file descriptor to keep."""
    return storage.resizable() and not (storage.device.type == "cpu" and storage.is_shared())


class WeakStorage:
    """Like `weakref.ref`, for a storage that may be shared. Two for one storage have the same `key`."""

    __slots__ = ("key",)

    def __init__(self, storage: UntypedStorage) -> None:
        self.key = weakref.ref(storage)

    def __call__(self) -> UntypedStorage | None:
        return storage if (storage := self.key()) is not None and private.is_alive(storage) else None


def can_read(storage: UntypedStorage) -> bool:
    """For a look at any other time than in an op that reads it, when the program vouches for its memory."""
    if not private.is_alive(storage):
        return False
    size, device = storage.nbytes(), storage.device.type
    if not size or device == "meta" or not (start := storage.data_ptr()):  # a tensor of zeros may have no memory
        return False
    return device != "cpu" or storage.resizable() or _is_mapped(start, start + size - 1)


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    """The copy of an array's memory cannot be resized either, which is what marks it as data from outside."""
    copy: UntypedStorage = storage.clone()
    if storage.resizable():
        return copy
    return from_dlpack(flat(copy, torch.uint8)).untyped_storage()


def _is_mapped(*addresses: int) -> bool:
    """The kernel reads them for us, and refuses where we would crash."""
    reader, writer = os.pipe()
    try:
        return all(os.write(writer, (ctypes.c_char * 1).from_address(address)) for address in addresses)
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
