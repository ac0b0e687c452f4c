"""Keeps a copy of source from being readable by anybody who cannot read the source."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_OWNER, _GROUP, _OTHERS = 0o700, 0o070, 0o007
_FILE = 0o666


def mode_for(copy: Path, sources: Iterable[str | os.PathLike[str]]) -> int:
    """The most that the folder or file `copy` may allow. It need not exist yet, and the umask is still to apply.

    A source that is not on disk, such as a notebook's cell, is taken to be private.
    """
    copy = Path(os.path.realpath(copy))
    mode, group = _OWNER | _GROUP | _OTHERS, _group_of(copy)
    for source in (Path(os.path.realpath(source)) for source in sources):
        # A folder that holds both of them guards both alike.
        for path in (source, *(folder for folder in source.parents if folder not in copy.parents)):
            try:
                mode &= _admitted(path, group)
            except NotADirectoryError:
                continue  # it lies in an archive, whose turn will come
            except OSError:
                return _OWNER
    return mode


def _admitted(path: Path, group: int | None) -> int:
    """Which classes of a copy that belongs to `group` can all read this file, or enter this folder."""
    status = path.stat()
    needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
    admits_group, admits_others = status.st_mode >> 3 & needed, status.st_mode & needed
    if admits_group and admits_others:
        return _OWNER | _GROUP | _OTHERS
    return _OWNER | _GROUP if admits_group and status.st_gid == group and not _has_acl(path) else _OWNER


def _group_of(copy: Path) -> int | None:
    """The group that it has, or will get. None if its group's bits would admit other people too."""
    nearest = next(path for path in (copy, *copy.parents) if os.path.exists(path))
    status = nearest.stat()
    if _has_acl(nearest) or not hasattr(os, "getegid"):
        return None
    return status.st_gid if nearest == copy or status.st_mode & stat.S_ISGID else os.getegid()


def _has_acl(path: Path) -> bool:
    with suppress(OSError, AttributeError):
        return any(name.startswith("system.posix_acl") for name in os.listxattr(path))
    return False


def mode_of(path: Path) -> int:
    """What is made inside a folder of a recording takes that folder's mode."""
    return path.stat().st_mode & 0o777


def narrow(path: Path, mode: int) -> None:
    """Take away what `mode` does not allow. It never adds anything."""
    with suppress(FileNotFoundError):
        if (now := path.lstat().st_mode) & 0o777 & ~mode and not stat.S_ISLNK(now):
            path.chmod(stat.S_IMODE(now) & (mode | ~0o777))


def create(path: str | os.PathLike[str], mode: int, how: str = "wb") -> BinaryIO:
    """Open a file for writing that allows no more than `mode` from its first byte on."""
    if os.path.isfile(path):
        narrow(Path(os.path.realpath(path)), mode)
    return open(path, how, opener=lambda name, flags: os.open(name, flags, mode & _FILE))  # type: ignore[return-value]
