"""The memory under a tensor: where the tensor lies in it, whose it is, and whether it can be read."""

import ctypes
import os
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy
from torch.utils.dlpack import from_dlpack

from opscope.capture.torch import private
from opscope.capture.torch.values import PLAIN_TYPES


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


def has_storage(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN_TYPES or not (private.has_own_dispatch(type(tensor)) or is_lazy(tensor))
    return is_plain and private.has_storage(tensor) and not tensor.is_nested


def is_private(storage: UntypedStorage) -> bool:
    """PyTorch allocated it for this process alone. Any other may be unmapped, or costs a file descriptor to keep."""
    return storage.resizable() and not (storage.device.type == "cpu" and storage.is_shared())


def can_read(storage: UntypedStorage) -> bool:
    """For a look at any other time than in an op that reads it, when the program vouches for its memory."""
    size, device = storage.nbytes(), storage.device.type
    if not size or device == "meta" or not (start := storage.data_ptr()):  # a tensor of zeros may have no memory
        return False
    return device != "cpu" or storage.resizable() or _is_mapped(start, start + size - 1)


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    """The copy of an array's memory cannot be resized either, which is what marks it as data from outside."""
    copy: UntypedStorage = storage.clone()
    if storage.resizable():
        return copy
    return from_dlpack(Layout(torch.uint8, 0, (copy.nbytes(),), (1,)).over(copy)).untyped_storage()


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
