"""The Python interface to a recording."""

import os
from pathlib import Path

from opscope.analysis.info import run_info
from opscope.analysis.results import RunInfo, Why
from opscope.analysis.why import why
from opscope.recording.reader import Reader


class Recording:
    """A recording on disk, finished or not. Its methods return what the commands print. See `opscope.open`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._reader = Reader(path)

    @property
    def path(self) -> Path:
        return self._reader.path

    def why(self) -> Why:
        """Where the fault was born, how, and its path to the symptom."""
        return why(self._reader)

    def run_info(self) -> RunInfo:
        """What ran, and how much of it was recorded."""
        return run_info(self._reader)

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r})"
