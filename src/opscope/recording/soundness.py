"""Judges segments against the schema, so that analyses can trust each row's types, keys and size."""

import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import duckdb

from opscope.recording.database import FILE, no_rows, patterns, scan, spelling
from opscope.recording.files import UnfitFile, open_regular
from opscope.recording.layout import SEGMENT_BYTES, Segment, covering_segments
from opscope.recording.phrases import count
from opscope.recording.schema import INVARIANTS, KEYS, LARGEST, REQUIRED, TABLES, THINNED

_CORRUPT = "is cut or corrupt"
_BOMB = "unpacks to an absurd size"
_CHUNK = 2**20
_MOST_DIMENSIONS, _LONGEST_NAME, _LONGEST_LIST = 255, 2**16, 2**20
# To read every row of these would slow each command on a long run. The limit is some 80,000 events.
_MOST_VALUES_CHECKED = 2_000_000
_MOST_ELEMENTS = 1e100  # a view can claim any number, but a size must stay within a float
_BULKY = ("events", "calls")
# What a row, and a value in it, are taken to need in memory beside their stored bytes.
_ROW_BYTES, _VALUE_BYTES = 256, 4
# A segment may unpack to some bytes, and to so many more for each of its own. A step repeats the one before it.
_ALLOWANCE = dict.fromkeys(TABLES, (2**26, 1000))
_ALLOWANCE |= dict.fromkeys(("calls", "feeds", "fetches", "steps", "trends"), (2**30, 50_000))
_NULL = '"NULL"'  # the type of a column that has nothing else
_WHOLE = "U?(TINY|SMALL|BIG)INT|U?INTEGER"
_READS_AS = {"INTEGER": _WHOLE, "BIGINT": _WHOLE, "DOUBLE": f"DOUBLE|FLOAT|{_WHOLE}"}


class _Footer(NamedTuple):
    rows: int
    values: int
    unpacked: int


def flaws(database: duckdb.DuckDBPyConnection, tables: dict[Path, str]) -> dict[Path, str]:
    """Of segments and their tables, what is wrong with each unsound one.

    Raises FileNotFoundError if a live writer has merged one away.
    """
    found = {path: flaw for path, table in tables.items() if (flaw := _flaw_in_bytes(path, table))}
    return found | _flaws_inside(database, [item for item in tables.items() if item[0] not in found])


def _flaws_inside(database: duckdb.DuckDBPyConnection, segments: list[tuple[Path, str]]) -> dict[Path, str]:
    """All are asked about at once, and then by halves if that fails without saying which is to blame."""
    found: dict[Path, str] = {}
    try:
        footers = _footers(database, [path for path, _ in segments]) if segments else {}
        for table in {table for _, table in segments}:
            found |= _flaws_in(database, table, {path: footers[path] for path, own in segments if own == table})
    except _WrongType as error:
        flaw = str(error)
    except duckdb.FatalException:
        raise
    except (duckdb.Error, UnicodeDecodeError):  # DuckDB's message may quote the file's bytes
        flaw = _CORRUPT
    else:
        return found
    if half := len(segments) // 2:
        return _flaws_inside(database, segments[:half]) | _flaws_inside(database, segments[half:])
    ((path, _),) = segments
    path.stat()  # it may only have been merged away
    return {path: flaw}


def _footers(database: duckdb.DuckDBPyConnection, paths: list[Path]) -> dict[Path, _Footer]:
    groups = f"""
        SELECT file_name, any_value(abs(row_group_num_rows)) AS n, sum(abs(num_values)) AS v,
            sum(abs(total_uncompressed_size)) AS b
        FROM parquet_metadata({patterns(paths)}) GROUP BY file_name, row_group_id"""
    rows = database.execute(f"SELECT file_name, sum(n), sum(v), sum(b) FROM ({groups}) GROUP BY 1").fetchall()
    footers = {name: _Footer(*(size or 0 for size in sizes)) for name, *sizes in rows}
    return {path: footers.get(spelling(path), _Footer(0, 0, 0)) for path in paths}


def _flaws_in(database: duckdb.DuckDBPyConnection, table: str, footers: dict[Path, _Footer]) -> dict[Path, str]:
    _check_types(database, table, list(footers))
    columns = TABLES[table]
    found: dict[Path, str] = {}
    spare: dict[str, tuple[Path, int]] = {}
    is_long = table in _BULKY and sum(footer.values for footer in footers.values()) > _MOST_VALUES_CHECKED
    for path, (rows, values, unpacked) in footers.items():
        segment = _segment(path)
        named, room = segment.end - segment.start, _allowance(path, table) - rows * _ROW_BYTES - values * _VALUE_BYTES
        if rows > named or (rows < named and table not in THINNED):
            found[path] = f"has {count(rows, 'row')}, where its name says {named:,}"
        # A kept value may be large and all zeros, so its bytes are weighed against its shape below.
        elif room < (0 if "data" in columns else unpacked):
            found[path] = _BOMB
        elif not is_long:
            spare[spelling(path)] = path, room - unpacked
    if not spare:
        return found
    rules = list(_rules(table))
    answers = ", ".join([FILE, _excess_bytes(columns), *(test for _, test in rules)])
    rows_in = f"{no_rows(TABLES[table])} UNION ALL BY NAME FROM {scan(table, (path for path, _ in spare.values()))}"
    query = f"SELECT {answers} FROM ({rows_in}) GROUP BY 1"
    for name, excess, *results in database.execute(query).fetchall():
        path, room = spare[name]
        broken = [flaw for (flaw, _), holds in zip(rules, results, strict=True) if holds is False]
        if broken or excess > room:
            found[path] = broken[0] if broken else _BOMB
    return found


def _check_types(database: duckdb.DuckDBPyConnection, table: str, paths: list[Path]) -> None:
    rows = database.sql(f"FROM {scan(table, paths)}")
    stored = dict(zip(rows.columns, map(str, rows.types), strict=True))
    if missing := [name for name in REQUIRED[table] if name not in stored]:
        raise _WrongType(f"has no {missing[0]} column")
    for name, kind in TABLES[table].items():
        item, bracket, rest = kind.partition("[")
        readable = f"{_NULL}|({_READS_AS.get(item, item)}|{_NULL}){re.escape(bracket + rest)}"
        if not re.fullmatch(readable, stored.get(name, kind)):
            raise _WrongType(f"has {stored[name][:40]} in its {name} column, not {kind}")


def _allowance(path: Path, table: str) -> int:
    base, growth = _ALLOWANCE[table]
    return base + growth * path.stat().st_size


class _WrongType(Exception):
    pass


def _segment(path: Path) -> Segment:
    return covering_segments([path.name])[0]


def _rules(table: str) -> Iterator[tuple[str, str]]:
    """Each flaw, and the aggregate that is false for a file that has it."""
    for name, kind in TABLES[table].items():
        column, item = f'"{name}"', kind.rstrip("[]")
        if name in REQUIRED[table]:
            yield f"has a row with no {name}", f"count({column}) = count(*)"
        cells = f"flatten({column})" if kind.endswith("[][]") else column
        if kind != item and table != "calls":  # whose lists have a null for each node that was not measured
            if name != "examples":  # which has one for each position whose example is not known
                yield f"has a null among its {name}", f"bool_and(len({cells}) = list_count({cells}))"
            yield f"has too many {name}", f"max(len({cells})) <= {_LONGEST_LIST}"
        if kind == "VARCHAR" and name not in ("text", "attributes"):
            yield f"has too long a {name}", f"max(strlen({column})) <= {_LONGEST_NAME}"
        if item in LARGEST:
            low, high = (f"list_min({cells})", f"list_max({cells})") if kind != item else (column, column)
            least = 0 if name in REQUIRED[table] and name not in INVARIANTS.get(table, ()) else -LARGEST[item]
            least = -1 if name in ("shape", "shapes") else least
            yield f"has an impossible {name}", f"min({low}) >= {least} AND max({high}) <= {LARGEST[item]}"
    for name in TABLES[table].keys() & {"shape", "shapes"}:
        shapes = "[shape]" if name == "shape" else "shapes"
        size = "coalesce(list_product([greatest(n, 1) FOR n IN s]), 1)"
        fits = f"len(s) <= {_MOST_DIMENSIONS} AND len(s) = list_count(s) AND {size} <= {_MOST_ELEMENTS}"
        yield "has an absurd shape", f"bool_and(list_bool_and([{fits} FOR s IN {shapes}]))"
    for name, invariant in INVARIANTS.get(table, {}).items():
        yield f"has an impossible {name}", f"bool_and({invariant})"
    if key := KEYS.get(table):
        yield f"has two rows with one {' and '.join(key)}", f"count(DISTINCT ({', '.join(key)})) = count(*)"


def _excess_bytes(columns: dict[str, str]) -> str:
    """What the footer leaves out: a text that is stored once for many rows. Less what kept values are entitled to."""
    terms = [f'coalesce(sum(strlen("{name}")), 0)' for name, kind in columns.items() if kind == "VARCHAR"]
    if "data" in columns:
        terms.append("-16 * coalesce(sum(abs(list_product(shape))), 0)")
    return " + ".join(terms) or "0"


def _flaw_in_bytes(path: Path, table: str) -> str | None:
    crc = 0
    try:
        with open_regular(path, SEGMENT_BYTES) as file:
            file.seek(max(os.fstat(file.fileno()).st_size - 4, 0))
            if file.read(4) != b"PAR1":
                return _CORRUPT
            file.seek(0)
            while chunk := file.read(_CHUNK):
                crc = zlib.crc32(chunk, crc)
    except UnfitFile as error:
        return f"cannot be read, as {error}"
    except OSError:
        if not path.is_symlink():
            raise
        return "is a link that leads nowhere"
    return None if crc == _segment(path).crc or _is_rewritten(path, table) else _CORRUPT


def _is_rewritten(path: Path, table: str) -> bool:
    """Not the writer's bytes. Another tool may have rewritten the rows whole, with a column added."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as opened:
            file = pq.ParquetFile(opened, page_checksum_verification=True)
            segment, footer = _segment(path), file.metadata
            unpacked = sum(footer.row_group(at).total_byte_size for at in range(footer.num_row_groups))
            if footer.num_rows != segment.end - segment.start or unpacked > _allowance(path, table):
                return False
            return set(TABLES[table]) < set(file.schema_arrow.names) and footer.num_rows == sum(
                map(len, file.iter_batches(64, use_threads=False))
            )
    except (pa.ArrowException, OSError, ValueError):
        return False
