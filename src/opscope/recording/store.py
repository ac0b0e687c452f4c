"""Turns batches of buffered rows into the files of one process's part."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from opscope.recording.retention import Pins, Retention
from opscope.recording.schema import TABLES
from opscope.recording.segments import TableFiles, encode

_LARGEST_MERGE = 4 * 2**20
_HOT_COLUMNS = ("site", "step", "time", "duration", "inputs", "shape")
_SUMMARY_COLUMNS = ("nan", "pos_inf", "neg_inf", "min", "max")


class Store:
    def __init__(self, part: Path, budget: int) -> None:
        self.tables = {name: TableFiles(part, name) for name in TABLES}
        self.retention = Retention(self.tables, budget)
        self._largest_merge = min(_LARGEST_MERGE, budget // 16)
        # pyarrow imports more modules on first use. That must not happen on the writer's thread, racing the user's.
        rows = self._events([(0, 0, 0, 0, (), (), 0, 0, 0, None, None, None)], 0)
        encode(rows.filter(np.array([True])).drop_null())

    def append(self, name: str, rows: Sequence[Any], start: int) -> None:
        table = self.tables[name]
        if name == "events":
            table.append(self._events(rows, start), start)
        else:
            table.append(pa.Table.from_pylist([_storable(row) for row in rows], table.schema), start)

    def tidy(self, pins: Pins) -> None:
        for table in self.tables.values():
            table.merge_small(self._largest_merge)
        self.retention.enforce(pins)

    def _events(self, rows: Sequence[tuple[Any, ...]], start: int) -> pa.Table:
        *hot, extras = zip(*rows, strict=True)
        columns: dict[str, Any] = dict(zip(_HOT_COLUMNS + _SUMMARY_COLUMNS, hot, strict=True))
        columns["seq"] = np.arange(start, start + len(rows))
        columns["finite"] = [
            None if nan is None else not (nan or high or low)
            for nan, high, low in zip(columns["nan"], columns["pos_inf"], columns["neg_inf"], strict=True)
        ]
        for at, extra in enumerate(extras):
            for name, value in _storable(extra).items() if extra else ():
                if name not in columns:
                    columns[name] = [None] * len(rows)
                columns[name][at] = value
        schema = self.tables["events"].schema
        arrays = [
            pa.array(columns[f.name], f.type) if f.name in columns else pa.nulls(len(rows), f.type) for f in schema
        ]
        return pa.table(arrays, schema=schema)


def _storable(row: dict[str, Any]) -> dict[str, Any]:
    return {name: _storable_cell(name, value) for name, value in row.items()}


def _storable_cell(name: str, value: Any) -> Any:
    if name == "attributes":
        return json.dumps({key: _plain(item) for key, item in value})
    if isinstance(value, str):
        # A file name that is not UTF-8 holds lone surrogates, which Parquet cannot.
        return value.encode(errors="backslashreplace").decode()
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if value is None or isinstance(value, int | float | str) else str(value)
