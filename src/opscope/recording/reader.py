"""SQL over the tables of a recording, which may be damaged or still growing."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import duckdb

from opscope.recording.errors import OpscopeError
from opscope.recording.parts import Part, find_recording, list_parts
from opscope.recording.schema import TABLES

Row = dict[str, Any]

_TRIES = 8

# A call of a compiled graph stands for one event a node. A negative input -1-k is the call's argument k.
_COMPILED_EVENTS = """
    SELECT c.attempt, c.rank, c.seq + n.position AS seq, n.site, c.step, c.time, n.shape, c.seq AS call,
        [CASE WHEN i < 0 THEN c.arguments[-i] ELSE c.seq + i END FOR i IN n.inputs] AS inputs, {summaries}
    FROM calls c JOIN nodes n USING (attempt, rank, graph)
""".format(
    summaries=", ".join(
        f"c.{name}[n.position + 1] AS {name}"
        for name in ("finite", "nan", "pos_inf", "neg_inf", "min", "max", "iteration")
    )
)


class Reader:
    """Each table is a view over all processes, with the columns `attempt` and `rank` added."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = find_recording(Path(path))
        self.parts: list[Part] = []
        self._folder = self.path.absolute()
        self._database = duckdb.connect(
            config={"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": ""}
        )
        self._database.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")
        self.refresh()

    def refresh(self) -> None:
        """Take in what was written since the last look. Segments that were checked before are not read again."""
        for tries_left in reversed(range(_TRIES)):
            try:
                known = {part.folder: part for part in self.parts}
                self.parts = [known.get(part.folder, part) for part in list_parts(self._folder)]
                for part in self.parts:
                    part.scan()
                for table in reversed(TABLES):
                    self._define(table)
            except (OSError, duckdb.IOException) as error:
                if not tries_left:
                    raise OpscopeError(f"cannot read {self.path}: {error}") from None
            else:
                return

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        for tries_left in reversed(range(_TRIES)):
            try:
                cursor = self._database.execute(sql, parameters)
                names = [column[0] for column in cursor.description]
                return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
            except duckdb.IOException as error:
                if not tries_left:
                    raise OpscopeError(f"cannot read {self.path}: {error}") from None
                self.refresh()  # a live writer merged a segment away
        raise AssertionError

    def _define(self, table: str) -> None:
        columns = {"attempt": "INTEGER", "rank": "INTEGER", **TABLES[table]}
        # The empty first branch supplies any column that an older writer did not know.
        branches = ["SELECT " + ", ".join(f'NULL::{sql} AS "{name}"' for name, sql in columns.items()) + " WHERE false"]
        for part in self.parts:
            if files := ", ".join(_literal(glob.escape(str(path))) for path in part.segments[table]):
                source = f"read_parquet([{files}], hive_partitioning = false, union_by_name = true)"
                branches.append(f"SELECT {part.attempt} AS attempt, {part.rank} AS rank, * FROM {source}")
        if table == "events" and any(part.segments["calls"] for part in self.parts):
            branches.append(_COMPILED_EVENTS)
        names = ", ".join(f'"{name}"' for name in columns)
        self._database.execute(
            f"CREATE OR REPLACE VIEW {table} AS SELECT {names} FROM ({' UNION ALL BY NAME '.join(branches)})"
        )


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
