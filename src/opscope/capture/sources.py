"""Snapshots each source file the first time that it appears in a stack, and holds back text that did not run."""

import inspect
import linecache
import os
import socket
import sys
import sysconfig
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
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


def known_sources(command: list[str], caller: FrameType | None) -> list[str]:
    """The files that a recording is about to copy, as far as can be told before it begins."""
    paths = [*command[:1], *([caller.f_code.co_filename] if caller else [])]
    return [path for path in paths if os.path.exists(path) and not path.startswith(OWN_FOLDER)]


@dataclass
class _Snapshot:
    """A file's text, as read for one import of it, which `spec` stands for. It can be wrong only if it `is_edited`."""

    lines: list[str]
    namespace: dict[str, Any]
    spec: object
    is_edited: bool

    @cached_property
    def codes(self) -> set[CodeType]:
        """Code objects are equal only if their names, constants, lines and columns are."""
        try:
            with warnings.catch_warnings(action="ignore"):
                codes = [compile("".join(self.lines), "", "exec", dont_inherit=True)]
        except (SyntaxError, ValueError):
            return set()
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        return set(codes)


class Sources:
    def __init__(self, writer: Writer, on_edited: Callable[[str], None]) -> None:
        self._on_edited, self._started = on_edited, _process_start()
        self._snapshots: dict[str, list[_Snapshot]] = {}
        self.framework_folders: list[str] = []
        self._writer = writer
        self._part: Path | None = None
        self._files: dict[tuple[str, int | None], SourceFile] = {}  # by name and snapshot
        self._host = socket.gethostname()
        self._standard_library = os.path.join(sysconfig.get_path("stdlib"), "")

    def get(self, filename: str, module_globals: dict[str, Any]) -> SourceFile:
        key = filename, (version := self._version_that_ran(filename, module_globals))
        if key not in self._files:
            if version is None:
                self._on_edited(filename)
            lines = [] if version is None else self._snapshots[filename][version].lines
            path = filename if filename.startswith("<") else os.path.abspath(filename)
            file = SourceFile(len(self._files), path, self.owner(path, module_globals), lines)
            if self._part:
                self._copy(file, self._part)
            self._files[key] = file
        return self._files[key]

    def copy_into(self, part: Path) -> None:
        """The files so far, and each later one."""
        self._part = part
        for file in self._files.values():
            self._copy(file, part)

    def _copy(self, file: SourceFile, part: Path) -> None:
        text = "".join(file.lines) if file.lines and self._may_copy(file, part) else None
        self._writer.add("files", id=file.id, host=self._host, path=_shown(file.path), owner=file.owner, text=text)

    def masked(self, message: str, command: list[str]) -> str:
        """A message of the program's, which may repeat a credential from its command, environment or source."""
        users = (known for name, known in self._snapshots.items() if self.owner(name, known[0].namespace) == Owner.USER)
        own = [snapshot.lines for known in users for snapshot in known]
        return masked_text(message, credentials_in(command, os.environ, map("".join, own)))

    def _may_copy(self, file: SourceFile, part: Path) -> bool:
        """First makes the recording as private as the file. Python and the frameworks are public wherever they lie."""
        if file.owner in (Owner.USER, Owner.LIBRARY):
            try:
                with self._writer.io_lock:
                    restrict_part(part, file.path)
            except FileNotFoundError:  # the folder has gone, so only the answer will show the text
                return True
            except OSError:  # as on a mount that refuses chmod
                return False
        return True

    def read_imported(self) -> None:
        """Read the user's modules now: one may be edited long before its first op, as with evaluation code."""
        for names in _namespaces():
            path: Any = names.get("__file__")
            is_new = isinstance(path, str) and path not in self._snapshots
            is_generated = str(names.get("__name__")).startswith("__") and names["__name__"] != "__main__"
            if is_new and not is_generated and path.endswith(".py") and self.owner(path, names) == Owner.USER:
                self._snapshots[path] = [self._read(path, names)]

    def as_imported(self, path: str) -> list[str]:
        return self._snapshots[path][-1].lines if path in self._snapshots else []

    def _version_that_ran(self, filename: str, module_globals: dict[str, Any]) -> int | None:
        """The snapshot that compiles to the file's live code, if any does. A module that is reloaded has several."""
        known = self._snapshots.get(filename)
        if known is None:
            known = self._snapshots[filename] = [self._read(filename, module_globals)]
        names = module_globals if module_globals.get("__file__") == filename else known[-1].namespace
        if names.get("__file__") == filename and all(names.get("__spec__") is not old.spec for old in known):
            known.append(self._read(filename, names))
        if not known[0].is_edited and all(later.lines == known[0].lines for later in known[1:]):
            return 0
        live = set(_live_code(filename, names))
        if not live and names.get("__name__") != "__main__":  # nothing vouches for it; a script has yet to start
            return None
        return next((at for at, snapshot in enumerate(known) if live <= snapshot.codes), None)

    def _read(self, filename: str, module_globals: dict[str, Any]) -> _Snapshot:
        # Through linecache, which also holds notebook cells and can ask an importer for zipped source.
        linecache.checkcache(filename)
        lines, is_edited = linecache.getlines(filename, module_globals), False
        with suppress(OSError, ValueError):
            status = os.stat(filename)
            is_edited = max(status.st_mtime, status.st_ctime) > self._started  # a copy may keep its old mtime
        if module_globals.keys() <= {"__name__"}:  # a stand-in, for a frame that has ended or comes from a graph
            module_globals = next((own for own in _namespaces() if own.get("__file__") == filename), module_globals)
        if module_globals.get("__file__") != filename:  # those of an `exec` must not be kept alive
            module_globals = {"__name__": module_globals.get("__name__")}
        return _Snapshot(lines, module_globals, module_globals.get("__spec__"), is_edited)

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


def _namespaces() -> Iterator[dict[str, Any]]:
    """Past any __getattribute__, since looking at a lazy module would import it."""
    modules = (module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
    return (object.__getattribute__(module, "__dict__") for module in modules)


def _live_code(filename: str, namespace: dict[str, Any]) -> Iterator[CodeType]:
    """What is running of a file, and what its module defines, since a compiled function's frames have ended."""
    running = (frame.f_code for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename == filename)
    is_cell = namespace.get("__name__") == "__main__" and "__file__" not in namespace  # compiled statement by statement
    yield from (code for code in running if not (is_cell and code.co_name == "<module>"))
    pending, seen = list(namespace.values()), set()
    for value in pending:
        if id(value) in seen or not (callable(value) or type(value) is classmethod):
            continue
        seen.add(id(value))
        if type(value) is FunctionType and value.__code__.co_filename == filename:
            yield value.__code__
        if type(value) in (staticmethod, classmethod):
            pending.append(value.__func__)
        elif not issubclass(type(value), type):
            pending.append(inspect.getattr_static(value, "__wrapped__", None))
        elif vars(value).get("__module__") == namespace.get("__name__"):
            pending += vars(value).values()


def _process_start() -> float:
    """A module may have been imported and edited before the recording began. Only Linux tells how long before."""
    with suppress(OSError, ValueError, IndexError, AttributeError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19]) + 1
        return time.time() - max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0)
    return time.time()


def _shown(path: str) -> str:
    """A notebook's cell goes by the name that tracebacks give it."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(path)
    return " ".join(name) if name else path
