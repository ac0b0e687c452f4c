"""Presents a tfdbg2 dump as a recording. Each run in the folder is one attempt."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from opscope.formats import protos
from opscope.formats.opening import V2_PREFIX
from opscope.formats.tfdbg import v2_missing_records
from opscope.formats.tfdbg.tables import part_of
from opscope.formats.tfdbg.v2_order import timeline_of
from opscope.formats.tfdbg.v2_records import STREAMS, FileSet, Records
from opscope.formats.tfrecord import RecordFile
from opscope.recording.errors import OpscopeError
from opscope.recording.parts import Part

_SUFFIXES = (*STREAMS, "metadata")


@dataclass
class _Run:
    """The file sets that share a run id. `metadata` is the oldest one's, or None if that is lost."""

    metadata: Any
    records: Records = field(default_factory=Records)
    part: Part | None = None
    state: object = None


class Dump:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = path.absolute()
        self._runs: dict[object, _Run] = {}

    def parts(self) -> list[Part]:
        """Reads only what was written since the last call."""
        sizes = self._sizes()
        groups: dict[object, dict[Path, Any]] = {}
        for prefix in sorted({path.with_suffix("") for path in sizes}):
            metadata = _metadata(prefix.with_name(f"{prefix.name}.metadata"))
            groups.setdefault(metadata.debug_metadata.tfdbg_run_id if metadata else prefix, {})[prefix] = metadata
        if not groups:
            raise OpscopeError(f"{self.path} holds no file of a tfdbg2 dump, such as {V2_PREFIX}*.metadata")
        self._runs = {key: self._continued(key, sets, sizes) for key, sets in groups.items()}
        for attempt, (key, run) in enumerate(self._runs.items()):
            state = (
                attempt,
                len(groups),
                {path: size for path, size in sizes.items() if path.with_suffix("") in groups[key]},
            )
            if state != run.state:
                run.records.update()
                run.part, run.state = self._part(run, attempt), state
        return [run.part for run in self._runs.values() if run.part]

    def _sizes(self) -> dict[Path, int]:
        with os.scandir(self._folder) as entries:
            found = [entry for entry in entries if entry.name.startswith(V2_PREFIX) and entry.is_file()]
        return {Path(entry): entry.stat().st_size for entry in found if entry.name.rpartition(".")[2] in _SUFFIXES}

    def _continued(self, key: object, sets: dict[Path, Any], sizes: dict[Path, int]) -> _Run:
        """The run as it was read so far, unless a file of it has shrunk or gone."""
        run = self._runs.get(key)
        files = [file for file_set in run.records.sets.values() for file in file_set.files.values()] if run else []
        if run is None or any(sizes.get(file.path, -1) < file.size for file in files):
            run = _Run(next(iter(sets.values())))
        for prefix in sets:
            run.records.sets.setdefault(prefix, FileSet(prefix))
        return run

    def _part(self, run: _Run, attempt: int) -> Part:
        records, described = run.records, (run.metadata or protos.DebugEvent()).debug_metadata
        firsts = [*(each.traces.time[:1] for each in records.sets.values()), [ran.time for ran in records.executed[:1]]]
        started = min((time for first in firsts for time in first), default=0.0)
        if run.metadata and 0 < run.metadata.wall_time < (started or 2**33):
            started = run.metadata.wall_time
        timeline = timeline_of(records, started)
        damage, timeline.drops = v2_missing_records.dropped(records, timeline)
        damage += v2_missing_records.cut_off(records, timeline)
        damage += [] if run.metadata else [f"{next(iter(records.sets)).name}.metadata is missing or damaged"]
        gaps = [{"text": text, "hides_harm": True} for text in v2_missing_records.unmeasured(records, timeline)]
        if len(self._runs) > 1 and not attempt:
            text = f"the folder holds {len(self._runs)} runs, which are shown as attempts 0 to {len(self._runs) - 1}"
            gaps.append({"text": text, "hides_harm": False})
        facts = {
            "host": records.host,
            "started": started or None,
            "gaps": gaps,
            "versions": {"tensorflow": described.tensorflow_version} if described.tensorflow_version else {},
            "settings": {"tfdbg_run_id": described.tfdbg_run_id or None},
            "options": {"format": "tfdbg2", "tensor_debug_mode": v2_missing_records.mode_names(records) or None},
        }
        return part_of(self._folder, attempt, timeline, facts, damage)


def _metadata(path: Path) -> Any:
    for _, payload in RecordFile(path).read() if path.is_file() else ():
        try:
            event = protos.DebugEvent.FromString(payload)
        except DecodeError:
            return None
        return event if event.HasField("debug_metadata") else None
    return None
