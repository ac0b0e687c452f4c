"""Events on their way to disk, packed as they come.

An object for each would keep the user's garbage collector busy, and the writer's thread would hold the interpreter lock
to convert them. PyTorch's native tap adds to the same bytes, in `rows.h`.
"""

import json
import math
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from opscope.recording.summary import Summary

CELLS = ("site", "step", "time", "duration", "input_count", "dimensions", *Summary._fields)
# All are floats, with NaN for null. No count or time comes near 2**53, up to which a float is exact.
_ROW, _NULL = struct.Struct(f"{len(CELLS)}d"), math.nan
_SUMMARY = struct.Struct(f"{len(Summary._fields)}d")  # the end of a row


class EventBuffer:
    # The native tap reads these where they lie.
    __slots__ = ("__dict__", "cells", "inputs", "offset", "offsets", "rare", "shapes")

    def __init__(self, first_seq: int) -> None:
        self.offset = first_seq  # the `seq` of the next row, less its position
        self.offsets = {0: first_seq}  # by the first row that has each
        self.cells = bytearray()
        self.inputs, self.shapes = bytearray(), bytearray()  # of 64-bit integers
        self.rare: defaultdict[str, dict[int, Any]] = defaultdict(dict)  # by column, then by row
        self._as_json: dict[str, str] = {}  # by repr, which is quicker: an optimizer gives each weight the same numbers

    def __len__(self) -> int:
        return len(self.cells) // _ROW.size

    def reserve(self, count: int) -> int:
        row = len(self)
        self.offset = self.offsets[row] = self.offset + count
        return self.offset - count + row

    def add(
        self,
        site: int,
        step: int,
        time: int,
        duration: int | None,
        inputs: tuple[int, ...],
        shape: Sequence[int] | None,
        summary: Summary,
        extra: dict[str, Any] | None,
    ) -> int:
        """Returns the row's position. `extra` holds the columns that are mostly null."""
        row = len(self)
        nan, pos_inf, neg_inf, low, high = summary
        cells = _ROW.pack(
            site,
            step,
            time,
            _NULL if duration is None else duration,
            len(inputs),
            -1 if shape is None else len(shape),
            _NULL if nan is None else nan,
            _NULL if pos_inf is None else pos_inf,
            _NULL if neg_inf is None else neg_inf,
            _NULL if low is None else low,
            _NULL if high is None else high,
        )
        edges, sizes = array("q", inputs), array("q", shape or ())
        # With no call between them, Ctrl-C cannot part these.
        self.cells += cells
        self.inputs += edges
        self.shapes += sizes
        if extra:
            for name, value in extra.items():
                self.rare[name][row] = self.as_json(value) if name == "attributes" else value
        return row

    def position(self, seq: int) -> int:
        """Of the first row from that event on."""
        end = len(self)
        for first, offset in reversed(self.offsets.items()):
            if seq - offset >= first:
                return min(seq - offset, end)
            end = first
        return 0

    def set_summary(self, seq: int, summary: Summary) -> None:
        cells = [_NULL if value is None else value for value in summary]
        _SUMMARY.pack_into(self.cells, (self.position(seq) + 1) * _ROW.size - _SUMMARY.size, *cells)

    def split(self, row: int) -> "EventBuffer":
        """Moves the rows from that position on to a new buffer."""
        cells = array("d", self.cells[row * _ROW.size :])
        inputs = len(self.inputs) - 8 * int(sum(cells[CELLS.index("input_count") :: len(CELLS)]))
        shapes = len(self.shapes) - 8 * int(sum(max(own, 0) for own in cells[CELLS.index("dimensions") :: len(CELLS)]))
        rest = EventBuffer(self.offset + row)
        rest.offsets = {max(first - row, 0): offset + row for first, offset in self.offsets.items()}
        rest.cells, rest.inputs, rest.shapes = bytearray(cells), self.inputs[inputs:], self.shapes[shapes:]
        for name, by_row in self.rare.items():
            for moved in sorted(takewhile(lambda own: own >= row, reversed(by_row))):
                rest.rare[name][moved - row] = by_row.pop(moved)
        self.offsets = {first: offset for first, offset in self.offsets.items() if first <= row}
        del self.cells[row * _ROW.size :], self.inputs[inputs:], self.shapes[shapes:]
        return rest

    def as_json(self, attributes: Iterable[tuple[str, Any]]) -> str:
        if (key := repr(attributes)) not in self._as_json:
            self._as_json[key] = attributes_json(attributes)
        return self._as_json[key]


def attributes_json(attributes: Iterable[tuple[str, Any]]) -> str:
    return json.dumps({name: _plain(value) for name, value in attributes})


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, (int, str)) else str(value)
