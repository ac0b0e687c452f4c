"""The start-up hook, by which a process joins the recording of the one that started it.

Every Python process under a recorded program or command runs `arm`, through `opscope.pth` or the
`sitecustomize` in `site/`. Most run no model, so this loads nothing until a framework is imported. It suits Python 3.8.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType
    from typing import Any

    from opscope.runner.child import Child

# To its other hosts, deepspeed passes on only the variables with this prefix and a few others.
VARIABLE = "PYTHON_OPSCOPE_LAUNCH"
PEER_OF = "PYTHON_OPSCOPE_JOB"  # given to a rank that another rank starts
FRAMEWORKS = ("torch", "jax", "tensorflow")
UNHOOKED = ".unhooked-"  # begins the name of a mark that says why a process could not be recorded
_OLDEST = 0x030B0000
_LOADERS = ("torch.utils.data.", "torchdata.")


class Process:
    """What is known of this process."""

    def __init__(self) -> None:
        self.launch = ""  # packed; empty if no recording is to be joined
        self.child: Child | None = None
        self.is_worker = False  # made by fork or multiprocessing
        self.is_held = False  # a data loader's worker, or one that has yet to learn what it is
        self.caller: FrameType | None = None  # of the function that multiprocessing started it for
        self.python = sys.executable  # one in which opscope is installed
        self.refusal = ""  # why it cannot be recorded
        self.job = ""  # of the rank that started it as its peer
        self.manifest: int | None = None
        self.is_watching = False
        self.patched_start: Any = None


this = Process()


def arm() -> None:
    if not this.is_watching:
        this.launch, this.is_worker = os.environ[VARIABLE], "--multiprocessing-fork" in sys.argv
        # It imports the program's main module again before it comes to `_run_worker`.
        this.is_held = any(word.startswith("from multiprocessing.") for word in getattr(sys, "orig_argv", ()))
        this.job = os.environ.pop(PEER_OF, "")
        watch()
        if this.job:  # which may be stopped before this process has made its imports
            _show_that_it_was_reached()
            begin()


def watch() -> None:
    """From now on, and whenever there is a launch, begin to record as a framework is imported."""
    _watch_workers()
    if not this.is_watching:
        this.is_watching = True
        sys.meta_path.insert(0, _Tripwire())
        atexit.register(_at_exit)  # before the program's own, so that it runs after them
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_forked)


def unpack(packed: str) -> dict[str, Any]:
    import base64
    import json

    return dict(json.loads(base64.urlsafe_b64decode(packed)))


def begin() -> None:
    """Join the recording, if there is one, and this process has yet to."""
    if not this.launch or this.child or this.is_held or this.refusal:
        return
    try:
        _borrow_libraries(unpack(this.launch))
        from opscope.runner.child import join

        this.child = join(this)
    except Exception as error:
        this.refusal = f"{type(error).__name__}: {error}" if sys.hexversion >= _OLDEST else "it is too old"


def begin_if_imported() -> None:
    if any(framework in sys.modules for framework in FRAMEWORKS):
        begin()


class _Tripwire:
    """A finder that finds nothing itself."""

    def __init__(self) -> None:
        self._is_finding = self._has_told = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if not this.launch or self._is_finding:
            return None
        if package == "multiprocessing":
            _watch_workers()
        elif package in FRAMEWORKS and this.refusal and package != name and not self._has_told:
            self._has_told = True  # only now, as a program may look for a framework and not import it
            _tell_of_refusal(package)
        elif name in FRAMEWORKS and not (this.child or name in sys.modules):
            from importlib.util import find_spec

            self._is_finding = True
            try:
                _show_that_it_was_reached()
                begin()
                return find_spec(name)  # anew, through the finder that the recording may just have added
            finally:
                self._is_finding = False
        return None


class _Lender:
    """Finds the libraries that opscope needs, if this Python lacks them, in the one that runs the command."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def _borrow_libraries(launch: dict[str, Any]) -> None:
    if launch["prefix"] != sys.prefix and os.path.exists(launch["python"]):
        this.python = launch["python"]
        if launch["abi"] == sys.implementation.cache_tag:
            sys.meta_path.append(_Lender(launch["libraries"]))


def _show_that_it_was_reached() -> None:
    """To the process that runs the command, which looks at the files that its descendants have open."""
    from contextlib import suppress

    with suppress(OSError, ValueError, KeyError):
        if this.manifest is None and os.environ.get(VARIABLE):
            this.manifest = os.open(os.path.join(unpack(this.launch)["folder"], "opscope.json"), os.O_RDONLY)


def _tell_of_refusal(framework: str) -> None:
    remedy = "install opscope there" if sys.hexversion >= _OLDEST else "use Python 3.11 or later"
    text = f"{framework} ran in {sys.executable}, which cannot load opscope ({this.refusal}); {remedy}"
    try:
        launch = unpack(this.launch)
        os.stat(os.path.join(launch["folder"], launch["supervisor"]))  # or nobody would read the mark
        path = os.path.join(launch["folder"], UNHOOKED + os.urandom(4).hex())
        with open(path, "x", encoding="utf-8", errors="replace") as mark:
            mark.write(text)
    except (OSError, ValueError, KeyError, TypeError):
        print(f"opscope: {text}", file=sys.stderr)


def _forked() -> None:
    this.child, this.is_worker, this.job = None, True, ""


def _at_exit() -> None:
    if this.child:
        this.child.finish(last_failure())


def last_failure() -> BaseException | None:
    """As Python exits, the exception that the program ended in."""
    return getattr(sys, "last_value", None)


def _watch_workers() -> None:
    """multiprocessing is never imported for this: it would take note of `__main__`, which may not be the program's."""
    kind = getattr(sys.modules.get("multiprocessing.process"), "BaseProcess", None)
    if kind is None or this.patched_start:
        return
    import functools

    original = kind.start

    @functools.wraps(original)
    def start(self: Any) -> None:
        if not this.launch or "run" in vars(self):
            return original(self)  # type: ignore[no-any-return]
        # The launch travels with the process, as a fork server has the environment of an earlier time.
        self.run = functools.partial(_run_worker, this.launch, self)
        try:
            original(self)
        finally:
            del self.run

    kind.start = this.patched_start = start


def leave_workers_alone() -> None:
    kind = getattr(sys.modules.get("multiprocessing.process"), "BaseProcess", None)
    if kind and kind.start is this.patched_start:
        kind.start, this.patched_start = this.patched_start.__wrapped__, None


def _run_worker(launch: str, process: Any) -> None:
    home = getattr(getattr(process, "_target", None), "__module__", None) or ""
    # What a data loader's worker makes is input.
    this.is_worker, this.is_held, this.caller = True, home.startswith(_LOADERS), sys._getframe()
    this.launch = launch
    watch()
    begin_if_imported()
    with LastCall():
        type(process).run(process)


class LastCall:
    """Around the function that a worker was started for, whose ending is the worker's."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if this.child:
            this.child.function_ended(error)
