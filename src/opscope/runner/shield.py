"""Keeps a retried program from changing the files that were there before it: it gets copies to write to."""

import builtins
import functools
import os
import shutil
import stat
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from opscope.capture.patches import Function, after_import, patch

_WRITING = os.O_WRONLY | os.O_RDWR
# Writers in C++ or Rust, which do not go through `open`: the module, the function, and the name and place of its path.
_NATIVE_WRITERS = [
    ("torch", "save", "f", 1),
    ("torch.jit", "save", "f", 1),
    ("safetensors", "serialize_file", "filename", 1),
    ("safetensors.torch", "save_file", "filename", 1),
]


class Shield:
    """`scratch` takes the copies. Files in the `own` folder, and those that the program makes, are left alone."""

    def __init__(self, scratch: Path, own: Path) -> None:
        self._scratch, self._own = scratch, tuple(os.path.join(os.path.realpath(each), "") for each in (scratch, own))
        self._copies: dict[str, str] = {}
        self._made: set[str] = set()
        self._removed: set[str] = set()

    def install(self, undo: ExitStack) -> None:
        patch(undo, builtins, "open", self._open)
        patch(undo, os, "open", self._open_descriptor)
        patch(undo, os, "mkdir", self._make_folder)
        patch(undo, shutil, "rmtree", self._remove)
        for name in ("remove", "unlink", "rmdir", "truncate"):
            patch(undo, os, name, self._remove)
        for name in ("rename", "replace"):
            patch(undo, os, name, self._rename)
        for module, name, keyword, position in _NATIVE_WRITERS:
            after_import(undo, module, functools.partial(self._hook_writer, undo, name, keyword, position))

    def _hook_writer(self, undo: ExitStack, name: str, keyword: str, position: int, module: ModuleType) -> None:
        def write(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if keyword in kwargs:
                kwargs[keyword] = self._for_writing(kwargs[keyword], keeps=False)
            elif len(args) > position:
                args = (*args[:position], self._for_writing(args[position], keeps=False), *args[position + 1 :])
            return original(*args, **kwargs)

        if hasattr(module, name):
            patch(undo, module, name, write)

    def _open(self, open_file: Function, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = not set(mode).isdisjoint("wa+")
        file = self._for_writing(file, keeps="w" not in mode) if writes else self._for_reading(file, "x" in mode)
        return open_file(file, mode, *args, **kwargs)

    def _open_descriptor(self, open_file: Function, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            writes = flags & _WRITING and not flags & os.O_EXCL
            keeps = not flags & os.O_TRUNC
            path = self._for_writing(path, keeps=keeps) if writes else self._for_reading(path, bool(flags & os.O_EXCL))
        return open_file(path, flags, *args, **kwargs)

    def _make_folder(self, make: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        if (real := _real(path)) not in self._removed:
            make(path, *args, **kwargs)
            self._made.add(real)

    def _remove(self, remove: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is None and self._is_old(real := _real(path)):
            self._removed.add(real)
        else:
            remove(path, *args, **kwargs)

    def _rename(self, rename: Function, /, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = self._for_reading(src, False), self._for_writing(dst, keeps=False)
        if self._is_old(_real(source)):
            (shutil.copytree if os.path.isdir(source) else shutil.copyfile)(source, target)
        elif target is dst:
            rename(source, dst, **kwargs)
        else:  # which may be on another file system
            try:
                rename(source, target)
            except OSError:
                (shutil.copytree if os.path.isdir(source) else shutil.copyfile)(source, target)

    def _for_reading(self, path: Any, is_new: bool) -> Any:
        if is_new and _real(path) and not os.path.lexists(path):
            self._made.add(_real(path))
        return self._copies.get(_real(path), path) if self._copies else path

    def _for_writing(self, path: Any, *, keeps: bool) -> Any:
        real = _real(path)
        if real not in self._copies and self._is_old(real):
            copy = str(self._scratch / f"{len(self._copies)}-{os.path.basename(real)}")
            self._copies[real] = shutil.copyfile(real, copy) if keeps else copy
        elif real and not os.path.lexists(real):
            self._made.add(real)
        return self._copies.get(real, path)

    def _is_old(self, real: str) -> bool:
        """An empty file has nothing to lose, and may be a lock."""
        with suppress(OSError, ValueError):
            status, is_made = os.stat(real), not self._made.isdisjoint([real, *map(str, Path(real).parents)])
            is_worth_keeping = stat.S_ISDIR(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size > 0)
            return is_worth_keeping and not is_made and not os.path.join(real, "").startswith(self._own)
        return False


def _real(path: Any) -> str:
    """Empty for a descriptor or a stream."""
    return os.path.realpath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else ""
