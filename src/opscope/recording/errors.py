"""The error that users see as one line."""

from collections.abc import Iterator
from contextlib import contextmanager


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


@contextmanager
def file_errors(verb: str, path: object) -> Iterator[None]:
    """Turns what the system refuses into a line such as `cannot read PATH: Permission denied`."""
    try:
        yield
    except OSError as error:
        raise OpscopeError(f"cannot {verb} {path}: {error.strerror or error}") from None
