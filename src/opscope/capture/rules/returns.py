"""Recognises a non-finite value that left the recorded ops and has come back, so that it keeps its origin."""

import zlib
from collections import OrderedDict
from typing import NamedTuple

from opscope.capture.lineage import Flow
from opscope.capture.rules.runs import Array, ArrayOps, size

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
    def __init__(self, ops: ArrayOps) -> None:
        self._ops = ops
        self._by_content: OrderedDict[tuple[int, int], Flow] = OrderedDict()
        self._last_number: _Read | None = None
        self._last_array: _Read | None = None

    def left(self, flow: Flow, array: Array, step: int) -> None:
        if size(array) == 1:
            self._last_number = _Read(flow, step, 1)
        else:
            self._last_array = _Read(flow, step, size(array))
            self.remember(flow, array)

    def remember(self, flow: Flow, array: Array) -> None:
        """To be known by its bytes alone, as what is written to a file is."""
        if array.nbytes <= _LARGEST:
            self._by_content[self._fingerprint(array)] = flow
            if len(self._by_content) > _MOST_REMEMBERED:
                self._by_content.popitem(last=False)

    def with_bytes_of(self, array: Array) -> Flow | None:
        is_candidate = any(length == array.nbytes for length, _ in self._by_content)
        return self._by_content.get(self._fingerprint(array)) if is_candidate else None

    def find(self, array: Array, step: int) -> Return | None:
        """By its bytes or those of a row, as when it was batched. Or else it is inferred to be the last one read."""
        if size(array) == 1:
            return self.as_number(step)
        if self._by_content and array.nbytes <= _LARGEST:
            spoilt = self._ops.first_true(self._ops.non_finite(array).reshape(len(array), -1).any(1), _MOST_ROWS)
            for part in (array, *(array[row] for row in spoilt)):
                if size(part) > 1 and (flow := self.with_bytes_of(part)):
                    return Return(flow, is_inferred=False)
        read = self._last_array
        if read is None or read.size != size(array):
            return None
        is_alike = read.step >= step - 1 or read.flow.summary.bad == self._ops.summarize(array).bad
        return Return(read.flow, is_inferred=True) if is_alike else None

    def as_number(self, step: int) -> Return | None:
        """The value last read out, if that was a moment ago."""
        recent = (read for read in (self._last_number, self._last_array) if read and read.step >= step - 1)
        return next((Return(read.flow, is_inferred=True) for read in recent), None)

    def _fingerprint(self, array: Array) -> tuple[int, int]:
        return array.nbytes, zlib.crc32(self._ops.raw_bytes(array)[1])
