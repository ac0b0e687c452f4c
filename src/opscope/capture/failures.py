"""What becomes of an exception in opscope's own code, which must not crash the program."""

import os

DEBUG = "OPSCOPE_DEBUG"


def absorb(error: Exception) -> None:
    """Called by each handler that is about to carry on after a failure of ours. It raises if that would be wrong."""
    if os.environ.get(DEBUG, "0") not in ("", "0"):
        raise error


def in_one_line(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
