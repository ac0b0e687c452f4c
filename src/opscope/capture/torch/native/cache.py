"""Builds the native tap on first use, once for each PyTorch build, Python and state of its sources, and loads it."""

import functools
import hashlib
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from opscope.capture.failures import in_one_line, pass_on_signal

CHOICE, RETRY = "OPSCOPE_TAP", "OPSCOPE_RETRY_BUILD"
_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_MODULE = "opscope_tap"
_COMPILERS = ("c++", "g++", "clang++")

Say = Callable[[str], None]


class Unavailable(Exception):
    """The message says why."""


def load(say: Say) -> Any:
    """The extension, or None if the Python tap was asked for."""
    if _choice() not in ("", "native", "python"):
        raise Unavailable(f"{CHOICE} is neither native nor python")
    try:
        return None if is_declined() else _imported(_built(say))
    except (OSError, ImportError, RuntimeError, ValueError) as error:
        pass_on_signal(error)
        raise Unavailable(in_one_line(error)) from None


def is_declined() -> bool:
    return _choice() == "python"


def _choice() -> str:
    return os.environ.get(CHOICE, "").strip().lower()


def _built(say: Say) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opscope")
    library = folder / f"tap-{_fingerprint()}.so"
    if not library.exists():
        compiler = _compiler()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with _alone(library.with_suffix(".lock"), say):
            if not library.exists():
                _build(compiler, library, say)
    if library.stat().st_uid not in (os.geteuid(), 0):
        raise Unavailable(f"{library} is another user's")
    return library


@functools.cache
def _imported(library: Path) -> Any:
    spec = importlib.util.spec_from_file_location(_MODULE, library)
    assert spec is not None and spec.loader is not None
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    extension.register_kernels()
    return extension


def _fingerprint() -> str:
    """Not of any path, so that environments with the same packages share a build."""
    sources = [path.read_text("utf-8") for path in sorted(_HERE.iterdir()) if path.suffix in (".h", ".c", ".cpp")]
    libraries = [(path.name, path.stat().st_size) for path in sorted(_TORCH.glob("lib/lib[ct]*"))]
    build = torch.__version__, torch.version.git_version, libraries, _flags()
    python = sys.hexversion, sysconfig.get_config_var("SOABI"), sysconfig.get_platform()
    return hashlib.sha256(repr((sources, build, python, _c_library())).encode()).hexdigest()[:20]


def _c_library() -> str | None:
    """A home folder may be shared by hosts and containers whose systems differ."""
    return os.confstr("CS_GNU_LIBC_VERSION") if "CS_GNU_LIBC_VERSION" in os.confstr_names else None


def _flags() -> list[str]:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    own = ["-O2", "-ftree-vectorize", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-pipe", "-w", "-DNDEBUG", abi]
    return [*own, *shlex.split(os.environ.get("OPSCOPE_CXXFLAGS", ""))]


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [[name] for name in _COMPILERS]:
        if shutil.which(command[0]):
            break
    else:
        raise Unavailable(f"the compiler {named[0]} was not found" if named else "there is no C++ compiler")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise Unavailable("Python's headers are not installed")
    return command


@contextmanager
def _alone(lock: Path, say: Say) -> Iterator[None]:
    """The system releases the lock, however its holder ends."""
    import fcntl

    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another process to build the native tap.")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _build(compiler: list[str], library: Path, say: Say) -> None:
    """A failure is remembered for its compiler, or each rank and each run would wait for it again."""
    log, title = library.with_suffix(".log"), f"{shutil.which(compiler[0])} {shlex.join(compiler[1:])}\n"
    failure = Unavailable(f"its build failed, as {log} shows, and `opscope doctor` tries again")
    if log.exists() and log.read_text("utf-8").startswith(title) and not os.environ.get(RETRY):
        raise failure
    say(f"building the native tap for PyTorch {torch.__version__}. This takes about a minute, once.")
    started, job = time.monotonic(), {"library": str(library), "commands": _commands(compiler)}
    # A session of its own, so that it outlives a kill of ours for long enough to tidy up.
    with subprocess.Popen(
        [sys.executable, "-I", "-S", _HERE / "build.py", json.dumps(job)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as builder:
        assert builder.stdout is not None
        output = builder.stdout.read().decode(errors="replace")
    if not library.exists():
        log.write_text(title + output, "utf-8")
        raise failure
    log.unlink(missing_ok=True)
    say(f"built the native tap in {time.monotonic() - started:.0f} s.")


def _commands(compiler: list[str]) -> list[list[str]]:
    """The last tries the library, since one that does not suit this PyTorch may crash the process that loads it."""
    python, include = sysconfig.get_path("include"), _TORCH / "include"
    # conda keeps PyTorch's headers, and pybind11's, in the environment's own folder.
    folders = [
        f"-I{include}",
        f"-I{include / 'torch/csrc/api/include'}",
        f"-I{python}",
        f"-idirafter{Path(python).parent}",
    ]
    links = [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    sources = [str(_HERE / "module.cpp"), "frames.o", "-o", f"{_MODULE}.so"]
    trial = (
        f"import sys; sys.path[:] = {['.', *map(os.path.abspath, sys.path)]}; import torch, {_MODULE} as tap;"
        "assert tap.is_running(sys._getframe().f_code) and tap.summary_of(torch.arange(3.0)) == (0, 0, 0, 0, 2)"
    )
    return [
        [*compiler, "-x", "c", *_flags(), f"-I{python}", "-c", str(_HERE / "frames.c"), "-o", "frames.o"],
        [*compiler, "-std=c++2a", *_flags(), *folders, "-shared", *sources, *links],
        [sys.executable, "-S", "-B", "-c", trial],
    ]
