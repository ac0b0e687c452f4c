"""Small state on a device that one forward pass writes, such as the statistics of every batch norm.

A copy of each would take a launch. So those that were written together before are copied together.
"""

import weakref

import torch
from torch import Tensor, UntypedStorage

from opscope.capture.torch import devices
from opscope.capture.torch.storages import Layout, can_read

_LARGEST = 2**16  # bytes

_Place = tuple[weakref.ref[UntypedStorage], Layout]


class Companions:
    def __init__(self) -> None:
        # By the first of a device and dtype that a pass wrote, the others that were copied in that pass.
        self._groups = weakref.WeakKeyDictionary[UntypedStorage, list[_Place]]()
        self._growing: dict[tuple[torch.device, torch.dtype], list[_Place]] = {}

    def pass_began(self) -> None:
        self._growing = {}

    def of(self, tensor: Tensor) -> list[Tensor]:
        """It is about to be copied. If it is the first of its kind in this pass, gives those that have followed it."""
        if not devices.is_off_host(tensor) or tensor.dim() != 1 or tensor.nbytes > _LARGEST:
            return []
        storage, kind = tensor.untyped_storage(), (tensor.device, tensor.dtype)
        if (group := self._growing.get(kind)) is not None:
            if (place := (weakref.ref(storage), Layout.of(tensor))) not in group:
                group.append(place)
            return []
        group = self._growing[kind] = self._groups.setdefault(storage, [])
        group[:] = [place for place in group if _is_there(place, tensor)]
        return [layout.over(own) for held, layout in group if (own := held()) is not None]


def copied_together(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch.cat([tensor.detach() for tensor in tensors]).split([len(tensor) for tensor in tensors]))


def _is_there(place: _Place, first: Tensor) -> bool:
    storage, layout = place[0](), place[1]
    end = (layout.offset + (layout.shape[0] - 1) * layout.strides[0] + 1) * layout.dtype.itemsize
    return storage is not None and layout.dtype == first.dtype and can_read(storage) and end <= storage.nbytes()
