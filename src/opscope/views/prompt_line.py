"""Parses a line typed at the prompt. Quotes and brackets keep spaces within a word, and a backslash is itself."""

import re
from typing import NamedTuple

from opscope.recording.errors import OpscopeError
from opscope.views.command_table import Command, Request, command_named, request

_QUOTES = ("'", '"')
_CLEARLY_A_FILE = re.compile(r"(/|\./|\.\./|~/).*|[\w./-]+\.(txt|json|log|out)")


class _Word(NamedTuple):
    text: str
    start: int
    end: int
    is_quoted: bool


def parse_line(line: str) -> Request | None:
    """None for a line that is blank or a comment."""
    if not line.strip() or line.lstrip().startswith("#"):
        return None
    first, *words = _split(line)
    command = command_named(first.text)
    if any(word.text in ("-h", "--help") and not word.is_quoted for word in words):
        return request("help", topic=command.name)
    words, redirect = _without_redirect(command, words)
    if not command.verbatim:
        if unclosed := next((word for word in words if word.text.startswith(_QUOTES) and not word.is_quoted), None):
            raise OpscopeError(f"the quote before {unclosed.text[1:]!r} is not closed")
        return Request(command, command.parse([word.text for word in words]), redirect)
    flags, code = _around_code(command, words)
    if code:
        flags += ["--", code[0].text if len(code) == 1 else line[code[0].start : code[-1].end]]
    return Request(command, command.parse(flags), redirect)


def _split(line: str) -> list[_Word]:
    words, at = list[_Word](), 0
    while at < len(line):
        if line[at].isspace():
            at += 1
        elif quoted := re.compile(r"""("[^"]*"|'[^']*')(\[[^]]*\])?(?=\s|$)""").match(line, at):
            words.append(_Word(quoted[1][1:-1] + (quoted[2] or ""), at, at := quoted.end(), True))
        else:
            start, depth = at, 0
            while at < len(line) and not (line[at].isspace() and (depth <= 0 or "]" not in line[at:])):
                depth += (line[at] == "[") - (line[at] == "]")
                at += 1
            words.append(_Word(line[start:at], start, at, False))
    return words


def _without_redirect(command: Command, words: list[_Word]) -> tuple[list[_Word], str | None]:
    marks = [at for at, word in enumerate(words) if word.text.startswith(">") and not word.is_quoted]
    if not marks or marks[-1] < len(words) - 2:
        return words, None
    before, (mark, *after) = words[: marks[-1]], words[marks[-1] :]
    if (mark.text != ">" and after) or (before and _arity(command, before[-1]) == 2):  # as in `lp -e >100us`
        return words, None
    path = after[0].text if after else mark.text[1:]
    if command.verbatim:
        # In code, `> 0` compares, unless the code ended at a quote.
        _, code = _around_code(command, before)
        if not (len(code) == 1 and code[0].is_quoted) and not _CLEARLY_A_FILE.fullmatch(path):
            return words, None
    if not path or path.startswith(">"):
        raise OpscopeError("write > FILE, with one > and the name of a file")
    return before, path


def _around_code(command: Command, words: list[_Word]) -> tuple[list[str], list[_Word]]:
    """The flags before and after a piece of code, and the words of the code."""
    start, end = 0, len(words)
    while start < end and (arity := _arity(command, words[start])):
        start += arity
    while size := next(
        (size for size in (2, 1) if end - size > start and _arity(command, words[end - size]) == size), 0
    ):
        end -= size
    return [word.text for word in words[:start] + words[max(start, end) :]], words[start:end]


def _arity(command: Command, word: _Word) -> int:
    """How many words the flag that begins here takes up, or 0 if this is no flag."""
    name, has_value, _ = word.text.partition("=")
    for names, settings in command.arguments:
        if name.startswith("-") and name in names and not word.is_quoted:
            return 1 if has_value or settings.get("action") == "store_true" else 2
    return 0
