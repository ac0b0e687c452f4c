"""Reads process.json, and judges it against the schema."""

from pathlib import Path
from typing import Any

from opscope.recording.layout import read_json
from opscope.recording.schema import FACTS, Form

_DEEPEST = 80


def read_facts(path: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged. It must say what was written and what was not, or it could hide harm."""
    facts = read_json(path)
    if facts is None or not _fits(facts, FACTS) or not is_shallow(facts):
        return None
    needed = {"rows", "gaps", *(["alarms"] if facts.get("options", {}).get("mode") == "guard" else [])}
    return facts if facts.keys() >= needed else None


def _fits(value: Any, form: Form, *, needs_all: bool = False) -> bool:
    match form:
        case tuple():
            return any(_fits(value, choice) for choice in form)
        case list():
            return isinstance(value, list) and all(_fits(item, form[0], needs_all=True) for item in value)
        case dict():
            if not isinstance(value, dict) or (needs_all and not value.keys() >= form.keys()):
                return False
            return all(_fits(item, form.get(key, form.get("*", object))) for key, item in value.items())
        case range():
            return type(value) is int and value in form
        case float():
            return type(value) in (int, float) and 0 <= value < form
        case None:
            return value is None
    return isinstance(value, form)


def is_shallow(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether a JSON value can be walked by recursion."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > 0 and all(is_shallow(item, depth - 1) for item in items)
