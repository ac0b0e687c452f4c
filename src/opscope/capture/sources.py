"""Snapshots each source file the first time that it appears in a stack."""

import linecache
import os
import socket
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

from opscope.recording.vocabulary import Owner
from opscope.recording.writer import Writer

OWN_FOLDER = str(Path(__file__).parent.parent) + os.sep
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class SourceFile(NamedTuple):
    id: int
    path: str
    owner: Owner
    lines: list[str]


class Sources:
    def __init__(self, writer: Writer) -> None:
        self.framework_folders: list[str] = []
        self._writer = writer
        self._files: dict[str, SourceFile] = {}
        self._host = socket.gethostname()
        self._standard_library = os.path.join(sysconfig.get_path("stdlib"), "")

    def get(self, filename: str, module_globals: dict[str, Any]) -> SourceFile:
        if filename not in self._files:
            # Through linecache, which also holds notebook cells and can ask an importer for zipped source.
            linecache.checkcache(filename)
            lines = linecache.getlines(filename, module_globals)
            path = filename if filename.startswith("<") else os.path.abspath(filename)
            file = SourceFile(len(self._files), path, self._owner(path, module_globals), lines)
            self._writer.add(
                "files", id=file.id, host=self._host, path=path, owner=file.owner, text="".join(lines) or None
            )
            self._files[filename] = file
        return self._files[filename]

    def _owner(self, path: str, module_globals: dict[str, Any]) -> Owner:
        is_main = module_globals.get("__name__") == "__main__"
        if path.startswith("<"):
            return Owner.USER if is_main else Owner.PYTHON
        if path.startswith(tuple(self.framework_folders)):
            return Owner.FRAMEWORK
        if not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep)):
            return Owner.LIBRARY
        return Owner.PYTHON if path.startswith(self._standard_library) else Owner.USER
