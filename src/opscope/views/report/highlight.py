"""Source text as HTML, coloured by Pygments."""

import functools
import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from markupsafe import Markup
from pygments.lexers.python import PythonLexer
from pygments.token import Token

from opscope.analysis.results import Excerpt
from opscope.recording.printable import printable

_WIDEST = 240
_MOST_EXCERPT_LINES = 12
_WIDEST_LEXED = 2000
_DEFINITION, _FARTHEST_DEFINITION = re.compile(r"\s*(def \w+\(|class \w+(\(.*\))?:$)"), 200
_CLASSES = {
    Token.Comment: "c",
    Token.Keyword: "k",
    Token.Operator.Word: "k",
    Token.String: "s",
    Token.Number: "n",
    Token.Name.Function: "f",
    Token.Name.Class: "f",
}
_LEXER = PythonLexer()

_Tokens = list[tuple[str, str]]  # a CSS class, and text


def highlighted(text: Sequence[str], numbers: Iterable[int]) -> dict[int, Markup]:
    """The lines with these numbers, from 1. Lexing is slow, so it skips ahead to the nearest definition above each."""
    wanted = sorted(number for number in numbers if 0 < number <= len(text))
    spans: list[list[int]] = []
    for number in wanted:
        done = spans[-1][1] if spans else 0
        before = range(number - 1, max(done, number - _FARTHEST_DEFINITION), -1)
        start = next((at for at in before if _DEFINITION.match(text[at])), before.stop)
        if spans and start == done:
            spans[-1][1] = number
        else:
            spans.append([start, number])
    lines: dict[int, _Tokens] = {}
    for start, end in spans:
        lines |= zip(range(start + 1, end + 1), _lexed(text[start:end]), strict=False)
    return {number: _markup(lines[number]) for number in wanted}


def underlined(excerpt: Excerpt) -> Iterator[tuple[int, Markup]]:
    """Each line's number and text, without the common margin, and with the expression in a `mark`."""
    lines = excerpt.lines[:_MOST_EXCERPT_LINES]
    margins = [len(line) - len(line.lstrip()) for line in lines]
    margin = min((width for width, line in zip(margins, lines, strict=True) if line.strip()), default=0)
    for at, (line, tokens) in enumerate(zip(lines, _lexed(lines), strict=False)):
        start = end = len(line)
        if excerpt.start is not None and excerpt.end is not None:
            start, end = margins[at] if at else excerpt.start, excerpt.end if at == len(excerpt.lines) - 1 else end
        before, inside, after = (_markup(_cut(tokens, *span)) for span in ((margin, start), (start, end), (end, None)))
        yield (excerpt.frame.line or 0) + at, before + (Markup("<mark>%s</mark>") % inside if inside else "") + after


def _lexed(text: Sequence[str]) -> list[_Tokens]:
    lines: list[_Tokens] = [[]]
    for _, kind, value in _LEXER.get_tokens_unprocessed("".join(f"{line[:_WIDEST_LEXED]}\n" for line in text)):
        name = _class_of(kind)
        first, *rest = value.split("\n")
        if lines[-1] and lines[-1][-1][0] == name:
            first = lines[-1].pop()[1] + first
        lines[-1].append((name, first))
        lines += [[(name, piece)] for piece in rest]
    return lines


@functools.cache
def _class_of(kind: Any) -> str:
    return next((name for parent, name in _CLASSES.items() if kind in parent), "")


def _cut(tokens: _Tokens, start: int, end: int | None) -> _Tokens:
    kept, at = [], 0
    for name, text in tokens:
        kept.append((name, text[max(start - at, 0) : None if end is None else max(end - at, 0)]))
        at += len(text)
    return kept


def _markup(tokens: _Tokens) -> Markup:
    if sum(len(text) for _, text in tokens) > _WIDEST:
        tokens = [*_cut(tokens, 0, _WIDEST), ("c", " …")]
    escaped = [(name, html.escape(printable(text), quote=False)) for name, text in tokens if text]
    return Markup("".join(f'<i class="{name}">{text}</i>' if name else text for name, text in escaped))
