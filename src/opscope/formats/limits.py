"""The sizes past which a file is refused, and reading a whole file within them. docs/tfdbg.md states each."""

from pathlib import Path

from opscope.recording.errors import OpscopeError, file_errors
from opscope.recording.files import read_regular

MESSAGE_BYTES = 2**31  # protobuf's own limit; it also bounds a tensor once its repeated values are written out
TEXT_BYTES = 2**28
RANK = 64
NESTING = 100
OUTPUTS = 100_000
STACK_FRAMES = 10_000
TOTAL_FRAMES = 50_000_000


class PastLimit(OpscopeError):
    """Input that no real program writes. Unlike damage, it is refused rather than worked around."""


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise PastLimit(f"{what} is {amount:,}, past the limit of {limit:,}")


def naming(path: Path, error: OpscopeError) -> OpscopeError:
    """The same error, saying which file it is about."""
    return error if str(path) in str(error) else OpscopeError(f"cannot read {path}: {error}")


def read_whole(path: Path, limit: int = MESSAGE_BYTES) -> bytes:
    with file_errors("read", path):
        return read_regular(path, limit)
