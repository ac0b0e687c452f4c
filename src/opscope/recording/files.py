"""Opens a file that someone else may have replaced with a pipe, a device, or something huge."""

import os
import stat
from pathlib import Path
from typing import BinaryIO


class UnfitFile(OSError):
    """It is there, but is not worth reading."""


def open_regular(path: Path, most_bytes: int) -> BinaryIO:
    # Before it is opened, since opening a named pipe waits for a writer.
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise UnfitFile("it is not a regular file")
    if status.st_size > most_bytes:
        raise UnfitFile(f"its size in bytes is {status.st_size:,}, past the limit of {most_bytes:,}")
    return path.open("rb")


def read_regular(path: Path, most_bytes: int) -> bytes:
    with open_regular(path, most_bytes) as file:
        return file.read(os.fstat(file.fileno()).st_size)  # a file of the kernel's may claim no size, and never end
