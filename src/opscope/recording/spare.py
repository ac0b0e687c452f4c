"""A copy in memory of the tables that explain a fault, so that the answer survives a full disk or a deleted folder."""

from collections import defaultdict, deque

import pyarrow as pa

_EXPLAINING = ("files", "frames", "stacks", "sites", "nodes", "flows", "operands", "sends", "harms")
_RECENT_BATCHES = 3  # of each other table, once writing has failed
_MOST_BYTES, _MOST_BYTES_WITH_VALUES = 128 * 2**20, 32 * 2**20


class Spare:
    def __init__(self) -> None:
        self.keeps_recent = False
        self._batches = defaultdict[str, deque[pa.Table]](deque)
        self._size = 0

    def add(self, table: str, rows: pa.Table) -> None:
        batches = self._batches[table]
        if table in _EXPLAINING and self._size < _MOST_BYTES:
            if table == "operands" and self._size + rows.nbytes > _MOST_BYTES_WITH_VALUES:
                at = rows.schema.get_field_index("data")
                rows = rows.set_column(at, "data", pa.nulls(rows.num_rows, pa.binary()))
            batches.append(rows)
            self._size += rows.nbytes
        elif table in ("events", "calls", "steps") and self.keeps_recent:
            batches.append(rows)
            if len(batches) > _RECENT_BATCHES:
                batches.popleft()

    def tables(self) -> dict[str, pa.Table]:
        return {table: pa.concat_tables(batches) for table, batches in self._batches.items() if batches}
