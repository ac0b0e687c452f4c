"""Reads the values of arguments: counts, ranges and spans of time."""

import json
import math
import re
from argparse import ArgumentTypeError

TIME_UNITS = {"us": 10**3, "ms": 10**6, "s": 10**9}

_LARGEST = 2**62


def natural(text: str) -> int:
    if not re.fullmatch("[0-9]{1,19}", text) or int(text) > _LARGEST:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def positive(text: str) -> int:
    if not natural(text):
        raise ArgumentTypeError("it must be 1 or more")
    return int(text)


def steps(text: str) -> range:
    first, colon, end = text.partition(":")
    if not colon or not (chosen := range(natural(first or "0"), natural(end) if end else _LARGEST)):
        raise ArgumentTypeError(f"{text!r} is not a range of steps such as 10:20")
    return chosen


def ranges(text: str) -> list[tuple[float, float]]:
    try:
        nested = json.loads(re.sub(r"[^][,\s]+", lambda number: json.dumps(float(number[0])), text))
        pairs = [(low, high) for low, high in (nested if isinstance(nested[0], list) else [nested])]
        if all(float(low) <= float(high) for low, high in pairs):
            return pairs
    except (ValueError, TypeError, IndexError, RecursionError):
        pass
    raise ArgumentTypeError(f"{text!r} is not [low,high] or a list of them, such as [[-inf,-1],[1,inf]]")


def time_range(text: str) -> tuple[float, float]:
    """In nanoseconds. A number with no unit is in microseconds."""
    text = "".join(text.split())
    try:
        if bound := re.fullmatch("([<>])=?(.+)", text):
            return (_time(bound[2]), math.inf) if bound[1] == ">" else (0, _time(bound[2]))
        if (span := re.fullmatch(r"\[(.+),(.+)\]", text)) and _time(span[1]) <= _time(span[2]):
            return _time(span[1]), _time(span[2])
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a span of time such as >100us, <2s or [1ms,2s]")


def _time(text: str) -> float:
    unit = next((unit for unit in TIME_UNITS if text.endswith(unit)), "us")
    return float(text.removesuffix(unit)) * TIME_UNITS[unit]
