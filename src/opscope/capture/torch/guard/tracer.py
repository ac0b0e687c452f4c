"""Trace mode's recorder, set up to trace a replay as if it were the program."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from opscope.capture.moment import Moment
from opscope.capture.session import Session
from opscope.capture.sites import Place, Site
from opscope.capture.sources import OWN_FOLDER
from opscope.capture.stacks import Stack
from opscope.capture.torch import private
from opscope.capture.torch.backups import Backups
from opscope.capture.torch.calls import Call, Output
from opscope.capture.torch.compiled.graphs import Sources
from opscope.capture.torch.guard.shadows import Current, Unreplayable
from opscope.capture.torch.guard.survey import ReplaySurvey
from opscope.capture.torch.locator import Locator, Scope
from opscope.capture.torch.memory import Memories
from opscope.capture.torch.mode import RecordingMode
from opscope.capture.torch.modules import Holder, Modules
from opscope.capture.torch.ops import Op, operands
from opscope.capture.torch.recorder import Recorder
from opscope.capture.torch.storages import has_storage
from opscope.recording.vocabulary import Cause, Kind

_UNWRITTEN = "it read memory that no op had written, such as the result of a Triton or C++ kernel"


class Enough(BaseException):
    """The replay has reached harm that stops the program."""


def as_program(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The frames beyond this one are shown on top of the taped stack."""
    return function(*args, **kwargs)


class ShadowModules(Modules):
    """During a replay, the state of a module is its shadow."""

    def __init__(self, current: Current) -> None:
        super().__init__()
        self._current = current
        self._own_leaves: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # the program's, and no shadows

    @property
    def leaf_count(self) -> int:
        return len(self._own_leaves)

    def leaf_found(self, leaf: Tensor) -> None:
        super().leaf_found(leaf)
        if not self._current.shadows and has_storage(leaf) and leaf.untyped_storage() in self.leaves:
            self._own_leaves.add(leaf.untyped_storage())

    def holders(self) -> Iterator[Holder]:
        for holder in super().holders():
            for inner in private.unwrapped(holder.tensor):
                yield holder._replace(tensor=self.standing_for(inner))

    def standing_for(self, tensor: Tensor) -> Tensor:
        return shadows.standing_for(tensor) if (shadows := self._current.shadows) else tensor

    def owner_of(self, parameter: Tensor) -> tuple[str, str] | None:
        shadows = self._current.shadows
        return super().owner_of(shadows.leaf_behind(parameter) if shadows else parameter)


class ReplayLocator(Locator):
    """`taped` is the stack of the entry being replayed."""

    taped: Stack
    behind: Site | Scope | None = None  # set while that is a gradient op
    last_place: Place | None = None

    def place(self, op: Op, frame: FrameType | None) -> Place:
        if self.behind is None:
            self.last_place = super().place(op, frame)
        else:
            key = self.taped, op, self.thread.scope, self.behind
            if key not in self._places:
                self._places[key] = self._new_place(op, self.taped, self.thread.scope, self.behind)
            self.last_place = self._places[key]
        return self.last_place

    def stack_at(self, frame: FrameType | None) -> Stack:
        if self.thread.pinned:
            return self.thread.pinned
        stacks, inner = self._session.stacks, []
        while frame is not None and frame.f_code is not as_program.__code__:
            inner.append(frame)
            frame = frame.f_back
        if frame is None and private.current_node() is None:
            return self.taped
        shown = (frame for frame in reversed(inner) if not frame.f_code.co_filename.startswith(OWN_FOLDER))
        frames = tuple(stacks.frame_in(frame.f_code, frame.f_lasti, frame.f_globals) for frame in shown)
        return stacks.of(self.taped.frames + frames)


class ReplayRecorder(Recorder):
    """Tells data from the non-finite values that were made before the tape began."""

    survey: ReplaySurvey

    def __init__(self, session: Session, modules: Modules, locator: Locator, current: Current) -> None:
        self._current = current
        super().__init__(session, modules, locator, Memories())

    def _new_survey(self, modules: Modules) -> ReplaySurvey:
        return ReplaySurvey(self._session, modules, self._memories, self._current)

    def _cause_of_untracked(self, tensor: Tensor) -> Cause:
        """Under `opscope run` all data enters by a taped op, or is written by NumPy into memory that it shares."""
        is_shared = tensor.layout is torch.strided and not tensor.untyped_storage().resizable()
        if is_shared or not self._session.is_launcher or self._session.options.first_step:
            return super()._cause_of_untracked(tensor)
        return Cause.EARLIER

    def _enter(self, call: Call, elements: Tensor, cause: Cause) -> Output:
        doubt = shadows.doubt_about(elements) if (shadows := self._current.shadows) else None
        output = super()._enter(call, elements, Cause.EARLIER if doubt else cause)
        for flow in output.memory.taint.flows if output.memory.taint and doubt else ():
            if doubt and not flow.doubt:
                flow.doubt, flow.doubt_since = doubt
            flow.is_scaled |= self.tracker.may_be_scaled(elements)
        return output


class ReplayMode(RecordingMode):
    """Refuses any op that would write to the program's own memory, or talk to another process."""

    def __init__(self, session: Session, locator: Locator, recorder: Recorder, current: Current) -> None:
        super().__init__(session, locator, recorder, Backups(session, Modules()))  # which is never turned on
        self.has_enough = False
        self._current = current

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None, run: Any = None) -> Any:
        op = self._locator.describe(func)
        shadows = self._current.shadows
        assert shadows is not None
        if op.is_collective:
            raise Unreplayable("compiled code exchanges values with other ranks, which one rank cannot replay alone")
        read, written = (
            [tensor.untyped_storage() for tensor in tensors if has_storage(tensor)]
            for tensors in operands(op, args, kwargs or {})
        )
        if op.base != "set" and not shadows.borrowed.isdisjoint(written):
            raise Unreplayable(f"{op.type.op} wrote to a tensor whose old contents were not kept")
        shadows.unwritten -= set(written)
        if op.kind is not Kind.VIEW and not shadows.unwritten.isdisjoint(read):
            if not (op.traits.copies and written):
                raise Unreplayable(_UNWRITTEN)
            shadows.unwritten |= set(written)  # which may never be used, as when DDP rebuilds its buckets
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run_pending(self) -> None:
        """Observers and the stop wait for the program's own thread."""
        if self.has_enough or self._session.is_stopping:
            raise Enough


class Tracer:
    """Its parts last for the whole run, so that one replay knows the histories that another found."""

    def __init__(self, session: Session) -> None:
        self.session, self.current, self.sources = session, Current(), Sources()
        self.modules = ShadowModules(self.current)
        self.locator = ReplayLocator(session, self.modules)
        self.recorder = ReplayRecorder(session, self.modules, self.locator, self.current)
        self.mode = ReplayMode(session, self.locator, self.recorder, self.current)

    @contextmanager
    def at(self, moment: Moment) -> Iterator[None]:
        """For saying something of an earlier step."""
        clock = self.recorder.tracker.clock
        with clock.turned_back():
            clock.turn_to(moment)
            yield
