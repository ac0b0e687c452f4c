"""Which folder a run records into."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from opscope.recording.errors import OpscopeError, file_errors
from opscope.recording.layout import RUNS, make_recording, new_default_folder

# With one slash, since a Path drops the second. A drive has a single letter.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:/")


def claim_folder(
    asked: str | os.PathLike[str] | None,
    label: str,
    sources: list[str],
    *,
    is_rank: bool,
    is_shared: Callable[[Path], bool],
    runs: Path = Path(RUNS),
) -> Path:
    """The one that was `asked` for, or a new one in `runs`, made a recording.

    It may be one already if this process is a rank, or if `is_shared` says so.
    """
    if is_rank and asked is None:
        raise OpscopeError("the ranks of one job need -o DIR, so that they record into one folder")
    if asked is not None and _URL.match(os.fspath(asked)):
        raise OpscopeError(f"cannot record into the URL {asked}; record into a folder, and then copy that there")
    with file_errors("record into", asked or runs):
        folder = new_default_folder(runs, label, sources) if asked is None else Path(asked).absolute()
        make_recording(folder, joins=is_rank or is_shared(folder), sources=sources, is_new=asked is None)
    return folder
