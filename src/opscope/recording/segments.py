"""One table on disk: appends Parquet segments, and merges small ones under any live reader."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opscope.recording.access import mode_of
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
_PIECE_BYTES = 4 * 2**20  # some 15,000 events
_BYTES_TO_CODE_A_VALUE = 5  # Parquet's two levels and a byte, which outweigh a list of booleans forty times
NEVER_MERGE = -1


def arrow_schema(table: str) -> pa.Schema:
    def arrow_type(sql: str) -> pa.DataType:
        return pa.list_(arrow_type(sql[:-2])) if sql.endswith("[]") else _ARROW_TYPES[sql]

    return pa.schema([(name, arrow_type(sql)) for name, sql in TABLES[table].items()])


def encode(schema: pa.Schema, pieces: Iterable[pa.Table]) -> bytes:
    """One Parquet file, with a row group for each piece."""
    paths = {field.name: field.name + (".list.element" if pa.types.is_list(field.type) else "") for field in schema}
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        use_dictionary=False,
        column_encoding={path: "DELTA_BINARY_PACKED" for name, path in paths.items() if name in _RISING_COLUMNS},
        write_statistics=[name for name in ("id", "seq", "step", "finite") if name in paths],
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        for piece in pieces:
            writer.write_table(piece)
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

    def append(self, batches: list[pa.Table], start: int) -> None:
        rows = pa.concat_tables(batches)
        last_step = rows["step"][-1].as_py() if "step" in rows.column_names else 0
        self.stored.append(self._write([rows], start, start + rows.num_rows, last_step, merges=0))

    def read(self, group: list[Stored]) -> pa.Table:
        return pa.concat_tables([self.schema.empty_table(), *self._pieces(group)])

    def _pieces(self, group: list[Stored]) -> Iterator[pa.Table]:
        """The rows in pieces of a bounded size, so that a merge takes little of the user's memory."""
        waiting: list[pa.Table] = []
        size = 0
        for stored in group:
            # From memory: given a path, pyarrow would start its own pool of threads in the user's process.
            file = pq.ParquetFile(pa.BufferReader((self.folder / stored.segment.name).read_bytes()), pre_buffer=False)
            for index in range(file.num_row_groups):
                waiting.append(file.read_row_group(index, use_threads=False))
                columns = map(file.metadata.row_group(index).column, range(file.metadata.num_columns))
                size += waiting[-1].nbytes + _BYTES_TO_CODE_A_VALUE * sum(column.num_values for column in columns)
                if size >= _PIECE_BYTES:
                    yield pa.concat_tables(waiting)
                    waiting, size = [], 0
        if waiting:
            yield pa.concat_tables(waiting)

    def replace(self, group: list[Stored], pieces: Iterable[pa.Table], merges: int) -> None:
        """Put one segment in the place of adjacent ones. It appears before they go, so a reader misses nothing."""
        new = self._write(pieces, group[0].segment.start, group[-1].segment.end, group[-1].last_step, merges)
        at = self.stored.index(group[0])
        self.stored[at : at + len(group)] = [new]
        for old in group:
            if old.segment != new.segment:
                with suppress(PermissionError):  # a reader on Windows has it open; later ones pass it over
                    (self.folder / old.segment.name).unlink(missing_ok=True)

    def merge_small(self, largest: int) -> None:
        while len(group := self.stored[-_MERGE_COUNT:]) == _MERGE_COUNT:
            alike = all(stored.merges == group[0].merges != NEVER_MERGE for stored in group)
            if not alike or sum(stored.size for stored in group) > largest:
                return
            self.replace(group, self._pieces(group), group[0].merges + 1)

    def _write(self, pieces: Iterable[pa.Table], start: int, end: int, last_step: int, merges: int) -> Stored:
        data = encode(self.schema, pieces)
        segment = Segment(start, end, zlib.crc32(data))
        mode = mode_of(self.folder.parent)
        self.folder.mkdir(mode, exist_ok=True)
        write_atomically(self.folder / segment.name, data, mode)
        return Stored(segment, len(data), last_step, merges)
