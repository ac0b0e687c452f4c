"""How every message writes a count, a place, a tensor and a near miss."""

import difflib
from collections.abc import Iterable, Sequence
from pathlib import PureWindowsPath

NOTHING_RAN = "a model holds no values, since nothing ran"

_NEAR_NAMES = 3
_MOST_COMPARED = 5000


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}" + ("" if amount == 1 else "s")


def file_name(path: str) -> str:
    return PureWindowsPath(path).name  # splits at either slash, wherever the recording was made


def place(file: str | None, line: int | None) -> str:
    return f"{file_name(file)}:{line}" if file else "no source line"


def tensor_type(dtype: str | None, shape: Sequence[int | None] | None) -> str:
    """Such as `float32[8, ?]`, with as much as is known."""
    lengths = ("?" if length is None or length < 0 else str(length) for length in shape or ())
    return (dtype or "") + ("" if shape is None else f"[{', '.join(lengths)}]")


def bad_counts(nan: int | None, pos_inf: int | None, neg_inf: int | None, joint: str = ", ") -> str:
    """Such as `3 NaN, 1 -Inf`. Empty if there are none, or they were not counted."""
    counts = ((nan, "NaN"), (pos_inf, "+Inf"), (neg_inf, "-Inf"))
    return joint.join(f"{amount:,} {word}" for amount, word in counts if amount)


def suggestion(word: str, names: Iterable[str], otherwise: str) -> str:
    """Such as `did you mean a or b?`. A likely typo comes first, then the shortest names that contain the word."""
    names = list(dict.fromkeys(names))
    containing = sorted((name for name in names if word and word.lower() in name.lower()), key=len)
    if len(names) > _MOST_COMPARED:  # difflib is slow, so it sees only the names that share the most pieces
        pieces = [word[at : at + 3] for at in range(0, min(len(word), 90), 3)]
        names = sorted(names, key=lambda name: -sum(piece in name for piece in pieces))[:_MOST_COMPARED]
    typos, alike = (difflib.get_close_matches(word, names, _NEAR_NAMES, cutoff) for cutoff in (0.85, 0.55))
    near = list(dict.fromkeys([*typos, *containing[:_NEAR_NAMES], *alike]))[:_NEAR_NAMES]
    return f"did you mean {' or '.join(near)}?" if near else otherwise
