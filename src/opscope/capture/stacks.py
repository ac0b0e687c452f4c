"""Interns Python stacks, so that an op pays for a walk and one look-up."""

import functools
import itertools
import sys
from dataclasses import dataclass
from types import CodeType, FrameType

from opscope.capture.sources import OWN_FOLDER, SourceFile, Sources
from opscope.recording.vocabulary import Owner
from opscope.recording.writer import Writer

Position = tuple[int | None, int | None, int | None, int | None]


@dataclass(eq=False, slots=True)
class Frame:
    """One expression in one function. `offset` is its place in the bytecode."""

    id: int
    code: CodeType
    offset: int
    file: SourceFile
    position: Position

    @property
    def text(self) -> str:
        line, end_line, _, _ = self.position
        return "".join(self.file.lines[line - 1 : end_line]) if line else ""


@dataclass(eq=False, slots=True)
class Stack:
    """Frames from the outermost in. Equal stacks are one object."""

    id: int
    frames: tuple[Frame, ...]
    user_frame: Frame | None
    library_frame: Frame | None

    def last_index(self, file_suffix: str, function: str | None = None) -> int | None:
        for index in reversed(range(len(self.frames))):
            frame = self.frames[index]
            if (function is None or function == frame.code.co_name) and _ends_with(frame.file.path, file_suffix):
                return index
        return None


@functools.lru_cache(maxsize=4096)
def _ends_with(path: str, suffix: str) -> bool:
    return path.replace("\\", "/").endswith(suffix)


class Stacks:
    """`launcher` is the frame that started the user's program. It and its callers are left out."""

    def __init__(self, writer: Writer, sources: Sources, launcher: FrameType | None) -> None:
        self._writer, self._sources, self._launcher = writer, sources, launcher
        self._by_walk: dict[tuple[int, ...], Stack] = {}
        self._by_frames: dict[tuple[Frame, ...], Stack] = {}
        self._frames: dict[tuple[int, Position], Frame] = {}
        self._frames_by_offset: dict[tuple[int, int], Frame] = {}

    def here(self) -> Stack:
        return self.at(sys._getframe())

    def at(self, innermost: FrameType | None) -> Stack:
        # Ids, since hashing a code object is slow. Each Frame keeps its code alive, so that no id is reused.
        walk: list[int] = []
        frame, launcher = innermost, self._launcher
        while frame is not None and frame is not launcher:
            walk += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        key = tuple(walk)
        stack = self._by_walk.get(key)
        if stack is None:
            stack = self._by_walk[key] = self.of(self._frames_from(innermost))
        return stack

    def of(self, frames: tuple[Frame, ...]) -> Stack:
        if frames not in self._by_frames:
            user, library = (
                next((frame for frame in reversed(frames) if frame.file.owner == owner), None)
                for owner in (Owner.USER, Owner.LIBRARY)
            )
            stack = self._by_frames[frames] = Stack(len(self._by_frames), frames, user, library)
            self._writer.add(
                "stacks",
                id=stack.id,
                frames=[frame.id for frame in frames],
                user_frame=user and user.id,
                library_frame=library and library.id,
            )
        return self._by_frames[frames]

    def _frames_from(self, frame: FrameType | None) -> tuple[Frame, ...]:
        frames = []
        while frame is not None and frame is not self._launcher:
            if not frame.f_code.co_filename.startswith(OWN_FOLDER):
                key = id(frame.f_code), frame.f_lasti
                if key not in self._frames_by_offset:
                    self._frames_by_offset[key] = self._intern(frame)
                frames.append(self._frames_by_offset[key])
            frame = frame.f_back
        return tuple(reversed(frames))

    def _intern(self, live: FrameType) -> Frame:
        # By position, since the offset of one call changes when the interpreter specialises it.
        code = live.f_code
        position = next(itertools.islice(code.co_positions(), max(live.f_lasti, 0) // 2, None))
        key = id(code), position
        if key not in self._frames:
            file = self._sources.get(code.co_filename, live.f_globals)
            frame = self._frames[key] = Frame(len(self._frames), code, live.f_lasti, file, position)
            line, end_line, col, end_col = position
            self._writer.add(
                "frames",
                id=frame.id,
                file=file.id,
                function=code.co_name,
                line=line or live.f_lineno,
                end_line=end_line,
                col=col,
                end_col=end_col,
            )
        return self._frames[key]
