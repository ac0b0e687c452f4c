"""SQL over the tables of a recording, which may be damaged or still growing."""

import copy
import glob
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import duckdb

from opscope.recording.database import FILE, connect, literals, no_rows, quiet, scan, spelling
from opscope.recording.errors import OpscopeError
from opscope.recording.layout import PART_NAME, PROCESS
from opscope.recording.masking.masks import masked_columns, masked_rows
from opscope.recording.parts import Part, Source, find_recording, list_parts, local_names
from opscope.recording.remote import Remote
from opscope.recording.schema import TABLES
from opscope.recording.soundness import flaws
from opscope.recording.summary import Summary

if TYPE_CHECKING:
    import pyarrow

Row = dict[str, Any]
Result = TypeVar("Result")

_TRIES = 8
_MOST_CHECKED_AT_ONCE = 8  # with more processes, reading every file for its checksum would take too long
_MOST_BRANCHES = 8
_GRAPHS = ("calls", "nodes")
_PART_OF_FILE = ", ".join(
    f"regexp_extract({FILE}, '.*{PART_NAME.pattern}', {group})::INTEGER AS {name}"
    for group, name in enumerate(("attempt", "rank"), 1)
)

# What a dump adds to the tables of a recording.
FOREIGN_TABLES = {
    "inferred_edges": {"seq": "BIGINT", "input": "BIGINT"},
    "caveats": {"flow": "BIGINT", "text": "VARCHAR"},
}

# A call of a compiled graph stands for one event a node. A negative input -1-k is the call's argument k.
_COMPILED_EVENTS = """
    SELECT c.attempt, c.rank, c.seq + n.position AS seq, n.site, c.step, c.time, c.seq AS call, {summaries},
        coalesce(c.shapes[n.position + 1], n.shape) AS shape,
        [CASE WHEN i < 0 THEN c.arguments[-i] ELSE c.seq + i END FOR i IN n.inputs
            IF CASE WHEN i < 0 THEN c.arguments[-i] IS NOT NULL ELSE c.ran[i + 1] IS NOT false END] AS inputs
    FROM calls c JOIN nodes n USING (attempt, rank, graph) WHERE c.ran[n.position + 1] IS NOT false
""".format(
    summaries=", ".join(
        f"c.{name}[n.position + 1] AS {name}"
        for name in (*Summary._fields, "finite", "iteration", "mean", "norm", "zeros", "fingerprint", "sketch")
    )
)


class Reader:
    """Each table is a view over all processes, with the columns `attempt` and `rank` added. Threads may share it.

    A view is made, and its segments are fetched and checked, when a query first names it.
    Credentials are masked in all that it returns, except by `users_query`.
    """

    def __init__(self, path: str | os.PathLike[str], source: Source | None = None) -> None:
        self._remote = Remote(path) if isinstance(path, str) and "://" in path and not source else None
        self.path: Path | str = (
            source.path if source else self._remote.url if self._remote else find_recording(Path(path))
        )
        self.source = source
        self.parts: list[Part] = []
        self._only: Part | None = None
        self._folder = self._remote.folder if self._remote else Path(self.path).absolute()
        self._tables = TABLES | FOREIGN_TABLES if source else TABLES
        self._database = connect()
        self._views: dict[tuple[str, str], str] = {}  # by schema and table
        self._current: set[tuple[str, str]] = set()
        self._refreshing = threading.RLock()
        self._per_thread = threading.local()
        self.refresh()

    @property
    def originals(self) -> list[Path]:
        """The files that a report or an export copies from, and that it must be no more readable than."""
        if self.source:
            return [self._folder, *(path for path in self._folder.glob("*") if path.is_file())]
        return [path for part in self.parts for path in (part.folder / PROCESS, *part.segments["files"][:1])]

    def within(self, part: Part | None) -> "Reader":
        """A reader whose tables hold only the rows of `part`, so that its queries touch no other's files; or all."""
        narrowed = copy.copy(self)
        narrowed._only = None if self.source or len(self.parts) == 1 else part
        return narrowed

    def refresh(self) -> None:
        """Take in what was written since the last look. Segments that were checked before are not read again."""
        with self._refreshing:
            for tries_left in reversed(range(_TRIES)):
                try:
                    self.parts[:] = self._foreign_parts(self.source) if self.source else self._own_parts()
                    self._current.clear()
                except (OSError, duckdb.Error) as error:
                    if not tries_left:
                        raise self._unreadable(error) from None
                else:
                    return

    def _own_parts(self) -> list[Part]:
        if self._remote:
            self._remote.look()
        names = self._remote.names if self._remote else local_names
        known = {part.folder: part for part in self.parts}
        parts = [known.get(part.folder, part) for part in list_parts(self._folder, names(self._folder))]
        for part in parts:
            part.scan(names)
        if len(parts) <= _MOST_CHECKED_AT_ONCE and not self._remote:
            self._check(parts, TABLES)
        return [part for part in parts if not part.only_launched] or parts

    def _check(self, parts: list[Part], tables: Iterable[str]) -> None:
        pairs = [(part, table) for table in tables for part in parts]
        unchecked = {path: table for part, table in pairs for path in part.unchecked(table)}
        if self._remote:
            self._remote.fetch(list(unchecked))
        found = flaws(self._cursor(), unchecked)
        for part, table in pairs:
            part.take_verdicts(table, found)

    def _foreign_parts(self, source: Source) -> list[Part]:
        parts = source.parts()
        _hold(self._cursor(), [part for part in parts if not any(part is known for known in self.parts)])
        return parts

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        def fetch() -> list[Row]:
            cursor = self._ready_for(sql).execute(sql, parameters)
            names = [column[0] for column in cursor.description]
            return masked_rows([dict(zip(names, row, strict=True)) for row in cursor.fetchall()])

        return self._retrying(fetch)

    def columns(self, sql: str) -> dict[str, Any]:
        """The result as NumPy arrays, for more rows than Python objects would suit."""
        return self._retrying(lambda: masked_columns(self._ready_for(sql).execute(sql).fetchnumpy()))

    def users_query(self, sql: str, limit: int | None = None) -> "pyarrow.Table":
        """Run a query that a user wrote, in a database that can reach no file but the segments, and only read."""
        sql = sql.encode(errors="backslashreplace").decode()

        def fetch() -> "pyarrow.Table":
            with self._confined_database(sql) as database:
                try:
                    statements = database.extract_statements(sql)
                    if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                        raise OpscopeError("sql takes one query that only reads, such as SELECT, DESCRIBE or SHOW")
                    rows = database.sql(sql)
                    return (rows if limit is None else rows.limit(limit)).to_arrow_table()
                except duckdb.IOException:
                    raise
                except duckdb.Error as error:
                    raise OpscopeError(_first_paragraph(error)) from None

        return self._retrying(fetch)

    def _confined_database(self, sql: str) -> duckdb.DuckDBPyConnection:
        database, named = connect(), self._tables_in(sql)
        _hold(database, [part for part in self.parts if part.is_foreign])
        with self._refreshing:
            for table in reversed(self._tables):
                # The files of a large or distant recording are read only for the tables that the query spells out.
                is_wanted = table in named or not any(part.unchecked(table) for part in self.parts)
                database.execute(self._view(table, self.parts if is_wanted else []))
        paths = [spelling(path) for part in self.parts for paths in part.segments.values() for path in paths]
        database.execute(f"SET allowed_paths = {literals({*paths, *map(glob.escape, paths)})}")
        database.execute("SET enable_external_access = false; SET lock_configuration = true")
        return database

    def _retrying(self, fetch: Callable[[], Result]) -> Result:
        for tries_left in reversed(range(_TRIES)):
            try:
                return fetch()
            except (duckdb.IOException, OSError) as error:
                if not tries_left:
                    raise self._unreadable(error) from None
                self.refresh()  # a live writer merged a segment away
            except (duckdb.Error, UnicodeDecodeError) as error:  # DuckDB's message may quote a file's bytes
                raise self._unreadable(error) from None
        raise AssertionError

    def _unreadable(self, error: Exception) -> OpscopeError:
        return OpscopeError(f"cannot read {self.path}: {_first_paragraph(error)}")

    def _cursor(self) -> duckdb.DuckDBPyConnection:
        if not hasattr(self._per_thread, "cursor"):
            self._per_thread.cursor = quiet(self._database.cursor())
        cursor: duckdb.DuckDBPyConnection = self._per_thread.cursor
        return cursor

    def _tables_in(self, sql: str) -> list[str]:
        """Those that `sql` may read, each after any that its view reads in turn."""
        words = set(re.findall(r"\w+", sql.lower()))
        return [table for table in reversed(self._tables) if table in words or (table in _GRAPHS and "events" in words)]

    def _ready_for(self, sql: str) -> duckdb.DuckDBPyConnection:
        only, cursor = self._only, self._cursor()
        schema = f"part_{only.attempt}_{only.rank}" if only else "main"
        with self._refreshing:
            if getattr(self._per_thread, "schema", "main") != schema:
                cursor.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}; USE {schema}")
                self._per_thread.schema = schema
            for table in self._tables_in(sql):
                if (key := (schema, table)) not in self._current:
                    if (view := self._view(table, [only] if only else self.parts)) != self._views.get(key):
                        cursor.execute(view)
                    self._views[key] = view
                    self._current.add(key)
        return cursor

    def _view(self, table: str, parts: list[Part]) -> str:
        self._check(parts, [table])
        columns = {"attempt": "INTEGER", "rank": "INTEGER", **self._tables[table]}
        branches = [no_rows(columns)]
        filled = [part for part in parts if part.has_rows(table)]
        if len(filled) > _MOST_BRANCHES and not self.source:
            branches.append(f"SELECT {_PART_OF_FILE}, * FROM {_scan(filled, table)}")
        else:
            for part in filled:
                source = _held_name(part, table) if part.is_foreign else _scan([part], table)
                branches.append(f"SELECT {part.attempt} AS attempt, {part.rank} AS rank, * FROM {source}")
        if table == "events" and any(part.has_rows("calls") for part in parts):
            branches.append(_COMPILED_EVENTS)
        # Another tool may have written a column with a wider type.
        names = ", ".join(f'"{name}"::{sql} AS "{name}"' for name, sql in columns.items())
        return f"CREATE OR REPLACE VIEW {table} AS SELECT {names} FROM ({' UNION ALL BY NAME '.join(branches)})"


def _scan(parts: list[Part], table: str) -> str:
    return scan(table, (path for part in parts for path in part.segments[table]))


def _hold(database: duckdb.DuckDBPyConnection, parts: list[Part]) -> None:
    """Copy in the tables of foreign parts, out of sight of SHOW TABLES."""
    for part in parts:
        database.execute("CREATE SCHEMA IF NOT EXISTS held")
        for table in filter(part.has_rows, part.tables):
            database.register("incoming", _Stream(part.tables[table]))
            database.execute(f"CREATE OR REPLACE TABLE {_held_name(part, table)} AS FROM incoming")
            database.unregister("incoming")


class _Stream:
    """Given an Arrow table itself, DuckDB imports pyarrow's datasets and pandas, which takes longer than the copy."""

    def __init__(self, table: "pyarrow.Table") -> None:
        self.__arrow_c_stream__ = table.__arrow_c_stream__


def _held_name(part: Part, table: str) -> str:
    return f"held.{table}_{part.attempt}_{part.rank}"


def _first_paragraph(error: Exception) -> str:
    return " ".join(str(error).partition("\n\n")[0].split())
