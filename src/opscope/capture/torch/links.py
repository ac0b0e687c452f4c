"""What the native tap asks of Python. It calls these as it first meets an op, a stack or a site, and remembers."""

import sys
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opscope.capture import sites
from opscope.capture.allowance import allowance
from opscope.capture.session import Session
from opscope.capture.sites import Attributes, Place, Site
from opscope.capture.stacks import Stack
from opscope.capture.torch import locator as locating
from opscope.capture.torch import private
from opscope.capture.torch.backups import Backups
from opscope.capture.torch.locator import Locator, Scope
from opscope.capture.torch.mode import RecordingMode
from opscope.capture.torch.ops import ASSERTED_INDEXING, Op, attributes_of
from opscope.capture.torch.recorder import LARGEST_PRECAUTION, Recorder
from opscope.recording.buffer import attributes_json
from opscope.recording.vocabulary import Kind, Phase


class Handling(NamedTuple):
    """All that the tap knows of an op. One that is not `is_ordinary` is always left to Python."""

    func: Any
    op: Op
    is_recorded: bool
    is_ordinary: bool
    roles: list[int]
    undeclared: list[int]
    training_flag: int
    dropout: int  # the position of its probability. At zero, the op draws no random number
    is_view: bool
    by_index: bool
    overwrites: bool
    allocates: bool
    enters: bool
    is_copy: bool
    is_clone: bool
    draws: bool
    masks: bool
    picks: bool
    tests: bool
    compares: bool
    reads_out: bool
    may_be_subclassed: bool
    indexes: bool
    asserts_indices: bool


class Link:
    outside = locating.OUTSIDE

    def __init__(self, session: Session, locator: Locator, backups: Backups, mode: private.DispatchMode) -> None:
        self.session, self.locator, self.backups, self.dispatch = session, locator, backups, mode.__torch_dispatch__
        self.locals: tuple[threading.local, ...] = (locator.thread,)
        self._mode = mode
        self._codes: dict[int, CodeType] = {}  # the tap knows a stack by addresses within these
        for name in dir(type(self)):
            if code := getattr(getattr(type(self), name), "__code__", None):
                private.hide_from_compiler(code)

    def handling(self, name: str, overload: str) -> Handling:
        namespace, _, short_name = name.partition("::")
        func = getattr(getattr(getattr(torch.ops, namespace), short_name), overload or "default")
        op = self.locator.describe(func)
        is_special = op.is_collective or op.transfer or op.reshapes or op.base == "set"
        is_special = is_special or op.base == "amp_update_scale" or (op.kind is Kind.EMPTY and op.updates)
        return Handling(
            func,
            op,
            op.is_recorded,
            not (is_special or self._needs_python(op, func)),
            roles=[argument.role.value for argument in op.arguments],
            undeclared=[op.positions[name] for name in op.undeclared if name in op.positions],
            training_flag=-1 if op.training_flag is None else op.training_flag,
            dropout=op.positions.get("dropout_p", -1) if namespace == "aten" else -1,
            is_view=op.kind is Kind.VIEW,
            by_index=op.by_index,
            overwrites=op.overwrites,
            allocates=op.kind is Kind.EMPTY,
            enters=op.kind is Kind.INPUT,
            is_copy=op.base == "copy",
            is_clone=op.base == "clone",
            draws=op.may_draw,
            masks=op.traits.masks,
            picks=op.traits.chooses or op.traits.picks,
            tests=op.traits.is_test,
            compares=op.traits.is_comparison,
            reads_out=op.kind is Kind.READ,
            may_be_subclassed=name in ("aten::detach", "aten::alias"),
            indexes=op.indexing is not None,
            asserts_indices=op.indexing in ASSERTED_INDEXING,
        )

    def _needs_python(self, op: Op, func: Any) -> bool:
        raise NotImplementedError

    def stack_here(self) -> Stack | None:
        frame = sys._getframe().f_back
        if private.only_builds_graph(frame):
            return None
        while frame is not None:
            self._codes[id(frame.f_code)], frame = frame.f_code, frame.f_back
        with self.session.lock:
            return self.locator.walk(sys._getframe())

    def visit(self, stack: Stack) -> bool:
        """Whether the program has not gone round, and never will have if it is found here after this anchor."""
        with self.session.lock:
            return self.session.steps.visit(stack)

    def run_pending(self) -> None:
        self.session.run_pending()

    def failed(self, name: str, error: Exception) -> None:
        raise NotImplementedError

    def lend_mode(self) -> Callable[[], None]:
        return private.slip_under_modes(self._mode)


class TracingLink(Link):
    nodes_remembered, most_repeats = locating.NODES_REMEMBERED, sites.MOST_REPEATS
    largest_precaution = LARGEST_PRECAUTION

    def __init__(
        self, session: Session, locator: Locator, backups: Backups, mode: RecordingMode, recorder: Recorder
    ) -> None:
        super().__init__(session, locator, backups, mode)
        self.backlog, self.wants_statistics = recorder.backlog, session.options.detail == "stats"
        self.skips_gauge = recorder.gauges.skips
        self.locals += (allowance,)
        self._recorder, self._recording_mode = recorder, mode

    def _needs_python(self, op: Op, func: Any) -> bool:
        return op.kind is Kind.LINALG and not private.schema(func).returns  # it only raises for an earlier op

    def failed(self, name: str, error: Exception) -> None:
        self._recording_mode.failed(name, error)

    def behind(self) -> Site | Scope:
        with self.session.lock:
            return self.locator.behind_node(private.current_node())

    def place(self, op: Op, stack: Stack, scope: Scope, behind: Site | Scope | None) -> tuple[Place, bool]:
        with self.session.lock:
            place = self.locator.place_at(op, stack, scope, behind)
        return place, place.phase is Phase.FORWARD

    def site(self, place: Place, count: int, slot: int | None, dtype: torch.dtype | None) -> Site | None:
        site = place.sites.get((place.repeats.names[count], slot, dtype))
        return None if site is None or site.wants else site

    def attributes(self, op: Op, args: Any, kwargs: dict[str, Any]) -> tuple[Attributes, str]:
        attributes = attributes_of(op, args, kwargs)
        return attributes, attributes_json(attributes)

    def back_up(self, op: Op, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether it could not, as the op has to run in parts."""
        with self.session.lock:
            return bool(self._recording_mode.back_up(op, args, kwargs))

    def refused(self, op: Op, place: Place, args: Any) -> None:
        with self.session.lock, private.unobserved():
            self._recorder.lookups.failed(op, place, args)

    def record(
        self,
        op: Op,
        place: Place,
        args: Any,
        kwargs: dict[str, Any],
        result: Any,
        started: int,
        duration: int,
        node_number: int,
        precautions: list[Tensor | None],
    ) -> None:
        """An op that has run on finite arguments. `precautions` are what each that it wrote held, if kept."""
        with self.session.lock:
            call = self._recorder.begin(op, place, args, kwargs, has_run=True)
            call.started, call.duration, call.node_number = self.session.started + started, duration, node_number
            for operand, before in zip(call.written or (), precautions, strict=False):
                if before is not None:
                    operand.elements, operand.is_copy = before, True
            self._recorder.end(call, result)
