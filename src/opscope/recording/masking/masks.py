"""Replaces what was found with stars, in each kind of thing that a recording holds."""

import functools
import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opscope.recording.masking.command import spans_in_command
from opscope.recording.masking.names import Suspicion, is_credential, suspicion_of
from opscope.recording.masking.source import spans_in_source
from opscope.recording.masking.text import Span, spans_in_text
from opscope.recording.vocabulary import Owner

MASK = "***"
_WORD = re.compile(r"[\w+/-]+")
_SHORTEST_REPEAT = 6  # a shorter value may recur by chance
_ORDINARY = re.compile(r"[A-Z]?[a-z_-]+")
_DEEPEST = 20
_FREE_TEXT = ("error", "gaps", "alarms", "settings")


@functools.lru_cache(maxsize=256)
def masked_source(text: str) -> str:
    """With a star for each byte, since that is how frames count their columns."""
    spans = list(spans_in_source(text))
    if known := {value for value in _values(text, spans) if not _ORDINARY.fullmatch(value) and not suspicion_of(value)}:
        spans += (word.span() for word in _WORD.finditer(text) if word[0] in known)
    return _replaced(text, spans, _stars)


def masked_text(text: str, known: Iterable[str] = ()) -> str:
    """`known` are credentials that were found elsewhere."""
    for value in sorted(known, key=len, reverse=True):
        text = text.replace(value, MASK)
    return _replaced(text, spans_in_text(text))


def masked_command(words: Sequence[str]) -> list[str]:
    return [_replaced(word, spans) for word, spans in zip(words, spans_in_command(words), strict=True)]


@functools.lru_cache(maxsize=2**14)
def masked_attributes(text: str) -> str:
    """Of an op, as a JSON object."""
    if not any(spans_in_text(text)) and "\\" not in text:
        return text
    try:
        return json.dumps(_masked_json(json.loads(text), set()))
    except (ValueError, RecursionError):
        return masked_text(text)


_BY_COLUMN = {"text": masked_source, "attributes": masked_attributes}


def masked_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The result of a query, changed in place."""
    for name in _BY_COLUMN.keys() & rows[0].keys() if rows else ():
        for row in rows:
            # A framework's files are public, and are megabytes long.
            if isinstance(row[name], str) and row.get("owner") != Owner.FRAMEWORK:
                row[name] = _BY_COLUMN[name](row[name])
    return rows


def masked_columns(columns: dict[str, Any]) -> dict[str, Any]:
    """Like `masked_rows`, for a result as NumPy arrays."""
    for name in _BY_COLUMN.keys() & columns.keys():
        for at, cell in enumerate(columns[name].tolist()):
            if isinstance(cell, str):
                columns[name][at] = _BY_COLUMN[name](cell)
    return columns


def masked_facts(facts: dict[str, Any]) -> dict[str, Any]:
    """The description of a process. What is masked in its command is also masked where a message repeats it."""
    command = [str(word) for word in facts.get("command", ())]
    known, masked = credentials_in(command), dict(facts)
    if (shown := masked_command(command)) != command:
        masked |= {"command": shown, "command_masked": True}
        # An alarm's command ends with the program's own.
        real, safe = shlex.join(command), shlex.join(shown)
        if alarms := facts.get("alarms"):
            masked["alarms"] = [alarm | {"command": str(alarm["command"]).replace(real, safe)} for alarm in alarms]
    return masked | {key: _masked_json(masked[key], known) for key in _FREE_TEXT if key in masked}


def credentials_in(
    command: Sequence[str], environment: Mapping[str, str] | None = None, sources: Iterable[str] = ()
) -> set[str]:
    """The values that a program was given, and might repeat."""
    found = [_values(word, spans) for word, spans in zip(command, spans_in_command(command), strict=True)]
    found += [_values(text, spans_in_source(text)) for text in sources]
    for name, value in (environment or {}).items():
        if is_credential(value, min(suspicion_of(name), Suspicion.FAIR)) and not value.startswith("/"):
            found.append({value})
    return set[str]().union(*found)


def _values(text: str, spans: Iterable[Span]) -> set[str]:
    return {text[start:end] for start, end in spans if end - start >= _SHORTEST_REPEAT}


def _masked_json(value: Any, known: set[str], name: str = "", depth: int = 0) -> Any:
    if isinstance(value, str):
        return MASK if is_credential(value, suspicion_of(name)) else masked_text(value, known)
    if isinstance(value, list | dict) and depth > _DEEPEST:
        return MASK
    if isinstance(value, list):
        return [_masked_json(item, known, name, depth + 1) for item in value]
    if isinstance(value, dict):
        return {key: _masked_json(item, known, str(key), depth + 1) for key, item in value.items()}
    return value


def _replaced(text: str, spans: Iterable[Span], mask: Callable[[str], str] = lambda _: MASK) -> str:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    pieces: list[str] = []
    at = 0
    for start, end in merged:
        pieces += text[at:start], mask(text[start:end])
        at = end
    return "".join([*pieces, text[at:]])


def _stars(text: str) -> str:
    return "\n".join("*" * len(line.encode(errors="replace")) for line in text.split("\n"))
