"""The names of a recording's folders and files, and how a process claims its place among them."""

import itertools
import json
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from opscope.recording.access import create, mode_for, mode_of, narrow
from opscope.recording.errors import OpscopeError
from opscope.recording.files import read_regular
from opscope.recording.masking.masks import masked_facts
from opscope.recording.version import FORMAT_VERSION, __version__

MANIFEST = "opscope.json"
PROCESS = "process.json"
ANSWER_TEXT, ANSWER_JSON = "answer.txt", "answer.json"
RUNS = "opscope-runs"
JSON_BYTES = 2**24
SEGMENT_BYTES = 2**32
PART_NAME = re.compile(r"attempt-(\d+)\.rank-(\d+)")
_JOB_MARK = re.compile(r"\.attempt-(\d+)\.job")
_TRIES, _PAUSE_SECONDS = 20, 0.05
_SEGMENT_NAME = re.compile(r"(\d+)-(\d+)\.([0-9a-f]{8})\.parquet")


class Segment(NamedTuple):
    """One immutable file of a table. It stands for the rows numbered `start` to `end - 1`."""

    start: int
    end: int
    crc: int

    @property
    def name(self) -> str:
        return f"{self.start:012}-{self.end:012}.{self.crc:08x}.parquet"


class Mark(StrEnum):
    """A hidden file by which the ranks of one attempt find each other, and end it together. Readers ignore it."""

    JOB = "job"  # its text tells the attempt's job from any other
    STOP = "stop"  # opscope has stopped a rank
    HALT = "halt"  # a rank has stopped or failed, and the one that made this file will give the answer
    OVER = "over"  # it has done so

    def path(self, recording: Path, attempt: int) -> Path:
        return recording / f".attempt-{attempt}.{self}"


def mark_mode(mark: Path) -> int:
    return mode_of(mark.with_name(MANIFEST))


def leave_mark(mark: Path, text: str = "") -> bool:
    """False if another process has left it first, or it cannot be left."""
    try:
        with create(mark, mark_mode(mark), "xb") as file:
            file.write(text.encode())
    except OSError:
        return False
    return True


def is_left(mark: Path) -> bool:
    return afresh(mark).exists()


def afresh(path: Path) -> Path:
    """NFS remembers for up to a minute that a name was missing, unless its folder is opened again."""
    with suppress(OSError), os.scandir(path.parent):
        pass
    return path


def parts_in(recording: Path) -> list[tuple[int, int, Path]]:
    """The attempt, rank and folder of each process so far."""
    matches = (PART_NAME.fullmatch(part.name) for part in recording.glob("attempt-*"))
    return sorted((int(match[1]), int(match[2]), recording / match[0]) for match in matches if match)


def covering_segments(names: Iterable[str]) -> list[Segment]:
    """The segments to read, in order. One that was merged into a wider one is left out."""
    matches = filter(None, map(_SEGMENT_NAME.fullmatch, names))
    found = [Segment(int(match[1]), int(match[2]), int(match[3], 16)) for match in matches]
    chosen: list[Segment] = []
    for segment in sorted(found, key=lambda segment: (segment.start, -segment.end)):
        if not chosen or segment.start >= chosen[-1].end:
            chosen.append(segment)
    return chosen


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    # Not named for the process: ranks in containers, or on several hosts, may have the same id.
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with create(scratch, mode) as file:
            file.write(data)
        for _ in range(_TRIES if os.name == "nt" else 0):
            with suppress(PermissionError):  # for as long as a reader has the old file open
                return os.replace(scratch, path)
            time.sleep(_PAUSE_SECONDS)
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, document: dict[str, Any], mode: int = 0o666) -> None:
    write_atomically(path, json.dumps(document, indent=1).encode(), mode)


def write_description(part: Path, facts: dict[str, Any]) -> None:
    write_json(part / PROCESS, masked_facts(facts), mode_of(part))


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        document = json.loads(read_regular(path, JSON_BYTES))
    except (OSError, ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def new_default_folder(runs: Path, label: str, sources: Sequence[str] = ()) -> Path:
    stem = Path(runs, f"{time.strftime('%Y%m%d-%H%M%S')}-{label}").absolute()
    for count in itertools.count():
        folder = stem.with_name(f"{stem.name}-{count}") if count else stem
        try:
            folder.mkdir(mode_for(folder, sources), parents=True)
        except FileExistsError:
            if not stem.parent.is_dir():
                raise
        else:
            return folder
    raise AssertionError


def make_recording(folder: Path, *, joins: bool, sources: Sequence[str] = (), is_new: bool = False) -> None:
    """Make `folder` a recording. With `joins` it may already be one.

    `sources` are the files that it is already known to copy, and `is_new` says that opscope has just made `folder`.
    """
    with suppress(FileExistsError):
        folder.mkdir(mode_for(folder, sources), parents=True)
        is_new = True
    if folder.parent.name == RUNS:
        with suppress(OSError), open(folder.parent / ".gitignore", "x") as ignored:
            ignored.write("# Recordings hold source code and tensor values.\n*\n")
    present = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    if present and MANIFEST not in present:
        raise OpscopeError(f"{folder} is not empty; record into a new folder")
    if present and not joins:
        raise OpscopeError(f"{folder} already holds a recording; record into a new folder")
    if not present:
        manifest = {"format": "opscope", "version": FORMAT_VERSION, "written_by": __version__, "created": time.time()}
        write_json(folder / MANIFEST, manifest | {"own_folder": is_new}, mode_for(folder / MANIFEST, sources))


def claim_part(folder: Path, rank: int, *, joins: bool, job: str = "job", sources: Sequence[str] = ()) -> Path:
    """This process's own new subfolder in the recording `folder`.

    It is in the latest attempt of its `job`, unless that is over or has its rank. Else it begins a new attempt.
    """
    make_recording(folder, joins=joins, sources=sources)
    marked = sorted(int(match[1]) for match in map(_JOB_MARK.fullmatch, os.listdir(folder)) if match)
    begun = {*marked, *(attempt for attempt, _, _ in parts_in(folder))}
    own = (attempt for attempt in sorted(begun, reverse=True) if _job_of(Mark.JOB.path(folder, attempt)) == job)
    for attempt in itertools.count(next(own, max(begun, default=-1) + 1)):
        mark, part = Mark.JOB.path(folder, attempt), folder / f"attempt-{attempt}.rank-{rank}"
        is_open = leave_mark(mark, job) or _job_of(mark) in (job, None)
        if is_open and not is_left(Mark.OVER.path(folder, attempt)):
            with suppress(FileExistsError):
                part.mkdir(mode_for(part, sources))
                return part
    raise AssertionError


def _job_of(mark: Path) -> str | None:
    with suppress(OSError):
        for _ in range(_TRIES):
            if text := read_regular(afresh(mark), JSON_BYTES):
                return text.decode(errors="replace")
            time.sleep(_PAUSE_SECONDS)  # its maker is about to write it
    return None


def restrict_part(part: Path, source: str) -> None:
    """Shut out whoever cannot read `source`, before it is copied into `part`. Nothing may be writing there."""
    if not mode_of(part) & ~(mode := mode_for(part, [source])):
        return
    # From the top down: once the folder is shut, what it holds is out of reach.
    for path in (part, *part.rglob("*")):
        narrow(path, mode)
    recording = part.parent
    shared = [recording / MANIFEST, *recording.glob(".attempt-*")]
    for path in [recording, *shared] if (read_json(shared[0]) or {}).get("own_folder") else shared:
        with suppress(OSError):  # it may be another user's, and holds no source
            narrow(path, mode)
