"""The six files of a tfdbg2 dump that is being written, with the source, frames and devices that records refer to."""

import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any, BinaryIO

from opscope.formats import protos
from opscope.formats.tfrecord import framed
from opscope.recording.printable import printable
from opscope.recording.reader import Row
from opscope.recording.version import __version__

_TICK = 1e-6  # readers order records by wall time, so each gets one of its own


class DumpFiles:
    """`rows(table)` gives the rows of the process that is exported."""

    def __init__(self, files: dict[str, BinaryIO], rows: Callable[[str], list[Row]], started: float) -> None:
        self.counts: Counter[str] = Counter()
        self._files = files
        self._started = self._now = started
        self._step = 0
        self._frames = {row["id"]: row for row in rows("frames")}
        self._stacks = {row["id"]: row["frames"] for row in rows("stacks")}
        self._locations: dict[int, bytes] = {}
        self._devices: dict[str, int] = {}
        self._frame_ids: dict[int, str] = {}
        sources = sorted(rows("files"), key=lambda row: (row["owner"] != "user", row["id"]))
        self._host = next((row["host"] for row in sources), None)
        self._file_index = self._write_sources(sources)

    def write(self, stream: str, **content: Any) -> None:
        event = protos.DebugEvent(wall_time=self._now, step=self._step, **content)
        self._files[stream].write(framed(event.SerializeToString()))
        self.counts[stream] += 1

    def advance(self, event: Row) -> None:
        self._now = max(self._now + _TICK, self._started + (event["time"] or 0) / 1e9)
        self._step = event["step"]

    def describe(self, facts: dict[str, Any]) -> None:
        framework = facts.get("framework")
        version = facts.get("versions", {}).get(framework, "")
        if framework != "tensorflow" or not version:
            version = f"opscope {__version__}, from {framework} {version}".strip()
        run_id = uuid.uuid4().hex[:8]
        metadata = {"tensorflow_version": printable(version), "file_version": "debug.Event:1", "tfdbg_run_id": run_id}
        self.write("metadata", debug_metadata=metadata)

    def location(self, stack: int | None) -> bytes:
        """A serialized CodeLocation. As TensorFlow does, this writes each frame just before its first use."""
        if stack is None or stack not in self._stacks:
            return b""
        if stack not in self._locations:
            keys = [key for key in self._stacks[stack] if self._frames.get(key, {}).get("file") in self._file_index]
            location = protos.CodeLocation(host_name=self._host, stack_frame_ids=list(map(self._frame_id, keys)))
            self._locations[stack] = location.SerializeToString()
        return self._locations[stack]

    def device(self, name: str | None) -> int:
        if (name := name or "unknown") not in self._devices:
            self._devices[name] = len(self._devices) + 1
            self.write("graphs", debugged_device={"device_name": name, "device_id": self._devices[name]})
        return self._devices[name]

    def _frame_id(self, key: int) -> str:
        if key not in self._frame_ids:
            frame, self._frame_ids[key] = self._frames[key], f"f{key}"
            place = {"file_index": self._file_index[frame["file"]], "line": frame["line"], "func": frame["function"]}
            self.write("stack_frames", stack_frame_with_id={"id": self._frame_ids[key], "file_line_col": place})
        return self._frame_ids[key]

    def _write_sources(self, sources: list[Row]) -> dict[int, int]:
        """TensorFlow's reader merges the repeats of a path before it counts positions, so each is written once."""
        positions: dict[tuple[str | None, str], int] = {}
        for row in sources:
            if (key := (row["host"], row["path"])) not in positions:
                positions[key] = len(positions)
                lines = row["text"].split("\n") if row["text"] else []
                self.write("source_files", source_file={"host_name": key[0], "file_path": key[1], "lines": lines})
        return {row["id"]: positions[row["host"], row["path"]] for row in sources}
