"""The error that users see as one line."""

from collections.abc import Iterator
from contextlib import contextmanager


class OpscopeError(Exception):
    """Bad usage or unreadable input. The message names the cause, and the command line exits with status 2."""


@contextmanager
def file_errors(verb: str, path: object) -> Iterator[None]:
    """Turns what the system refuses into a line such as `cannot read PATH: Permission denied`."""
    try:
        yield
    except OSError as error:
        raise OpscopeError(f"cannot {verb} {path}: {error.strerror or error}") from None
