"""Which of the user's lines have changed since the recording, going by a checksum of each."""

import difflib
import tokenize
import zlib
from contextlib import suppress
from typing import NamedTuple


def checksums(lines: list[str]) -> list[int]:
    """Comments do not count, and a line with no code has 0."""
    code = list(lines)
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT:
                code[token.start[0] - 1] = code[token.start[0] - 1][: token.start[1]]
    return [zlib.crc32(line.rstrip().encode(errors="replace")) for line in code]


class Edits(NamedTuple):
    """Of one file. A deleted line counts as an edit of those around it."""

    moved: dict[int, int]  # where each old line is now, or else what has taken its place
    edited: set[int]  # today's lines

    @classmethod
    def between(cls, old: list[int], new: list[int]) -> "Edits":
        before, now = ([number for number, own in enumerate(sums, 1) if own] for sums in (old, new))
        matcher = difflib.SequenceMatcher(None, [*filter(None, old)], [*filter(None, new)], autojunk=False)
        edits = cls({}, set())
        for change, start, end, new_start, new_end in matcher.get_opcodes():
            lines = now[new_start:new_end] or now[max(new_start - 1, 0) : new_start + 1] or [0]
            edits.moved.update({line: lines[min(at, len(lines) - 1)] for at, line in enumerate(before[start:end])})
            edits.edited.update(() if change == "equal" else lines)
        return edits
