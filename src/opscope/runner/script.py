"""Loads a script, a folder or a module as `__main__`, the way that Python itself does."""

import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import shutil
import sys
from dataclasses import dataclass
from types import CodeType, ModuleType

from opscope.recording.errors import OpscopeError


@dataclass(frozen=True)
class Program:
    target: str
    arguments: list[str]
    is_module: bool

    @property
    def command(self) -> list[str]:
        return [*(["-m"] if self.is_module else []), self.target, *self.arguments]

    @property
    def is_for_python(self) -> bool:
        """It is no command, and Python would run it."""
        is_script = self.target.endswith((".py", ".pyz")) or os.path.isdir(self.target)
        return self.is_module or (is_script and not shutil.which(self.target))

    def check(self) -> None:
        """Refuse what plainly cannot run, before a recording is made for it. Imports none of the user's code."""
        if self.is_module:
            package = self.target.partition(".")[0]
            finders = (finder for finder in sys.meta_path if finder is not importlib.machinery.PathFinder)
            in_path = importlib.machinery.PathFinder.find_spec(package, [os.getcwd(), *sys.path])
            if not package or not (in_path or any(finder.find_spec(package, None) for finder in finders)):
                raise OpscopeError(f"no module named {self.target!r}")
        elif not os.path.exists(self.target) and shutil.which(self.target):
            raise OpscopeError(f"{self.target} is no script; for a command, write opscope run -- {self.target} ...")
        elif not os.access(self.target, os.R_OK):
            problem = "cannot be read" if os.path.exists(self.target) else "does not exist"
            raise OpscopeError(f"the script {self.target} {problem}")

    def load(self) -> tuple[CodeType, ModuleType]:
        """Set up `sys.argv`, `sys.path[0]` and a new `__main__`, and return the code to run in it."""
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, **({"__annotations__": {}} if sys.version_info < (3, 14) else {}))
        sys.argv = ["-m" if self.is_module else self.target, *self.arguments]
        path = os.path.abspath(self.target)
        is_archive = not self.is_module and pkgutil.get_importer(path) is not None
        if not sys.flags.safe_path:
            del sys.path[0]
        if is_archive or not sys.flags.safe_path:
            folder = os.getcwd() if self.is_module else path if is_archive else os.path.dirname(os.path.realpath(path))
            sys.path.insert(0, folder)
        if self.is_module or is_archive:
            sys.modules.pop("__main__")
            name = self.target if self.is_module else "__main__"
            _, spec, code = runpy._get_module_details(name, OpscopeError)  # type: ignore[attr-defined]
            vars(main).update(__file__=spec.origin, __cached__=getattr(spec, "cached", None), __loader__=spec.loader)
            vars(main).update(__package__=spec.parent, __spec__=spec)
            sys.argv[0] = spec.origin if self.is_module else self.target
        else:
            with io.open_code(path) as file:
                code = compile(file.read(), path, "exec", dont_inherit=True)
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        if sys.version_info >= (3, 15):
            del vars(main)["__cached__"]
        sys.modules["__main__"] = main
        return code, main
