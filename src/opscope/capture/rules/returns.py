"""Recognises a non-finite value that left the recorded ops and has come back, so that it keeps its origin."""

import zlib
from collections import OrderedDict
from typing import NamedTuple

from opscope.capture.arrays.values import Array, non_finite
from opscope.capture.lineage import Flow

_MOST_REMEMBERED = 1024
_MOST_ROWS = 64
_LARGEST = 2**28


class Return(NamedTuple):
    flow: Flow
    is_inferred: bool


class _Read(NamedTuple):
    flow: Flow
    step: int
    size: int


class Returns:
    def __init__(self) -> None:
        self._by_content: OrderedDict[tuple[int, int], Flow] = OrderedDict()
        self._last_number: _Read | None = None
        self._last_array: _Read | None = None

    def left(self, flow: Flow, array: Array, step: int) -> None:
        if array.size == 1:
            self._last_number = _Read(flow, step, 1)
        elif array.nbytes <= _LARGEST:
            self._last_array = _Read(flow, step, array.size)
            self._by_content[_fingerprint(array)] = flow
            if len(self._by_content) > _MOST_REMEMBERED:
                self._by_content.popitem(last=False)

    def find(self, array: Array, step: int) -> Return | None:
        """By its bytes or those of a row, as when it was batched. Or else it is inferred to be the last one read."""
        if array.size > 1 and self._by_content and array.nbytes <= _LARGEST:
            is_spoiled = non_finite(array).reshape(len(array), -1).any(axis=1)
            for part in (array, *array[is_spoiled][:_MOST_ROWS]):
                if part.size > 1 and (flow := self._by_content.get(_fingerprint(part))):
                    return Return(flow, is_inferred=False)
        reads = (self._last_number, self._last_array) if array.size == 1 else (self._last_array,)
        recent = (read for read in reads if read and read.step >= step - 1 and array.size in (1, read.size))
        return next((Return(read.flow, is_inferred=True) for read in recent), None)


def _fingerprint(array: Array) -> tuple[int, int]:
    return array.nbytes, zlib.crc32(array.tobytes())
