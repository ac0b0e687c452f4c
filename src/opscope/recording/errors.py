"""The error that users see as one line."""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


class OpscopeError(Exception):
    """Bad usage or unreadable input. The message names the cause, and the command line exits with status 2."""


@contextmanager
def surprises(path: object) -> Iterator[None]:
    """The last resort, for rows that each pass the reader's checks and together make no sense."""
    try:
        yield
    except (OpscopeError, BrokenPipeError):
        raise
    except MemoryError:
        raise OpscopeError(f"there is not enough memory to read {path}") from None
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise OpscopeError(f"cannot make sense of {path} ({cause}); it is damaged, or opscope has a bug") from error


def without_surprises(cls: _Class) -> _Class:
    """Has each public method of a class with a `path` raise nothing but `OpscopeError`."""
    for name, method in list(vars(cls).items()):
        if isinstance(method, FunctionType) and not name.startswith("_"):
            setattr(cls, name, _guarded(method))
    return cls


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, /, *arguments: Any, **options: Any) -> Any:
        with surprises(self.path):
            try:
                return method(self, *arguments, **options)
            except TypeError as error:
                if len(list(traceback.walk_tb(error.__traceback__))) > 2:  # from below the method, where rows are read
                    raise
                raise OpscopeError(f"bad arguments to {method.__name__}: {error}") from error

    return call


@contextmanager
def file_errors(verb: str, path: object) -> Iterator[None]:
    """Turns what the system refuses into a line such as `cannot read PATH: Permission denied`."""
    try:
        yield
    except OSError as error:
        raise OpscopeError(f"cannot {verb} {path}: {error.strerror or error}") from None
