"""One table on disk: appends Parquet segments, and merges small ones under any live reader."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opscope.recording.layout import Segment, write_atomically
from opscope.recording.schema import TABLES

_ARROW_TYPES = {
    "BOOLEAN": pa.bool_(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "VARCHAR": pa.string(),
    "BLOB": pa.binary(),
}
_RISING_COLUMNS = {"seq", "site", "step", "time", "duration", "inputs"}
_MERGE_COUNT = 4
NEVER_MERGE = -1


def arrow_schema(table: str) -> pa.Schema:
    def arrow_type(sql: str) -> pa.DataType:
        return pa.list_(_ARROW_TYPES[sql[:-2]]) if sql.endswith("[]") else _ARROW_TYPES[sql]

    return pa.schema([(name, arrow_type(sql)) for name, sql in TABLES[table].items()])


def encode(rows: pa.Table) -> bytes:
    paths = {
        field.name: field.name + (".list.element" if pa.types.is_list(field.type) else "") for field in rows.schema
    }
    rising = {path: "DELTA_BINARY_PACKED" for name, path in paths.items() if name in _RISING_COLUMNS}
    sink = pa.BufferOutputStream()
    pq.write_table(
        rows,
        sink,
        compression="zstd",
        use_dictionary=False,
        column_encoding=rising,
        write_statistics=[name for name in ("id", "seq", "step", "finite") if name in paths],
        write_page_checksum=True,
        store_schema=False,
    )
    return bytes(sink.getvalue())


@dataclass
class Stored:
    segment: Segment
    size: int
    last_step: int
    merges: int


class TableFiles:
    def __init__(self, part: Path, name: str) -> None:
        self.folder = part / name
        self.schema = arrow_schema(name)
        self.stored: list[Stored] = []

    @property
    def size(self) -> int:
        return sum(stored.size for stored in self.stored)

    @property
    def end(self) -> int:
        return self.stored[-1].segment.end if self.stored else 0

    def append(self, rows: pa.Table, start: int) -> None:
        last_step = rows["step"][-1].as_py() if "step" in rows.column_names else 0
        self.stored.append(self._write(rows, start, start + rows.num_rows, last_step, merges=0))

    def read(self, group: list[Stored]) -> pa.Table:
        # Read from memory: given a path, pyarrow would start its own pool of threads in the user's process.
        files = (pa.BufferReader((self.folder / stored.segment.name).read_bytes()) for stored in group)
        return pa.concat_tables([pq.ParquetFile(file, pre_buffer=False).read(use_threads=False) for file in files])

    def replace(self, group: list[Stored], rows: pa.Table, merges: int) -> None:
        """Put one segment in the place of adjacent ones. It appears before they go, so a reader misses nothing."""
        new = self._write(rows, group[0].segment.start, group[-1].segment.end, group[-1].last_step, merges)
        at = self.stored.index(group[0])
        self.stored[at : at + len(group)] = [new]
        for old in group:
            if old.segment != new.segment:
                (self.folder / old.segment.name).unlink(missing_ok=True)

    def merge_small(self, largest: int) -> None:
        while len(group := self.stored[-_MERGE_COUNT:]) == _MERGE_COUNT:
            alike = all(stored.merges == group[0].merges != NEVER_MERGE for stored in group)
            if not alike or sum(stored.size for stored in group) > largest:
                return
            self.replace(group, self.read(group), group[0].merges + 1)

    def _write(self, rows: pa.Table, start: int, end: int, last_step: int, merges: int) -> Stored:
        data = encode(rows)
        segment = Segment(start, end, zlib.crc32(data))
        self.folder.mkdir(exist_ok=True)
        write_atomically(self.folder / segment.name, data)
        return Stored(segment, len(data), last_step, merges)
