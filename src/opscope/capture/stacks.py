"""Interns Python stacks, so that an op pays for a walk and one look-up."""

import functools
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from opscope.capture.sources import OWN_FOLDER, SourceFile, Sources
from opscope.recording.vocabulary import Owner
from opscope.recording.writer import Writer

CALLERS = (Owner.USER, Owner.LIBRARY)
_CODE, _OFFSET = operator.attrgetter("f_code"), operator.attrgetter("f_lasti")
_NO_CODE = compile("", "", "exec")
# Of a deeper stack, as in a recursive model, the middle is left out. Else its cost would grow with the square.
_OUTER_FRAMES, _INNER_FRAMES = 128, 256
_MOST_FRAMES = _OUTER_FRAMES + _INNER_FRAMES
_CONSTRUCTORS = ("__init__", "reset_parameters")

Position = tuple[int | None, int | None, int | None, int | None]


@dataclass(eq=False, slots=True)
class Frame:
    """One expression in one function. `offset` is its place in the bytecode."""

    id: int
    code: CodeType
    offset: int
    file: SourceFile
    position: Position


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


# A frame that is running, with its stack at some moment. Its callers stay as they are, so a walk can end there.
StackPrefix = tuple[FrameType, Stack]


@functools.lru_cache(maxsize=1024)
def is_constructing(stack: Stack) -> bool:
    """A constructor of the framework's does not count where it calls back the user's code, as a dataset's does."""
    is_above_user = False
    for frame in reversed(stack.frames):
        if frame.code.co_name in _CONSTRUCTORS and not (is_above_user and frame.file.owner == Owner.FRAMEWORK):
            return True
        is_above_user |= frame.file.owner == Owner.USER
    return False


@functools.lru_cache(maxsize=4096)
def _ends_with(path: str, suffix: str) -> bool:
    return path.replace("\\", "/").endswith(suffix)


class Stacks:
    """`launcher` is the frame that started the user's program. It and its callers are left out."""

    def __init__(self, writer: Writer, sources: Sources, launcher: FrameType | None) -> None:
        self._writer, self._sources, self.launcher = writer, sources, launcher
        self._by_walk: dict[tuple[Any, ...], Stack] = {}
        self._by_frames: dict[tuple[Frame, ...], Stack] = {}
        self._frames: dict[tuple[int, Position], Frame] = {}
        self._frames_by_offset: dict[tuple[int, int], Frame] = {}
        self._codes: list[CodeType] = []  # kept alive, so that no id is reused
        self._frames_skipped = 0
        self._stand_ins: dict[tuple[str, str], CodeType] = {}
        # An adapter whose framework rewrites source gives the frame that a generated one stands for.
        self.untranslate: Callable[[CodeType, Position, dict[str, Any]], Frame | None] = lambda *_: None

    def here(self) -> Stack:
        return self.at(sys._getframe())

    def at(self, innermost: FrameType | None) -> Stack:
        frames = self._walk(innermost)
        # Ids, since hashing a code object is slow.
        key = (*map(id, map(_CODE, frames)), *map(_OFFSET, frames))
        stack = self._by_walk.get(key)
        if stack is None:
            shown = (frame for frame in reversed(frames) if not frame.f_code.co_filename.startswith(OWN_FOLDER))
            stack = self.of(tuple(self.frame_in(frame.f_code, frame.f_lasti, frame.f_globals) for frame in shown))
            self._by_walk[key] = stack
        return stack

    def beneath(self, prefix: StackPrefix, innermost: FrameType | None) -> Stack | None:
        """Like `at`, however deep the prefix lies. None if `innermost` was not called from it, or lies far below."""
        frame, (end, known) = innermost, prefix
        walk: tuple[Any, ...] = known, end.f_lasti
        while frame is not end:
            if frame is None or len(walk) > _INNER_FRAMES:
                return None
            walk += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        stack = self._by_walk.get(walk)
        if stack is None:
            stack = self._by_walk[walk] = self.at(innermost)
        return stack

    def of(self, frames: tuple[Frame, ...]) -> Stack:
        if len(frames) > _MOST_FRAMES:
            frames = frames[:_OUTER_FRAMES] + frames[-_INNER_FRAMES:]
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

    def frame_in(self, code: CodeType, offset: int, module_globals: dict[str, Any]) -> Frame:
        key = id(code), offset
        if key not in self._frames_by_offset:
            # By position, since the offset of one call changes when the interpreter specialises it.
            position = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
            original = self.untranslate(code, position, module_globals)
            self._frames_by_offset[key] = original or self._intern(code, offset, position, module_globals)
            self._codes.append(code)
        return self._frames_by_offset[key]

    def within_program(self, calls: Iterable[tuple[CodeType, int]]) -> list[tuple[CodeType, int]]:
        """Of a traceback that was kept as code and offsets, innermost first, the part that is the program's."""
        launcher = self.launcher and self.launcher.f_code
        inner = itertools.takewhile(lambda call: call[0] is not launcher, calls)
        return [call for call in inner if not call[0].co_filename.startswith(OWN_FOLDER)]

    def frame_of(self, code: CodeType, offset: int) -> Frame:
        """A frame that may have ended, so that its globals are at hand only if its file is still running."""
        if known := self._frames_by_offset.get((id(code), offset)):
            return known
        running = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename == code.co_filename)
        stand_in = {"__name__": _module_name(code.co_filename)}
        return self.frame_in(code, offset, next((frame.f_globals for frame in running), stand_in))

    def frame_named(self, filename: str, function: str, position: Position) -> Frame:
        """A frame whose code is not at hand, as in a traceback that a graph has kept."""
        if (filename, function) not in self._stand_ins:
            self._stand_ins[filename, function] = _NO_CODE.replace(co_filename=filename, co_name=function)
        return self._intern(self._stand_ins[filename, function], 0, position, {"__name__": _module_name(filename)})

    def of_lines(self, lines: Iterable[tuple[str, int, str]]) -> Stack:
        """From a kept traceback: the file, line and function of each frame, from the outermost in."""
        lines = (item for item in lines if not item[0].startswith(OWN_FOLDER))
        return self.of(
            tuple(self.frame_named(file, function, (line, line, None, None)) for file, line, function in lines)
        )

    def _walk(self, frame: FrameType | None) -> list[FrameType]:
        """From `frame` outwards."""
        frames: list[FrameType] = []
        launcher = self.launcher
        for _ in range(_MOST_FRAMES):
            if frame is None or frame is launcher:
                return frames
            frames.append(frame)
            frame = frame.f_back
        return frames[:_INNER_FRAMES] + self._outermost()

    def _outermost(self) -> list[FrameType]:
        """Of this thread. The interpreter skips frames far faster than a walk, and the depth is near the last one."""
        skipped, stride = self._frames_skipped, _OUTER_FRAMES // 8
        while len(found := self._frames_beyond(skipped)) < _OUTER_FRAMES and skipped:
            skipped, stride = max(skipped - stride, 0), 2 * stride
        self._frames_skipped = skipped + max(len(found) - _OUTER_FRAMES, 0)
        return found[-_OUTER_FRAMES:]

    def _frames_beyond(self, skipped: int) -> list[FrameType]:
        try:
            frame: FrameType | None = sys._getframe(skipped)
        except ValueError:
            return []
        frames = []
        while frame is not None and frame is not self.launcher:
            frames.append(frame)
            frame = frame.f_back
        return frames

    def _intern(self, code: CodeType, offset: int, position: Position, module_globals: dict[str, Any]) -> Frame:
        key = id(code), position
        if key not in self._frames:
            file = self._sources.get(code.co_filename, module_globals)
            frame = self._frames[key] = Frame(len(self._frames), code, offset, file, position)
            line, end_line, col, end_col = position
            self._writer.add(
                "frames",
                id=frame.id,
                file=file.id,
                function=code.co_name,
                line=line or code.co_firstlineno,
                end_line=end_line,
                col=col,
                end_col=end_col,
            )
        return self._frames[key]


def _module_name(filename: str) -> str | None:
    """With no globals to ask, a notebook cell or a prompt is told from generated code by its file's name."""
    return "__main__" if filename.startswith(("<ipython-input", "<stdin", "<python-input")) else None
