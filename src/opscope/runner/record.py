"""`opscope.record()` and its companions, for a script or a notebook that records part of itself."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any

from opscope.capture.allowance import allowance
from opscope.capture.membership import membership
from opscope.capture.observers import Callbacks
from opscope.capture.options import Options, Steps
from opscope.capture.session import Session, warn
from opscope.capture.watches import Watches
from opscope.recording.records import OpInfo, TensorInfo
from opscope.runner import startup
from opscope.runner.block import Block
from opscope.runner.launch import Launch


class Fault(Exception):
    """A NaN or Inf did harm in a `record` block. The message is the answer of `why`, and `path` the recording."""

    __module__ = "opscope"

    def __init__(self, answer: str, path: Path) -> None:
        super().__init__(answer, path)
        self.path = path

    def __str__(self) -> str:
        return str(self.args[0])


class record:
    """Record the ops of a `with` block into `dir`, by default a new folder under `./opscope-runs/`.

    The options are those of `opscope run`, in docs/recording.md. `steps` is `"A:B"`, `(A, B)` or a range, a size is
    bytes or text, and `breaks` holds the filters of `--break`. Where `run` would stop the program, the block is left
    and `Fault` is raised. Harm that does not stop it is printed to stderr at its end. Bad options, or a folder that
    cannot be used, raise `OpscopeError`. Under `opscope run`, the block only adds to that recording.

    Once the block is entered, `path` is the recording's folder, and `rewritten_graphs` fills with the GraphDefs that
    ran in the place of TensorFlow functions and sessions' graphs.

    The callbacks run between ops, or for compiled code after the call. What they do with tensors is not recorded, and
    what they raise reaches the program.

    - `on_op(op)` is called after each op, even one with no output.
    - `on_value(info, array)` gets each watched tensor as a read-only NumPy array, or None if its watch keeps no value.
    - `on_step(step)` is called when a step has ended, which shows at the first op of the next.
    """

    __module__ = "opscope"
    path: Path
    rewritten_graphs: dict[str, Any]

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        mode: str = "trace",
        detail: str = "health",
        watch: Watches = None,
        steps: Steps = None,
        keep_going: bool = False,
        max_disk: int | str = "2GB",
        max_state: int | str = "8GB",
        breaks: str | Iterable[str] | None = None,
        on_op: Callable[[OpInfo], object] | None = None,
        on_value: Callable[[TensorInfo, Any], object] | None = None,
        on_step: Callable[[int], object] | None = None,
    ) -> None:
        self._dir = dir
        self._options = Options.parse(
            mode=mode,
            detail=detail,
            watch=watch,
            steps=steps,
            keep_going=keep_going,
            max_disk=max_disk,
            breaks=breaks,
            max_state=max_state,
        )
        self._callbacks = Callbacks(on_op, on_value, on_step)
        self._block: Block | None = None

    def __enter__(self) -> "record":
        if outer := _outer_session():
            warn(f"already recording into {outer.folder}, so this opscope.record() only adds to that")
            self.path, self.rewritten_graphs = outer.folder, outer.rewritten_graphs
            return self
        self._block = block = Block(
            self._dir,
            "record",
            self._options,
            sys._getframe(1),
            member=membership(os.environ),
            callbacks=self._callbacks,
        )
        self.path, self.rewritten_graphs = block.folder, block.rewritten_graphs
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        block, self._block = self._block, None
        if block is None or not (answer := block.end(error)):
            return
        if block.was_cut_short:
            raise Fault(answer.rstrip(), block.folder) from None
        print(answer, end="", file=sys.stderr)


def _outer_session() -> Session | None:
    """A process that `opscope run` has started is recorded as a whole. One that a block has started can choose."""
    if startup.this.launch and not Session.active and Launch.unpack(startup.this.launch).is_run:
        startup.begin()
    elif startup.this.child and not Launch.unpack(startup.this.launch).is_run:
        startup.this.child.make_way()
    return Session.active


def step() -> None:
    """End the current step. From the first call on, steps are counted by these calls alone.

    It does nothing when nothing is recording, so it can stay in a script.
    """
    if session := Session.active:
        with session.lock:
            session.steps.end_by_hand()
        for adapter in session.adapters:
            adapter.step_marked()
        session.run_pending(trains=True)


@contextmanager
def allow() -> Iterator[None]:
    """Mark a `with` block whose non-finite results are intended. Nothing in it is harm, and they count as deliberate.

    It does nothing when nothing is recording, so it can stay in a script.
    """
    allowance.depth += 1
    try:
        with ExitStack() as marks:
            for mark in Session.active.allowance_marks if Session.active else ():
                marks.enter_context(mark())
            yield
    finally:
        allowance.depth -= 1
