"""`opscope doctor`: runs a known fault on each installed framework and device, in both modes."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from opscope.capture.membership import without_membership
from opscope.capture.stop import FAULT, UNKNOWN
from opscope.recording.layout import ANSWER_JSON, PROCESS, parts_in, read_json
from opscope.recording.printable import printable
from opscope.recording.version import __version__
from opscope.recording.vocabulary import GapId
from opscope.runner.answer import start_opscope
from opscope.runner.startup import FRAMEWORKS

_TRIALS = Path(__file__).with_name("trials")
_LIBRARIES = ("numpy", "pyarrow", "duckdb", "wrapt")
_MARKER, _STEP = "# the fault", 2
_ABOUT = "trial:"  # begins the line on which a trial gives its framework's release, and then its other devices
_MOST_SECONDS = 600
# A job may be using the device.
_FRUGAL = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_WORKS = "ok"


class Row(NamedTuple):
    framework: str
    release: str
    device: str
    mode: str
    result: str

    def __str__(self) -> str:
        return printable("| {:10} | {:14} | {:8} | {:5} | {} |".format(*self))


def examine() -> int:
    """Prints a table in Markdown, a row at a time."""
    libraries = ", ".join(f"{name} {_release_of(name)}" for name in _LIBRARIES)
    print(f"opscope {__version__}, Python {platform.python_version()}, {platform.platform()}\n{libraries}", flush=True)
    if find_spec("torch"):
        _prepare_tap()
    print()
    print(Row(*map(str.capitalize, Row._fields)), Row(*("-" * width for width in (10, 14, 8, 5, 6))), sep="\n")
    results = []
    for framework in FRAMEWORKS:
        if find_spec(framework) is None:
            print(Row(framework, "", "", "", "not installed"))
            continue
        for row in _trials_of(framework):
            print(row, flush=True)
            results.append(row.result)
    if not results:
        print(f"\nInstall opscope in the environment that you train in: {sys.prefix} has no framework.")
    return 0 if results and set(results) == {_WORKS} else UNKNOWN


def _release_of(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "is missing"


def _prepare_tap() -> None:
    """If PyTorch cannot be hooked this says nothing, since the trials will."""
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with start_opscope([], "opscope.runner.torch_tap", env=without_membership(os.environ), **streams) as builder:
        for line in builder.stdout or ():
            print(printable(line.decode(errors="replace").rstrip()), flush=True)


def _trials_of(framework: str) -> Iterator[Row]:
    devices = ["cpu"]
    for device in devices:
        for mode in ("trace", "guard"):
            about, result = _try(framework, device, mode)
            devices += [other for other in about[1:] if other not in devices]
            yield Row(framework, "".join(about[:1]), device, mode, result)


def _try(framework: str, device: str, mode: str) -> tuple[list[str], str]:
    with tempfile.TemporaryDirectory(prefix="opscope-") as scratch:
        # A copy, since opscope would not blame a line of its own.
        script = Path(shutil.copy(_TRIALS / f"{framework}_trial.py", scratch))
        folder = Path(scratch, "recording")
        words = ["run", "--mode", mode, "-o", str(folder), str(script), device]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with start_opscope(words, env=without_membership(os.environ) | _FRUGAL, **streams) as trial:
            try:
                printed, errors = (data.decode(errors="replace") for data in trial.communicate(timeout=_MOST_SECONDS))
            except subprocess.TimeoutExpired:
                trial.kill()
                return [], f"FAILED: it did not end in {_MOST_SECONDS} seconds"
        about = next((line.split()[1:] for line in printed.splitlines() if line.startswith(_ABOUT)), [])
        line = next(at for at, text in enumerate(script.read_text().splitlines(), 1) if text.endswith(_MARKER))
        return about, _judge(folder, line, trial.returncode, errors).replace("|", "/")


def _judge(folder: Path, line: int, status: int, errors: str) -> str:
    answer = read_json(folder / ANSWER_JSON) or {}
    origin: dict[str, Any] = answer.get("origin") or {}
    facts = next((read_json(part / PROCESS) for _, _, part in parts_in(folder)), None) or {}
    if status == FAULT and (origin.get("line"), origin.get("step")) == (line, _STEP):
        lacks = [gap["text"] for gap in facts.get("gaps", ()) if gap["id"] == GapId.MISSING_FEATURE]
        return f"in part: {'; '.join(lacks)}" if lacks else _WORKS
    if origin:
        return f"FAILED: it named line {origin['line']} at step {origin['step']}, for line {line} at step {_STEP}"
    last_words = [f"exit status {status}", *errors.strip().splitlines()][-1]
    unhooked = [gap["text"].rpartition(";")[0] for gap in facts.get("gaps", ()) if gap["id"] == GapId.NOT_HOOKED]
    return f"FAILED: {next(filter(None, [*unhooked, facts.get('error'), answer.get('summary'), last_words]))}"
