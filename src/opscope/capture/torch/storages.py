"""The memory under a tensor: where the tensor lies in it, whose it is, and whether it can be read."""

from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from opscope.capture.torch import private
from opscope.capture.torch.values import PLAIN_TYPES

_STRIDED = torch.strided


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
    is_plain = type(tensor) in PLAIN_TYPES or not private.has_own_dispatch(type(tensor))
    return is_plain and tensor.layout is _STRIDED and not tensor.is_nested
