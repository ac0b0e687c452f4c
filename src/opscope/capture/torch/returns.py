"""Recognises a non-finite value that left PyTorch and has come back, so that it keeps its origin."""

import zlib
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import UntypedStorage

from opscope.capture.lineage import Flow, by_blame
from opscope.capture.torch.calls import Output
from opscope.capture.torch.memory import Memory
from opscope.capture.torch.storages import can_read
from opscope.capture.torch.values import raw_bytes

_MOST_SAVED = 256
_LARGEST_SAVED = 2**28


class _Read(NamedTuple):
    flow: Flow
    step: int
    size: int


class Returns:
    def __init__(self) -> None:
        self._saved: OrderedDict[tuple[int, int], Flow] = OrderedDict()
        self._last_number: _Read | None = None
        self._last_array: _Read | None = None

    def was_read(self, flow: Flow, step: int, size: int) -> None:
        if size == 1:
            self._last_number = _Read(flow, step, size)
        else:
            self._last_array = _Read(flow, step, size)

    def may_be_saved(self, memories: Iterable[Memory]) -> None:
        for memory in memories:
            flows = [flow for flow in memory.taint.flows if not flow.source.is_deliberate] if memory.taint else []
            if flows and (storage := memory()) is not None and storage.nbytes() <= _LARGEST_SAVED and can_read(storage):
                self._saved[_fingerprint(storage)] = min(flows, key=by_blame)
                if len(self._saved) > _MOST_SAVED:
                    self._saved.popitem(last=False)

    def loaded(self, output: Output) -> Flow | None:
        """The value that was saved with exactly these bytes."""
        storage = output.elements.untyped_storage()
        is_candidate = any(size == storage.nbytes() for size, _ in self._saved)
        return self._saved.get(_fingerprint(storage)) if is_candidate else None

    def as_number(self, step: int) -> Flow | None:
        """The value last read out, if that was a moment ago. An inference, like `as_array`."""
        reads = (self._last_number, self._last_array)
        return next((read.flow for read in reads if read and read.step >= step - 1), None)

    def as_array(self, output: Output, step: int) -> Flow | None:
        """The array last read out, if it is as large as `output` and either recent or spoiled alike."""
        read, size = self._last_array, output.elements.numel()
        if size == 1:
            return self.as_number(step)
        if read is None or read.size != size:
            return None
        return read.flow if read.step >= step - 1 or read.flow.summary.bad == output.summary.bad else None


def _fingerprint(storage: UntypedStorage) -> tuple[int, int]:
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return storage.nbytes(), zlib.crc32(raw_bytes(as_bytes)[1])
