"""Sets up DuckDB: no extensions, no spilling, and a limit on memory."""

import ctypes
import glob
import os
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb

from opscope.recording.errors import OpscopeError
from opscope.recording.schema import TABLES, Columns

# The column that a scan adds for the name of each row's file.
FILE = "opscope_file"

_databases: weakref.WeakSet[duckdb.DuckDBPyConnection] = weakref.WeakSet()


def _keep_databases_for_ever() -> None:
    """A forked child, such as a data-loader worker, would crash in closing one, whose threads it does not have."""
    for database in _databases:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(database))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_databases_for_ever)


def connect() -> duckdb.DuckDBPyConnection:
    config: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    config |= {"temp_directory": ""} | ({"memory_limit": f"{limit}B"} if (limit := _memory_limit()) else {})
    database = duckdb.connect(config=config)
    _databases.add(database)
    # Without the last setting, a table name in a query could be taken for a Python variable.
    return quiet(database).execute("SET parquet_metadata_cache = true; SET python_enable_replacements = false")


def _memory_limit() -> int | None:
    """None leaves DuckDB's own, which heeds the machine and its cgroup, but not `ulimit -v`."""
    if sys.platform == "win32":
        return None
    import resource

    limits = [cap] if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY else []
    # To Slurm, 0 is all of the node's memory. To DuckDB it is none.
    if limits or "0" in map(os.environ.get, ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU")):
        return min([*limits, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]) // 2
    return None


def quiet(connection: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    # In a notebook without ipywidgets DuckDB has no progress bar, and refuses even to turn it off.
    with suppress(duckdb.InvalidInputException):
        connection.execute("SET enable_progress_bar = false")
    return connection


def scan(table: str, paths: Iterable[Path]) -> str:
    """In SQL, those columns of some segments that this version knows, and `FILE`."""
    options = f"hive_partitioning = false, union_by_name = true, filename = '{FILE}'"
    known = "|".join([*TABLES[table], FILE])
    return f"(SELECT COLUMNS('^({known})$') FROM read_parquet({patterns(paths)}, {options}))"


def no_rows(columns: Columns) -> str:
    """In a union by name, it supplies any column that an older writer did not know."""
    return "SELECT " + ", ".join(f'NULL::{sql} AS "{name}"' for name, sql in columns.items()) + " WHERE false"


def patterns(paths: Iterable[Path]) -> str:
    return literals(glob.escape(spelling(path)) for path in paths)


def spelling(path: Path) -> str:
    """DuckDB takes a path as UTF-8, whatever the locale."""
    try:
        return os.fsencode(path).decode()
    except UnicodeDecodeError:
        raise OpscopeError(f"cannot read {path}: its path is not UTF-8; rename the folder") from None


def literals(texts: Iterable[str]) -> str:
    return "[" + ", ".join("'" + text.replace("'", "''") + "'" for text in texts) + "]"
