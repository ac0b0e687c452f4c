"""Results as strict JSON."""

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any


def json_lines(result: Any) -> Iterator[str]:
    """One document. A list has an item on each line, and is written as it is read."""
    if not isinstance(result, Sequence):
        yield from json.dumps(_strict(result), indent=1, allow_nan=False).split("\n")
        return
    pending = "["
    for item in result:
        yield pending if pending == "[" else pending + ","
        pending = " " + json.dumps(_strict(item), allow_nan=False)
    yield from ("[]",) if pending == "[" else (pending, "]")


def _strict(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # NaN, Infinity or -Infinity, as a string
    if value is None or isinstance(value, int | float | str):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {name: _strict(item) for name, item in vars(value).items()}
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, complex):
        return {"real": _strict(value.real), "imag": _strict(value.imag)}
    if isinstance(value, Decimal):  # as SQL gives for a sum of integers
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, bytes):
        return value.hex()
    if hasattr(value, "tolist") and not isinstance(value, type) and type(plain := value.tolist()) is not type(value):
        return _strict(plain)
    return str(value)
