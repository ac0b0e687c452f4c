"""Makes room for our own frames, so that a model that fits Python's recursion limit still does."""

import operator
import sys
from contextlib import ExitStack

from opscope.capture.patches import Function, patch

_STRETCH = 2  # a call of a module takes three frames or more, and our hooks add two
_LARGEST = 2**31 - 1
_get_limit, _set_limit = sys.getrecursionlimit, sys.setrecursionlimit
_asked: list[int] = []  # the limit as the program knows it, while the real one is stretched


def stretch_limit(undo: ExitStack) -> None:
    if _asked:  # for another framework
        return
    _set(_set_limit, _get_limit())
    undo.callback(_restore)
    patch(undo, sys, "getrecursionlimit", _get)
    patch(undo, sys, "setrecursionlimit", _set)


def _get(_original: Function) -> int:
    return _asked[0]


def _set(original: Function, limit: int, /) -> None:
    limit = operator.index(limit)
    original(max(limit, min(limit * _STRETCH, _LARGEST)))
    _asked[:] = [limit]


def _restore() -> None:
    _set_limit(_asked.pop())
