"""Where a process records."""

import os
from pathlib import Path

from opscope.capture.membership import Membership
from opscope.recording.errors import OpscopeError
from opscope.recording.layout import claim_part, new_default_folder


def claim(
    folder: str | os.PathLike[str] | None, label: str, member: Membership | None, sources: list[str]
) -> tuple[Path, Path]:
    """The recording's folder, and this process's part of it."""
    if member and folder is None:
        raise OpscopeError("the ranks of one job need -o DIR, so that they record into one folder")
    try:
        path = new_default_folder(label, sources) if folder is None else Path(folder).absolute()
        rank, _, first_attempt = member or (0, 1, 0)
        return path, claim_part(
            path, rank, joins=member is not None, first_attempt=first_attempt, sources=sources, is_new=folder is None
        )
    except OSError as error:
        raise OpscopeError(f"cannot record into {folder or 'opscope-runs'}: {error.strerror}") from None
