"""Finds credentials in Python source, by following which name each literal is given to.

`ast` and `tokenize` give up on a notebook's magics, on newer syntax, and on a file of which only some lines are known.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from opscope.recording.masking.names import LONGEST_NAME, Suspicion, heightened, is_credential, suspicion_of
from opscope.recording.masking.text import SCHEME, Span, named_spans, unmistakable_spans

_TOKEN = re.compile(
    r"""[ \t]*+(?:
        (?P<comment>\#.*|^[!%].*)
      | [bfrtuBFRTU]{0,2}(?:
            (?P<fence>\"{3}|'{3})(?P<long>(?:[^\\"']++|\\[\s\S]?|(?!(?P=fence))["'])*+)(?P=fence)?
          | (?P<quote>["'])(?P<short>(?:[^\\"'\n]++|\\[\s\S]?|(?!(?P=quote))["'])*+)(?P=quote)?
        )(?P<string>)
      | (?P<name>[\w.]++)
      | (?P<open>[(\[{]) | (?P<close>[)\]}]) | (?P<comma>,) | (?P<end>[\n;])
      | (?P<compare>[=!]=) | (?P<assign>:?=) | (?P<colon>:)
      | \\\n | [<>]= | . | $
    )""",
    re.X | re.M,
)
_SCHEME = re.compile(SCHEME)
_NAME = re.compile(r"[\w.-]+")
_KEYWORDS = frozenset(("and", "or", "not", "in", "if", "else", "return"))
_ENVIRONMENT = re.compile(r"(?:\b|_)(?:environ|env|getenv|putenv|setenv)\b")
# Calls whose arguments are credentials, and calls that take a name and then its value.
_SIGNS_IN = re.compile(r"(?:login|log_in|authenticate|auth|secretstr|(?:set|save)_(?:\w+_)?(?:api_key|token))$", re.I)
_TAKES_PAIR = re.compile(r"(?:\b(?:get|pop|set|setdefault)|env|header|DEFINE_string)$")


@dataclass(slots=True)
class _Level:
    """A statement, or the inside of one pair of brackets. Commas part it into items."""

    bracket: str = ""
    owner: str = ""  # what is called or indexed
    inherited: Suspicion = Suspicion.NONE  # of an item that has no name of its own
    subject: Suspicion = Suspicion.NONE  # of what a call is about, and so of its default
    suspicion: Suspicion = Suspicion.NONE  # of the literals that come now
    targets: Suspicion = Suspicion.NONE  # of the earlier names in `a, b = ...`
    last: str = ""  # the latest name, or string that could be one
    operands: int = 0  # in this item
    items: int = 0


def spans_in_source(text: str) -> Iterator[Span]:
    yield from unmistakable_spans(text)
    levels, follows_operand = [_Level()], False
    for token in _TOKEN.finditer(text):
        kind, level = token.lastgroup, levels[-1]
        if kind == "name":
            level.last = name = token["name"]
            level.operands += 1
            if level.suspicion == Suspicion.STRONG and name.isdigit() and len(name) > 3:
                yield token.span("name")
        elif kind == "string":
            start, end = token.span("long" if token["fence"] else "short")
            yield from _in_string(text, start, end, level)
        elif kind == "comment":
            yield from named_spans(text, *token.span("comment"))
        elif kind == "open":
            levels.append(_inside(level, token["open"], level.last if follows_operand else ""))
        elif kind == "close" and len(levels) > 1:
            levels.pop()
            levels[-1].last = _name_of_item(level) if level.bracket == "[" and level.owner else ""
        elif kind == "end" and len(levels) == 1:
            levels[0] = _Level()
        elif kind in ("comma", "assign", "colon", "compare"):
            _punctuate(level, kind)
        follows_operand = kind == "close" or (kind == "name" and level.last not in _KEYWORDS)


def _in_string(text: str, start: int, end: int, level: _Level) -> Iterator[Span]:
    if level.suspicion:
        at = scheme.end() if (scheme := _SCHEME.match(text, start, end)) else start
        if not text.startswith("--", at) and is_credential(text[at:end], level.suspicion):
            yield at, end
    yield from named_spans(text, start, end)
    level.last = text[start:end] if _NAME.fullmatch(text, start, min(end, start + LONGEST_NAME)) else ""
    level.operands += 1


def _inside(outer: _Level, bracket: str, owner: str) -> _Level:
    owner, inherited = owner[-LONGEST_NAME:], outer.suspicion
    if bracket == "(" and _SIGNS_IN.search(owner):
        inherited = Suspicion.FAIR
    elif owner or bracket == "{":  # `token = config["name"]` only looks one up
        inherited = min(inherited, Suspicion.WEAK)
    return _Level(bracket, owner, inherited, subject=outer.suspicion, suspicion=inherited)


def _name_of_item(level: _Level) -> str:
    """`config["api"]["key"]` is read as `config.api.key`. A key or token in the environment is one of access."""
    is_variable = _ENVIRONMENT.search(level.owner) and suspicion_of(level.last)
    return "secret" if is_variable else f"{level.owner}.{level.last}"[-LONGEST_NAME:]


def _punctuate(level: _Level, kind: str) -> None:
    named = suspicion_of(level.last)
    if named and (_SIGNS_IN.search(level.owner) or _ENVIRONMENT.search(level.owner)):
        named = heightened(named)
    if kind == "comma" and not level.bracket:
        level.targets = max(level.targets, named)
    elif kind == "comma":
        is_flag = level.last.startswith("--") and level.operands == 1
        is_pair = not level.items and level.bracket == "(" and _TAKES_PAIR.search(level.owner)
        if is_flag or is_pair:
            level.subject = max(level.subject, named)
        level.suspicion = level.subject if is_pair else named if is_flag else level.inherited
        level.operands, level.items = 0, level.items + 1
    elif kind == "colon":  # after a key or before a type, and not at the end of `if token:`
        level.suspicion = named if level.operands == 1 else Suspicion.NONE
        level.targets = Suspicion.NONE
        if level.bracket == "{" and level.subject == Suspicion.STRONG:  # as in `SECRETS = {"hub": ...}`
            level.suspicion = max(level.suspicion, Suspicion.FAIR)
    elif kind == "compare":
        level.suspicion = named if named == Suspicion.STRONG else level.suspicion
    elif level.last == "default":
        level.suspicion = level.subject
    else:
        is_keyword = level.bracket and level.operands == 1
        level.suspicion = named if is_keyword else max(level.suspicion, level.targets, named)
    level.last = ""
