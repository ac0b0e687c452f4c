"""Snapshots each source file the first time that it appears in a stack."""

import linecache
import os
import socket
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from opscope.formats.owners import owner_of
from opscope.recording.layout import restrict_part
from opscope.recording.masking.masks import credentials_in, masked_text
from opscope.recording.vocabulary import Owner
from opscope.recording.writer import Writer

OWN_FOLDER = str(Path(__file__).parent.parent) + os.sep
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class SourceFile(NamedTuple):
    id: int
    path: str
    owner: Owner
    lines: list[str]


def known_sources(command: list[str], caller: FrameType) -> list[str]:
    """The files that a recording is about to copy, as far as can be told before it begins."""
    paths = [*command[:1], caller.f_code.co_filename]
    return [path for path in paths if os.path.exists(path) and not path.startswith(OWN_FOLDER)]


class Sources:
    def __init__(self, writer: Writer, part: Path, on_edited: Callable[[str], None]) -> None:
        self._on_edited, self._started = on_edited, time.time()
        self._read_early: dict[str, list[str]] = {}
        self.framework_folders: list[str] = []
        self._writer, self._part = writer, part
        self._files: dict[str, SourceFile] = {}
        self._host = socket.gethostname()
        self._standard_library = os.path.join(sysconfig.get_path("stdlib"), "")

    def get(self, filename: str, module_globals: dict[str, Any]) -> SourceFile:
        if filename not in self._files:
            lines = self._read_early.pop(filename, None) or self._read(filename, module_globals)
            path = filename if filename.startswith("<") else os.path.abspath(filename)
            file = SourceFile(len(self._files), path, self.owner(path, module_globals), lines)
            text = "".join(lines) if lines and self._may_copy(file) else None
            self._writer.add("files", id=file.id, host=self._host, path=path, owner=file.owner, text=text)
            self._files[filename] = file
        return self._files[filename]

    def masked(self, message: str, command: list[str]) -> str:
        """A message of the program's, which may repeat a credential from its command, environment or source."""
        own = [*self._read_early.values(), *(file.lines for file in self._files.values() if file.owner == Owner.USER)]
        return masked_text(message, credentials_in(command, os.environ, map("".join, own)))

    def _may_copy(self, file: SourceFile) -> bool:
        """First makes the recording as private as the file. Python and the frameworks are public wherever they lie."""
        if file.owner in (Owner.USER, Owner.LIBRARY):
            try:
                with self._writer.io_lock:
                    restrict_part(self._part, file.path)
            except FileNotFoundError:  # the folder has gone, so only the answer will show the text
                return True
            except OSError:  # as on a mount that refuses chmod
                return False
        return True

    def read_imported(self) -> None:
        """Read the user's modules now: one may be edited long before its first op, as with evaluation code."""
        for module in list(sys.modules.values()):
            # Past any __getattribute__, since looking at a lazy module would import it.
            names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
            path: Any = names.get("__file__")
            is_new = isinstance(path, str) and path not in self._files and path not in self._read_early
            is_generated = str(names.get("__name__")).startswith("__") and names["__name__"] != "__main__"
            if is_new and not is_generated and path.endswith(".py") and self.owner(path, names) == Owner.USER:
                self._read_early[path] = self._read(path, names)

    def _read(self, filename: str, module_globals: dict[str, Any]) -> list[str]:
        with suppress(OSError):
            if self._started < os.path.getmtime(filename) <= time.time():
                self._on_edited(filename)
        # Through linecache, which also holds notebook cells and can ask an importer for zipped source.
        linecache.checkcache(filename)
        return linecache.getlines(filename, module_globals)

    def owner(self, path: str, module_globals: dict[str, Any]) -> Owner:
        is_main = module_globals.get("__name__") == "__main__"
        if path.startswith("<"):
            return Owner.USER if is_main else Owner.PYTHON
        # A frame with no module comes from a file, and may be of another machine's copy of the framework.
        is_foreign = "__file__" not in module_globals and owner_of(path) == Owner.FRAMEWORK
        if is_foreign or path.startswith(tuple(self.framework_folders)):
            return Owner.FRAMEWORK
        if not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep)):
            return Owner.LIBRARY
        return Owner.PYTHON if path.startswith(self._standard_library) else Owner.USER
