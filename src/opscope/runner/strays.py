"""Finds the processes under a command that use a framework, and that the start-up hook never reached. Linux only."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from opscope.recording.layout import MANIFEST
from opscope.runner.startup import VARIABLE

_LIBRARIES = {b"/libtorch_python.so": "torch", b"/jaxlib/": "jax", b"/libtensorflow_framework.so": "tensorflow"}


class Strays:
    """A process that the hook has reached holds the recording's manifest open, from before its framework is loaded."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._settled: set[psutil.Process] = set()
        self._suspected: set[psutil.Process] = set()

    def look(self) -> None:
        """It takes two looks, since one that is about to run another program has closed its files."""
        running = set(psutil.Process().children(recursive=True))
        suspected, self._suspected, self._settled = self._suspected, set(), self._settled & running
        for process in running - self._settled:
            with suppress(psutil.Error, OSError):
                if not (framework := _framework_in(process)):
                    continue
                if _is_reached(process) or process.environ().get(VARIABLE) == "":
                    self._settled.add(process)
                elif process in suspected:
                    self._settled.add(process)
                    self.texts.append(_advice(framework, process))
                else:
                    self._suspected.add(process)


def _framework_in(process: psutil.Process) -> str | None:
    mapped = Path(f"/proc/{process.pid}/maps").read_bytes()  # psutil would measure each mapping too
    return next((framework for library, framework in _LIBRARIES.items() if library in mapped), None)


def _is_reached(process: psutil.Process) -> bool:
    return any(os.path.basename(file.path) == MANIFEST for file in process.open_files())


def _advice(framework: str, process: psutil.Process) -> str:
    python = "".join(process.cmdline()[:1])
    if VARIABLE in process.environ():
        return f"{framework} ran in {python}, which lacks opscope, with PYTHONPATH replaced; install opscope there"
    return f"{framework} ran in {python} without the variable {VARIABLE}; pass it on, or put opscope run inside"
