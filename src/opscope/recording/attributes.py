"""Decodes an op's attributes, which a recording keeps as JSON text."""

import json
from typing import Any

from opscope.recording.facts import is_shallow

_MOST_DIGITS = 100


def attributes_of(text: str | None) -> dict[str, Any]:
    """They only add detail to an answer, so damaged ones count as none."""
    try:
        found = json.loads(text or "{}", parse_int=_number)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) and is_shallow(found) else {}


def _number(digits: str) -> float:
    """A longer int would overflow where it meets a float."""
    return int(digits) if len(digits) <= _MOST_DIGITS else float(digits)
