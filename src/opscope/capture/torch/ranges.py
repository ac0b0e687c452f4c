"""The one fused check: the range of each of some groups of tensors, with one wait for each device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opscope.capture.torch import native, private
from opscope.capture.torch.values import NATIVE_FLOATS, PLAIN_TYPES, as_real, elements_of, holds_floats

_LARGEST_JOINED = 2**15  # elements. Below this, copying costs less than a reduction of its own
_LARGEST_JOINED_ON_DEVICE, _ROOM_ON_DEVICE = 2**20, 8 * 2**20  # bytes, of one and of all. There a launch costs more
_STRIDED = torch.strided


class Range(NamedTuple):
    """Both ends are NaN if any element is."""

    low: float = 0.0
    high: float = 0.0

    @property
    def peak(self) -> float:
        return max(-self.low, self.high) if self.low <= self.high else math.inf

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.low)

    @property
    def is_bad(self) -> bool:
        return not -math.inf < self.low <= self.high < math.inf

    @property
    def word(self) -> str:
        return "NaN" if self.has_nan else "Inf" if self.high == math.inf else "-Inf"


_OF_NOTHING = Range()


def ranges(groups: Sequence[Sequence[Tensor]]) -> list[Range]:
    ends: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
    owners: defaultdict[torch.device, list[int]] = defaultdict(list)
    found: list[Range | None] = [None] * len(groups)
    for index, group in enumerate(groups):
        if native.extension:
            own, group = native.extension.range_of(group)
            found[index] = own and tuple.__new__(Range, own)
        for tensor in _joined(group) if group else ():
            ends[tensor.device] += torch.aminmax(tensor)
            owners[tensor.device].append(index)
    for device, scalars in ends.items():
        numbers = private.fetch(torch.stack(scalars))
        for index, low, high in zip(owners[device], numbers[::2], numbers[1::2], strict=True):
            so_far = found[index] or Range(low, high)
            is_nan = so_far.has_nan or math.isnan(low) or math.isnan(high)
            found[index] = Range(math.nan, math.nan) if is_nan else Range(min(low, so_far.low), max(high, so_far.high))
    return [range_ or _OF_NOTHING for range_ in found]


def ends_of(group: Sequence[Tensor]) -> list[Tensor]:
    """Single numbers that have the range of the group, for a later check. It does not wait for a device."""
    return [end for tensor in _joined(group) for end in torch.aminmax(tensor)]


def _joined(group: Sequence[Tensor]) -> list[Tensor]:
    large: list[Tensor] = []
    room = _ROOM_ON_DEVICE
    small: defaultdict[tuple[torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
    for tensor in group:
        is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is _STRIDED and not tensor.is_nested
        if not is_plain or tensor.dtype not in NATIVE_FLOATS:
            if not holds_floats(tensor) or (elements := elements_of(tensor)) is None:
                continue
            tensor = as_real(elements) if elements.data_ptr() else elements
        if not tensor.data_ptr():  # it is on the meta device, or its memory was freed, or it stands for zeros
            continue
        size = tensor.numel()
        if size > _LARGEST_JOINED and not tensor.is_cpu and tensor.nbytes <= min(room, _LARGEST_JOINED_ON_DEVICE):
            room -= tensor.nbytes
        elif size > _LARGEST_JOINED:
            large.append(tensor)
            continue
        if size:
            small[tensor.dtype, tensor.device].append(tensor)
    return large + [tensors[0] if len(tensors) == 1 else private.flatten(tensors) for tensors in small.values()]
