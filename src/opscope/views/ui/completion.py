"""What could finish the word that is being typed."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from opscope.recording.printable import printable
from opscope.views.command_table import BY_NAME, Command

_MOST = 200


@dataclass
class Vocabulary:
    names: Sequence[str] = ()
    feeds: Sequence[str] = ()
    files: Sequence[str] = ()
    stops: Sequence[str] = ()
    filters: Callable[[], Sequence[str]] = field(default=list)


def completions(line: str, vocabulary: Vocabulary) -> tuple[int, list[str]]:
    """Where the last word starts, and its candidates: those that begin with it, else those that contain it."""
    words = line.split()
    command = BY_NAME.get(words[0]) if words else None
    if command and command.name == "ev" and line.count("`") % 2:
        start = line.rindex("`") + 1
        # A name that holds a backtick would end the quotation, and the rest of it would be code.
        return start, [name + "`" for name in _matching(line[start:], vocabulary.names) if "`" not in name]
    word = re.split(r"\s", line)[-1]
    before = words[:-1] if word else words
    if not before:
        choices: Iterable[str] = BY_NAME
    else:
        choices = () if command is None else _arguments(command, before[-1], word, vocabulary)
    found = _matching(word, choices)
    return len(line) - len(word), [f'"{text}"' if re.search(r"[\s>]", text) else text for text in found]


def _arguments(command: Command, previous: str, word: str, vocabulary: Vocabulary) -> Iterable[str]:
    for names, settings in command.arguments:
        if previous in names and settings.get("action") != "store_true":
            filters = {"--tensor_filter": vocabulary.filters(), "--till_filter_pass": vocabulary.stops}
            return settings.get("choices") or filters.get(names[-1], ())
    if word.startswith("-"):
        return [name for names, _ in command.arguments for name in names if name.startswith("-")]
    if command.name in ("pt", "ni", "li", "lo"):
        return vocabulary.names
    return {"pf": vocabulary.feeds, "ps": vocabulary.files, "help": list(BY_NAME)}.get(command.name, ())


def _matching(word: str, choices: Iterable[str]) -> list[str]:
    containing = [text for text in choices if word in text and '"' not in text and printable(text) == text]
    return ([text for text in containing if text.startswith(word)] or containing)[:_MOST]
