"""Results as strict JSON."""

import dataclasses
import json
import math
from typing import Any


def to_json(result: Any) -> str:
    return json.dumps(_strict(result), indent=1, allow_nan=False)


def _strict(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _strict(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # NaN, Infinity or -Infinity, as a string
    return value if value is None or isinstance(value, int | float | str) else str(value)
