"""Finds a recording, and the sound segments of each process in it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from opscope.recording.errors import OpscopeError
from opscope.recording.facts import read_facts
from opscope.recording.layout import MANIFEST, PART_NAME, PROCESS, covering_segments, read_json
from opscope.recording.masking.masks import masked_facts
from opscope.recording.schema import LARGEST, TABLES
from opscope.recording.version import FORMAT_VERSION, __version__


def find_recording(path: Path, shown: str | None = None) -> Path:
    """`path` itself if it is a recording, else the newest recording directly inside it. Errors call it `shown`."""
    shown = shown or str(path)
    try:
        if not path.exists():
            raise OpscopeError(f"{shown} does not exist")
        if not path.is_dir():
            raise OpscopeError(f"{shown} is a file; a recording is a folder, and a graph ends in .pb or .pbtxt")
        manifests = [path / MANIFEST] if (path / MANIFEST).exists() else list(path.glob(f"*/{MANIFEST}"))
        if not manifests:
            raise OpscopeError(f"{shown} is not an opscope recording, and holds none")
        newest = max(manifests, key=_creation_time)
    except OSError as error:
        raise OpscopeError(f"cannot read {shown}: {error.strerror}") from None
    manifest = read_json(newest) or {}
    shown = shown if newest.parent == path else os.path.join(shown, newest.parent.name)
    if manifest.get("format") != "opscope" or type(manifest.get("version")) is not int:
        raise OpscopeError(
            f"{os.path.join(shown, MANIFEST)} is damaged, or is not the manifest of an opscope recording"
        )
    if manifest["version"] > FORMAT_VERSION:
        raise OpscopeError(
            f"{shown} has format version {manifest['version']}, newer than the {FORMAT_VERSION} that "
            f"opscope {__version__} reads; upgrade opscope"
        )
    return newest.parent


def _creation_time(manifest: Path) -> float:
    created = (read_json(manifest) or {}).get("created")
    return created if isinstance(created, int | float) else manifest.stat().st_mtime


def local_names(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []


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
    _flaws: dict[Path, str | None] = field(default_factory=dict)

    @property
    def is_foreign(self) -> bool:
        return bool(self.tables)

    @property
    def only_launched(self) -> bool:
        """It started the ranks of a job, and itself ran no model and met no harm."""
        return bool(self.facts.get("only_launched")) and not self.met_harm

    @property
    def met_harm(self) -> bool:
        return bool(self.has_rows("harms") or self.facts.get("rows", {}).get("harms") or self.facts.get("alarms"))

    @property
    def is_guarded(self) -> bool:
        """It was recorded in guard mode, so it holds only the ops that were replayed."""
        return bool(self.facts.get("options", {}).get("mode") == "guard")

    @property
    def member(self) -> int:
        """Its rank as the framework numbers it."""
        return int(self.facts.get("member", self.rank))

    def has_rows(self, table: str) -> bool:
        return bool(self.segments.get(table) or len(self.tables.get(table, ())))

    def scan(self, names: Callable[[Path], list[str]]) -> None:
        """List the files again. They are taken to be sound until they have been judged."""
        # The description first: the writer replaces it last, so every row that it counts is already listed.
        facts = read_facts(self.folder / PROCESS)
        self.facts = masked_facts(facts or {})
        self.damage = [] if facts else [f"{self.folder.name}/{PROCESS} is missing or damaged"]
        self.segments = {table: self._scan_table(table, names(self.folder / table)) for table in TABLES}
        for table in TABLES:
            self._leave_out_unsound(table)

    def unchecked(self, table: str) -> list[Path]:
        return [path for path in self.segments.get(table, ()) if path not in self._flaws]

    def take_verdicts(self, table: str, flaws: dict[Path, str]) -> None:
        """Those of its unchecked segments that are not among the `flaws` are sound."""
        if paths := self.unchecked(table):
            self._flaws |= {path: flaws.get(path) for path in paths}
            self._leave_out_unsound(table)

    def _leave_out_unsound(self, table: str) -> None:
        if unsound := {path: flaw for path in self.segments[table] if (flaw := self._flaws.get(path))}:
            label = f"{self.folder.name}/{table}"
            self.damage += [f"{label}/{path.name} {flaw}, and was left out" for path, flaw in unsound.items()]
            self.segments[table] = [path for path in self.segments[table] if path not in unsound]

    def _scan_table(self, table: str, names: list[str]) -> list[Path]:
        label, expected = f"{self.folder.name}/{table}", self.facts.get("rows", {}).get(table, 0)
        paths, end = [], 0
        for segment in covering_segments(names):
            if segment.start > end:
                self.damage.append(f"rows {end} to {segment.start - 1} of {label} are missing")
            end = segment.end
            paths.append(self.folder / table / segment.name)
        if end < expected:
            self.damage.append(f"rows {end} to {expected - 1} of {label} are missing")
        return paths


class Source(Protocol):
    """Another tool's file or folder, read in place."""

    path: Path

    def parts(self) -> list[Part]:
        """As they are now. One that has not changed since the last call is the same object."""


def list_parts(recording: Path, names: list[str]) -> list[Part]:
    matches = filter(None, map(PART_NAME.fullmatch, names))
    parts = [Part(recording / match[0], int(match[1]), int(match[2])) for match in matches]
    for part in parts:
        is_plain = part.folder.name == f"attempt-{part.attempt}.rank-{part.rank}"
        if not is_plain or max(part.attempt, part.rank) > LARGEST["INTEGER"]:
            raise OpscopeError(f"the folder {part.folder.name} has a name that no process would take; rename it")
    return sorted(parts, key=lambda part: (part.attempt, part.rank))
