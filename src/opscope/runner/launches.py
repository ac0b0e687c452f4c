"""Records the ranks that the program starts itself, each into its own part of the same recording."""

import ast
import base64
import functools
import linecache
import os
import pickle
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from opscope.capture.children import FRAMEWORKS
from opscope.capture.membership import Membership, membership
from opscope.capture.options import Options
from opscope.capture.patches import patch
from opscope.capture.session import Session
from opscope.capture.syntax import parse
from opscope.formats.owners import owner_of
from opscope.recording.layout import parts_in
from opscope.recording.vocabulary import GapId, Owner
from opscope.runner.answer import python_running

Function = Callable[..., Any]

_PLAIN_FLAG = re.compile(r"-[bBdEOPqsuv]+")


@dataclass(frozen=True)
class Launch:
    """What a new process needs in order to join the recording."""

    folder: Path
    options: Options
    command: list[str]
    first_attempt: int
    parent: Path  # the part of the process that starts it
    prints_verdict: bool = False  # the process that started it is a rank too, and so cannot answer for all


class Launches:
    """`became_rank` is called if the program turns out to be one of the ranks that it starts, as under Lightning."""

    def __init__(self, session: Session, became_rank: Callable[[], None]) -> None:
        self._session, self._became_rank = session, became_rank
        self._launch = Launch(
            session.folder, session.options, session.facts["command"], session.attempt + 1, session.part
        )
        self._is_spawning = False
        self.undo = ExitStack()
        patch(self.undo, subprocess.Popen, "__init__", self._open_process)
        self._has_framework = False
        for framework in FRAMEWORKS:
            wrapt.register_post_import_hook(self._framework_imported, framework)

    def _framework_imported(self, framework: ModuleType) -> None:
        # Not sooner: as it is imported, it takes note of `__main__`, which must be the program's by then.
        import multiprocessing.process

        if self._session.is_open and framework.__name__ == "torch":
            patch(self.undo, framework.multiprocessing, "start_processes", self._start_processes)
        if self._session.is_open and not self._has_framework:
            self._has_framework = True
            patch(self.undo, multiprocessing.process.BaseProcess, "start", self._start_process)

    def _start_processes(
        self, start: Function, fn: Function, args: Any = (), nprocs: int = 1, *rest: Any, **named: Any
    ) -> Any:
        from opscope.runner.ranks import run_spawned

        if not self._session.is_open:  # as in a forked rank
            return start(fn, args, nprocs, *rest, **named)
        launch = replace(
            self._launch, first_attempt=max(attempt for attempt, _, _ in parts_in(self._session.folder)) + 1
        )
        self._session.note_launch()
        self._is_spawning = True
        try:
            return start(functools.partial(run_spawned, launch, nprocs, fn), args, nprocs, *rest, **named)
        finally:
            self._is_spawning = False

    def _start_process(self, start: Function, process: Any) -> None:
        """Most processes are no ranks, such as a data loader's. One shows that it is by joining a process group."""
        from opscope.runner.ranks import run_if_rank

        if not self._session.is_open or self._is_spawning or "run" in vars(process):
            return start(process)  # type: ignore[no-any-return]
        process.run = functools.partial(run_if_rank, self._launch, process)
        try:
            start(process)
        finally:
            del process.run

    def _open_process(self, open_process: Function, popen: Any, /, args: Any, *rest: Any, **named: Any) -> None:
        theirs = membership(named.get("env") or os.environ) if self._session.is_open else None
        if theirs and (at := _start_of_program(args)):
            own, launch = membership(os.environ), self._launch
            if own and own.rank == 0 and theirs.rank:
                self._session.facts["world_size"] = own.world_size
                self._became_rank()
                launch = replace(launch, first_attempt=self._session.attempt, prints_verdict=True)
            elif "world_size" in self._session.facts:  # some other program, which has inherited this rank's variables
                return open_process(popen, args, *rest, **named)  # type: ignore[no-any-return]
            else:
                self._session.note_launch()
            packed = base64.b64encode(pickle.dumps((launch, theirs._replace(first_attempt=launch.first_attempt))))
            args = [*args[:at], *python_running("opscope.runner.ranks"), packed.decode(), *args[at:]]
        elif self._session.is_open and (script := _model_script(args)):
            text = f"the program started {script}, which may have run a model, unrecorded"
            self._session.gap(GapId.UNRECORDED_PROCESS, text, hides_harm=True)
        open_process(popen, args, *rest, **named)


def unpack(packed: str) -> tuple[Launch, Membership]:
    launch, member = pickle.loads(base64.b64decode(packed))
    return launch, member


def _model_script(command: Any) -> str | None:
    """The script that `command` has this very Python run, if it is the user's and imports a framework."""
    script = os.fsdecode(command[at]) if (at := _start_of_program(command)) else ""
    if not os.path.isfile(script) or owner_of(os.path.abspath(script)) != Owner.USER:
        return None
    nodes = list(ast.walk(parse("".join(linecache.getlines(script))).root))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return script if any(module.partition(".")[0] in FRAMEWORKS for module in modules) else None


def _start_of_program(command: Any) -> int | None:
    """Where the script or `-m` is, if `command` has this very Python run one, and not already under opscope."""
    if not isinstance(command, list | tuple) or len(command) < 2:
        return None
    python, *words = map(os.fsdecode, command)
    found = Path(shutil.which(python) or python).absolute()
    if found.parent != Path(sys.executable).parent or not found.name.startswith("python"):
        return None
    at = next((at for at, word in enumerate(words) if not _PLAIN_FLAG.fullmatch(word)), 0)
    is_module = words[at] == "-m" and words[at + 1 : at + 2] not in ([], ["opscope"])
    return at + 1 if is_module or not words[at].startswith("-") else None
