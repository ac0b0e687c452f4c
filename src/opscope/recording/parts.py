"""Finds a recording, and the sound segments of each process in it."""

import json
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from opscope.recording.errors import OpscopeError
from opscope.recording.layout import MANIFEST, PART_NAME, PROCESS, Segment, covering_segments
from opscope.recording.schema import TABLES
from opscope.recording.version import FORMAT_VERSION, __version__

_FACT_TYPES = {
    **dict.fromkeys(("ops", "steps", "skipped_updates"), int),
    **dict.fromkeys(("rows", "versions", "settings", "options"), dict),
    **dict.fromkeys(("gaps", "alarms", "command"), list),
}


def find_recording(path: Path) -> Path:
    """`path` itself if it is a recording, else the newest recording directly inside it."""
    try:
        if not path.exists():
            raise OpscopeError(f"{path} does not exist")
        if not path.is_dir():
            raise OpscopeError(f"{path} is a file; a recording is a folder, and a graph ends in .pb or .pbtxt")
        manifests = [path / MANIFEST] if (path / MANIFEST).exists() else list(path.glob(f"*/{MANIFEST}"))
        if not manifests:
            raise OpscopeError(f"{path} is not an opscope recording, and holds none")
        newest = max(manifests, key=_creation_time)
    except OSError as error:
        raise OpscopeError(f"cannot read {path}: {error.strerror}") from None
    manifest = _read_json(newest) or {}
    if manifest.get("format") != "opscope" or not isinstance(manifest.get("version"), int):
        raise OpscopeError(f"{newest} is damaged, or is not the manifest of an opscope recording")
    if manifest["version"] > FORMAT_VERSION:
        raise OpscopeError(
            f"{newest.parent} has format version {manifest['version']}, newer than the {FORMAT_VERSION} that "
            f"opscope {__version__} reads; upgrade opscope"
        )
    return newest.parent


def _creation_time(manifest: Path) -> float:
    created = (_read_json(manifest) or {}).get("created")
    return created if isinstance(created, int | float) else manifest.stat().st_mtime


def _read_json(path: Path) -> dict[str, Any] | None:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


@dataclass
class Part:
    """What one process wrote.

    A part of another tool's file has Arrow `tables` in place of segments, and `read_value` gives a kept value by `seq`.
    """

    folder: Path
    attempt: int
    rank: int
    facts: dict[str, Any] = field(default_factory=dict)
    segments: dict[str, list[Path]] = field(default_factory=dict)
    damage: list[str] = field(default_factory=list)
    tables: dict[str, Any] = field(default_factory=dict)
    read_value: Callable[[int], Any] | None = None
    _soundness: dict[Path, bool] = field(default_factory=dict)

    @property
    def is_foreign(self) -> bool:
        return bool(self.tables)

    def has_rows(self, table: str) -> bool:
        return bool(self.segments.get(table) or len(self.tables.get(table, ())))

    def scan(self) -> None:
        """List the files again. Raises FileNotFoundError if a live writer merged one away meanwhile."""
        # The description first: the writer replaces it last, so every row that it counts is already listed.
        facts = _read_json(self.folder / PROCESS)
        facts = facts if facts and _is_description(facts) else None
        self.facts = facts or {}
        self.damage = [] if facts else [f"{self.folder.name}/{PROCESS} is missing or damaged"]
        self.segments = {table: self._scan_table(table) for table in TABLES}

    def _scan_table(self, table: str) -> list[Path]:
        folder, label = self.folder / table, f"{self.folder.name}/{table}"
        expected = self.facts.get("rows", {}).get(table, 0)
        sound, end = [], 0
        for segment in covering_segments(os.listdir(folder) if folder.is_dir() else ()):
            if segment.start > end:
                self.damage.append(f"rows {end} to {segment.start - 1} of {label} are missing")
            end = segment.end
            path = folder / segment.name
            if path not in self._soundness:
                self._soundness[path] = _is_sound(path, segment, table)
            if self._soundness[path]:
                sound.append(path)
            else:
                self.damage.append(f"{label}/{segment.name} is cut or corrupt, and was left out")
        if end < expected:
            self.damage.append(f"rows {end} to {expected - 1} of {label} are missing")
        return sound


class Source(Protocol):
    """Another tool's file or folder, read in place."""

    path: Path

    def parts(self) -> list[Part]:
        """As they are now. One that has not changed since the last call is the same object."""


def _is_description(facts: dict[str, Any]) -> bool:
    if not all(isinstance(facts[key], kind) for key, kind in _FACT_TYPES.items() if key in facts):
        return False
    are_gaps = all(isinstance(gap, dict) and {"text", "hides_harm"} <= set(gap) for gap in facts.get("gaps", ()))
    return are_gaps and all(isinstance(count, int) for count in facts.get("rows", {}).values())


def _is_sound(path: Path, segment: Segment, table: str) -> bool:
    data = path.read_bytes()
    if zlib.crc32(data) == segment.crc:
        return True
    # Not the writer's bytes. Another tool may have rewritten the rows whole, say with a column added.
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        rows = file.read()
        return rows.num_rows == segment.end - segment.start and set(TABLES[table]) < set(rows.column_names)
    except (pa.ArrowException, OSError, ValueError):
        return False


def list_parts(recording: Path) -> list[Part]:
    matches = filter(None, map(PART_NAME.fullmatch, os.listdir(recording)))
    parts = [Part(recording / match[0], int(match[1]), int(match[2])) for match in matches]
    return sorted(parts, key=lambda part: (part.attempt, part.rank))
