"""The files, frames and stacks of another tool's file, interned as a recording's are."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from opscope.formats.debug_info import SourceFrame
from opscope.formats.owners import owner_of
from opscope.recording.vocabulary import Owner, Phase

NO_STACK = 0

_GRADIENT_ENTRIES = {"imperative_grad", "_GradientsHelper"}
_GRADIENT_FUNCTION = re.compile(r"_(\w+?)Grad")
_OPTIMIZER_FILE = re.compile(r"/optimizers?(_v2)?[/.]")
_UPDATE_ENTRIES = {"apply", "apply_gradients", "_backend_apply_gradients"}
_MOST_SPARSE_LINES = 5_000_000


class Frame(NamedTuple):
    file: int
    line: int
    function: str


class Stack(NamedTuple):
    """`gradient_of` is the op type whose gradient function is on the stack."""

    frames: list[int]
    user_frame: int | None = None
    library_frame: int | None = None
    phase: Phase | None = None
    gradient_of: str | None = None


class Stacks:
    def __init__(self) -> None:
        self.files: list[dict[str, Any]] = []
        self.frames: list[Frame] = []
        self.stacks = [Stack([])]
        self._file_ids: dict[tuple[str | None, str], int] = {}
        self._frame_ids: dict[Frame, int] = {}
        self._saved: dict[tuple[SourceFrame, ...], int] = {(): NO_STACK}
        self._saved_lines: dict[int, dict[int, str]] = {}
        self._telling: dict[int, Stack] = {}

    def file(self, host: str | None, path: str, text: str | None = None) -> int:
        if (host, path) not in self._file_ids:
            self._file_ids[host, path] = len(self.files)
            self.files.append({"id": len(self.files), "host": host, "path": path, "owner": owner_of(path)})
        if text is not None:
            self.files[self._file_ids[host, path]]["text"] = text
        return self._file_ids[host, path]

    def frame(self, file: int, line: int, function: str) -> int:
        frame = Frame(file, line, function)
        if frame not in self._frame_ids:
            self._frame_ids[frame] = len(self.frames)
            if telling := self._tells(frame, len(self.frames)):
                self._telling[len(self.frames)] = telling
            self.frames.append(frame)
        return self._frame_ids[frame]

    def reserve(self) -> int:
        self.stacks.append(Stack([]))
        return len(self.stacks) - 1

    def fill(self, stack: int, frames: Sequence[int | None], unplaced: Sequence[str] = ()) -> None:
        """None is a lost frame. It could be the user's, so no frame outside it counts as the innermost.

        `unplaced` are the functions of further frames, whose files are not known.
        """
        user = library = None
        phase = None if _GRADIENT_ENTRIES.isdisjoint(unplaced) else Phase.BACKWARD
        gradient_of = next((match[1] for match in map(_GRADIENT_FUNCTION.fullmatch, unplaced[::-1]) if match), None)
        for frame in frames:
            if frame is None:
                user = library = None
            elif (told := self._telling.get(frame)) is not None:
                user = user if told.user_frame is None else told.user_frame
                library = library if told.library_frame is None else told.library_frame
                phase, gradient_of = told.phase or phase, told.gradient_of or gradient_of
        self.stacks[stack] = Stack([frame for frame in frames if frame is not None], user, library, phase, gradient_of)

    def saved(self, frames: tuple[SourceFrame, ...]) -> int:
        """The id of a stack from a GraphDebugInfo."""
        if frames not in self._saved:
            ids = [self.frame(self.file(None, frame.file), frame.line, frame.function) for frame in frames]
            for frame in frames:
                if frame.text and frame.line > 0:
                    self._saved_lines.setdefault(self.file(None, frame.file), {})[frame.line] = frame.text
            self._saved[frames] = self.reserve()
            self.fill(self._saved[frames], ids)
        return self._saved[frames]

    def place(self, stack: int) -> tuple[str, Frame] | None:
        """The path and the frame that an op with this stack is reported at."""
        found = self.stacks[stack]
        key = found.library_frame if found.user_frame is None else found.user_frame
        return None if key is None else (self.files[self.frames[key].file]["path"], self.frames[key])

    def rows(self) -> dict[str, Iterable[dict[str, Any]]]:
        room = _MOST_SPARSE_LINES
        for file, lines in self._saved_lines.items():  # only these lines of the file are known
            if max(lines) > room:
                continue
            room -= max(lines)
            texts = (lines.get(number, "").replace("\n", " ") for number in range(1, max(lines) + 1))
            self.files[file]["text"] = "\n".join(texts)
        return {
            "files": self.files,
            "frames": [{"id": at, **frame._asdict()} for at, frame in enumerate(self.frames)],
            "stacks": [{"id": at, **stack._asdict()} for at, stack in enumerate(self.stacks)],
        }

    def _tells(self, frame: Frame, key: int) -> Stack | None:
        """What having this frame says about a stack."""
        owner, path = self.files[frame.file]["owner"], self.files[frame.file]["path"]
        if owner == Owner.USER:
            return Stack([], user_frame=key)
        phase = Phase.BACKWARD if frame.function in _GRADIENT_ENTRIES else None
        if frame.function in _UPDATE_ENTRIES and _OPTIMIZER_FILE.search(path.replace("\\", "/")):
            phase = Phase.OPTIMIZER
        gradient = _GRADIENT_FUNCTION.fullmatch(frame.function) if path.endswith("_grad.py") else None
        told = Stack([], None, key if owner == Owner.LIBRARY else None, phase, gradient[1] if gradient else None)
        return None if told == Stack([]) else told
