"""What a recording tells the processes that are started under it, and how that reaches them."""

import base64
import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from opscope.capture.options import Options
from opscope.capture.patches import Function, patch
from opscope.capture.watches import Watch
from opscope.recording.files import read_regular
from opscope.recording.layout import JSON_BYTES, is_left, leave_mark
from opscope.runner import startup

_SITE = str(Path(__file__).with_name("site"))
_SUPERVISED = ".supervised-"
_LIBRARIES = ("wrapt", "numpy", "pyarrow", "google_crc32c")  # all that a recorded process imports


@dataclass(frozen=True)
class Launch:
    folder: Path
    options: Options
    is_run: bool  # from `opscope run`, and not from a block
    supervisor: str | None = None  # the mark of the process that will give the answer
    rank_taken: list[int] | None = None  # the rank and size that a child's variables only inherit

    @classmethod
    def unpack(cls, packed: str) -> "Launch":
        given = startup.unpack(packed)
        options = given["options"]
        options |= {"watch": tuple(Watch(**watch) for watch in options["watch"]), "breaks": tuple(options["breaks"])}
        given |= {"folder": Path(given["folder"]), "options": Options(**options)}
        return cls(**{name: given[name] for name in cls.__dataclass_fields__})

    def packed(self) -> str:
        """Fit for any shell, since a launcher may pass the variable on through ssh."""
        text = json.dumps(_lender() | asdict(self) | {"folder": str(self.folder)})
        return base64.urlsafe_b64encode(text.encode()).decode()

    @property
    def is_supervised(self) -> bool:
        return self.supervisor is not None and is_left(self.folder / self.supervisor)


@functools.cache
def _lender() -> dict[str, Any]:
    """Where a Python that lacks opscope's libraries can borrow them."""
    if startup.this.python != sys.executable:  # this one may be a borrower itself
        return startup.unpack(startup.this.launch)
    found = {name: spec.origin for name in _LIBRARIES if (spec := PathFinder.find_spec(name)) and spec.origin}
    folders = {name: str(Path(origin).parent.parent) for name, origin in found.items()}
    return {"python": sys.executable, "prefix": sys.prefix, "abi": sys.implementation.cache_tag, "libraries": folders}


def with_launch(environment: Mapping[str, str], packed: str) -> dict[str, str]:
    paths = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path != _SITE]
    search_path = os.pathsep.join([_SITE, *paths] if any(paths) else [_SITE])
    return {**environment, startup.VARIABLE: packed, "PYTHONPATH": search_path}


def export(launch: Launch, undo: ExitStack) -> None:
    """Have the children of this process join `launch`, until `undo` is closed. `os.environ` does not show it."""
    undo.callback(_put, startup.this.launch, os.getpid())
    _put(launch.packed(), os.getpid())
    startup.watch()
    patch(undo, subprocess.Popen, "__init__", _open_process)


def _put(packed: str, pid: int) -> None:
    if pid == os.getpid():
        startup.this.launch = packed
        environment = with_launch(os.environ, packed) if packed else os.environ
        for name in (startup.VARIABLE, "PYTHONPATH"):
            os.putenv(name, environment[name]) if name in environment else os.unsetenv(name)
        if not packed:
            startup.leave_workers_alone()


def _open_process(open_process: Function, /, *args: Any, **named: Any) -> None:
    """An empty variable keeps a child out of the recording."""
    given = named.get("env")
    if given is not None and given.get(startup.VARIABLE) != "" and startup.this.launch:
        named["env"] = with_launch(given, startup.this.launch)
    open_process(*args, **named)


@contextmanager
def supervising(folder: Path) -> Iterator[str]:
    """Leaves a mark for as long as this process will answer for its children, and gives its name."""
    mark, pid = folder / f"{_SUPERVISED}{os.urandom(4).hex()}", os.getpid()
    leave_mark(mark)
    try:
        yield mark.name
    finally:
        if pid == os.getpid():
            with suppress(OSError):
                mark.unlink()


def is_supervised(folder: Path) -> bool:
    return any(folder.glob(f"{_SUPERVISED}*"))


def take_refusals(folder: Path) -> list[str]:
    """What the processes say that imported a framework, and could not load opscope."""
    texts = []
    for mark in folder.glob(f"{startup.UNHOOKED}*"):
        with suppress(OSError):
            texts.append(read_regular(mark, JSON_BYTES).decode(errors="replace"))
            mark.unlink()
    return list(dict.fromkeys(texts))
