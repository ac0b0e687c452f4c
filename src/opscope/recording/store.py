"""Turns batches of buffered rows into the files of one process's part."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.recording.buffer import CELLS, EventBuffer, attributes_json
from opscope.recording.retention import Pins, Retention
from opscope.recording.schema import TABLES
from opscope.recording.segments import TableFiles, encode
from opscope.recording.spare import Spare
from opscope.recording.summary import UNMEASURED

_LARGEST_MERGE = 4 * 2**20


class Store:
    def __init__(self, part: Path, budget: int) -> None:
        self.tables = {name: TableFiles(part, name) for name in TABLES}
        self.spare = Spare()
        self.retention = Retention(self.tables, budget)
        self._largest_merge = min(_LARGEST_MERGE, budget // 16)
        # pyarrow imports more modules on first use. That must not happen on the writer's thread, racing the user's.
        sample = EventBuffer(0)
        sample.add(0, 0, 0, 0, (), (), UNMEASURED, {"iteration": 0})
        rows = self._events(sample).filter(np.array([True])).drop_null()
        encode(rows.schema, [rows])

    def as_table(self, name: str, rows: EventBuffer | list[dict[str, Any]]) -> pa.Table:
        if isinstance(rows, EventBuffer):
            return self._events(rows)
        return pa.Table.from_pylist([_storable(row) for row in rows], self.tables[name].schema)

    def tidy(self, pins: Pins) -> None:
        for table in self.tables.values():
            table.merge_small(self._largest_merge)
        self.retention.enforce(pins)

    def _events(self, rows: EventBuffer) -> pa.Table:
        count, schema = len(rows), self.tables["events"].schema
        cells = dict(zip(CELLS, np.frombuffer(rows.cells).reshape(count, len(CELLS)).T, strict=True))
        columns = {name: _column(cells[name], schema.field(name).type) for name in CELLS if name in schema.names}
        columns["seq"] = np.arange(count) + np.repeat(list(rows.offsets.values()), np.diff([*rows.offsets, count]))
        columns["inputs"] = _lists(rows.inputs, cells["input_count"])
        columns["shape"] = _lists(rows.shapes, cells["dimensions"])
        is_bad = (cells["nan"] > 0) | (cells["pos_inf"] > 0) | (cells["neg_inf"] > 0)
        columns["finite"] = pa.array(~is_bad, mask=np.isnan(cells["nan"]))
        for name, by_row in rows.rare.items():
            columns[name] = _sparse(by_row, count, schema.field(name).type)
        for field in schema:
            columns.setdefault(field.name, pa.nulls(count, field.type))
        return pa.table({name: columns[name] for name in schema.names}, schema=schema)


def _column(numbers: NDArray[np.float64], kind: pa.DataType) -> Any:
    is_null = np.isnan(numbers)
    return pa.array(np.where(is_null, 0, numbers), mask=is_null).cast(kind, safe=False)


def _sparse(by_row: dict[int, Any], count: int, kind: pa.DataType) -> Any:
    """The program waits for as long as Python objects are converted, so the nulls never become any."""
    which = np.full(count, -1)
    which[np.fromiter(by_row, np.int64, len(by_row))] = np.arange(len(by_row))
    return pa.array(list(by_row.values()), kind).take(pa.array(which, mask=which < 0))


def _lists(items: bytearray, lengths: NDArray[np.float64]) -> pa.ListArray:
    """A length of -1 stands for null."""
    sizes = lengths.astype(np.int32)
    offsets = np.r_[0, sizes.clip(0).cumsum()].astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(np.frombuffer(bytes(items), np.int64)), mask=pa.array(sizes < 0))


def _storable(row: dict[str, Any]) -> dict[str, Any]:
    return {name: _storable_cell(name, value) for name, value in row.items()}


def _storable_cell(name: str, value: Any) -> Any:
    if name == "attributes":
        return attributes_json(value)
    if isinstance(value, str):
        # A file name that is not UTF-8 holds lone surrogates, which Parquet cannot.
        return value.encode(errors="backslashreplace").decode()
    return value
