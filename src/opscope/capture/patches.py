"""Replaces functions of other packages for the length of a recording."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_INHERITED = object()


def patch(undo: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `around(original, ...)` until `undo` is closed."""
    original, own = getattr(owner, name), vars(owner).get(name, _INHERITED)
    is_patched = True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_patched else original(*args, **kwargs)

    def restore() -> None:
        nonlocal is_patched
        is_patched = False  # someone may have kept the wrapper, or put their own around it
        if vars(owner).get(name) is wrapper:
            delattr(owner, name) if own is _INHERITED else setattr(owner, name, own)

    setattr(owner, name, wrapper)
    undo.callback(restore)


def patch_item(undo: ExitStack, table: dict[Any, Any], key: Any, around: Callable[..., Any]) -> None:
    """Like `patch`, for a function that a framework keeps in a table of rules."""
    original = table[key]
    table[key] = functools.partial(around, original)
    undo.callback(table.__setitem__, key, original)
