"""Compiles the device against the installed PyTorch, once for each state of its sources."""

import fcntl
import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opscope-tests", "simdevice")
_TORCH = Path(torch.__file__).parent
_FLAGS = [
    "-std=c++20", "-fPIC", "-w", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    f"-I{_TORCH}/include", f"-I{sysconfig.get_path('include')}",
]  # fmt: skip


def library() -> Path:
    _CACHE.mkdir(parents=True, exist_ok=True)
    with open(_CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # or each of pytest's workers would compile it
        return _linked()


def _linked() -> Path:
    objects = [_made(source.read_text(), ".o", ["-c", source]) for source in sorted(_HERE.glob("*.cpp"))]
    links = [f"-L{_TORCH}/lib", f"-Wl,-rpath,{_TORCH}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    return _made(" ".join(path.name for path in objects), ".so", ["-shared", *objects, *links])


def _made(content: str, suffix: str, arguments: list) -> Path:
    path = _CACHE / (hashlib.sha256((torch.__version__ + str(_TORCH) + content).encode()).hexdigest()[:16] + suffix)
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        subprocess.run([os.environ.get("CXX", "g++"), *_FLAGS, *arguments, "-o", draft], check=True)
        draft.replace(path)
    return path
