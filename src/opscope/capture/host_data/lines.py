"""Keeps a stack as plain data, which needs no lock and can come from another process."""

import functools
import itertools
import traceback
from types import CodeType, FrameType

from opscope.capture.sources import OWN_FOLDER
from opscope.capture.stacks import Position, Stack, Stacks

Lines = list[tuple[str, str, Position]]  # the file, function and position of each frame, from the outermost in

_MOST_FRAMES = 24


def lines_at(innermost: FrameType) -> Lines:
    frames = (frame for frame, _ in itertools.islice(traceback.walk_stack(innermost), _MOST_FRAMES))
    lines = [_line(frame.f_code, frame.f_lasti) for frame in frames]
    runner = next((at for at, line in enumerate(lines) if line[0].startswith(OWN_FOLDER + "runner")), len(lines))
    return [line for line in reversed(lines[:runner]) if not line[0].startswith(OWN_FOLDER)]


def as_stack(lines: Lines, stacks: Stacks) -> Stack:
    return stacks.of(tuple(stacks.frame_named(file, function, (a, b, c, d)) for file, function, (a, b, c, d) in lines))


@functools.lru_cache(maxsize=1024)
def _line(code: CodeType, offset: int) -> tuple[str, str, Position]:
    return code.co_filename, code.co_name, next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
