"""Finds credentials in a command line."""

import re
from collections.abc import Iterator, Sequence

from opscope.recording.masking.names import Suspicion, heightened, is_credential, suspicion_of, words_of
from opscope.recording.masking.source import spans_in_source
from opscope.recording.masking.text import Span, spans_in_text

_SETTING = re.compile(r"(?:--[\w-]+=(?=[\w.-]+=[^=]))?[+~]*([\w.@/-]+)=")  # also `--set=name=value`
_FLAG = re.compile(r"--[A-Za-z][\w.-]*(=.*)?|-[A-Za-z]{1,2}", re.S)
_NAME = re.compile(r"-[\w.-]+|\w+[._][\w.]+")


def spans_in_command(words: Sequence[str]) -> Iterator[list[Span]]:
    """Those of each word."""
    for before, word in zip(["", *words], words, strict=False):
        spans = [*spans_in_text(word), *(spans_in_source(word) if "{" in word else ())]
        # The shell has already found the value's end, so it may hold any character.
        if (setting := _SETTING.match(word)) and is_credential(word[setting.end() :], _suspicion(setting[1])):
            spans.append((setting.end(), len(word)))
        if _is_value_of(before, word):
            spans.append((0, len(word)))
        yield spans


def _is_value_of(before: str, word: str) -> bool:
    if not _NAME.fullmatch(before) or _FLAG.fullmatch(word):
        return False
    # Without a dash, as in the pairs that yacs takes, `before` may as well be a value itself.
    suspicion = _suspicion(before)
    return (before.startswith("-") or suspicion == Suspicion.STRONG) and is_credential(word, suspicion)


def _suspicion(name: str) -> Suspicion:
    """In source, a lone `token` is mostly a tokenizer's. As an option it is not."""
    suspicion = suspicion_of(name)
    return heightened(suspicion) if suspicion and words_of(name) == ["token"] else suspicion
