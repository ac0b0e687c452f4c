"""Works out where an op is made: its stack, layer and phase, and for a gradient op the forward op behind it."""

import functools
import re
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from opscope.capture.allowance import allowance
from opscope.capture.arrays.context import ThreadState
from opscope.capture.checking.gauges import gauge_for
from opscope.capture.session import Session
from opscope.capture.sites import OpType, Place, Site
from opscope.capture.stacks import CALLERS, Frame, Stack
from opscope.capture.tensorflow import ops, private
from opscope.recording.vocabulary import Kind, Phase

_FORWARD_OPS_REMEMBERED = 2**17
_NOTES = "_opscope_notes"
_GRADIENT_NAME = re.compile(r"(?:^|/)(?:gradient_tape/(?:(.+)/)?|gradients(?:_\d+)?/(?:(.+)_grad(?:_\d+)?/)?)")
_UNLINKED = (
    "it was born in a gradient whose graph was traced before the recording began, which hides its forward line; "
    "define or first call that function inside the recording"
)


@dataclass(eq=False, slots=True)
class Note:
    """Where an op was made. For an op of a graph, that is long before it runs and has a site."""

    name: str
    op_type: str
    stack: Stack
    run_stack: Stack
    module: str | None = None
    phase: Phase = Phase.FORWARD
    forward: "Note | None" = None
    is_allowed: bool = False
    site: Site | None = None
    doubt: str | None = None


@dataclass(eq=False)
class GraphNotes:
    session: Session
    by_op: dict[str, Note]
    losses: dict[str, Note]  # by the name of a tensor that was differentiated
    gradients: tuple[str, ...] = ()  # the names of those that the last tape gave for variables
    scaling: tuple[str, ...] = ()  # the names of a loss, and of the scale that a scaler multiplied it by
    is_new: bool = False
    is_loaded: bool = False  # from a file, so that the tracebacks of its ops lead only to the loading


class ForwardOps:
    """A tape hands an op's gradient the very tuple of attributes that the op was recorded with."""

    def __init__(self) -> None:
        self._by_id: dict[int, Note | Site] = {}
        self._alive: deque[object] = deque()  # so that no id is reused
        self._notes: dict[Site, Note] = {}

    def add(self, attributes: object, op: Note | Site) -> None:
        self._by_id[id(attributes)] = op
        self._alive.append(attributes)
        if len(self._alive) > _FORWARD_OPS_REMEMBERED:
            self._by_id.pop(id(self._alive.popleft()), None)

    def find(self, attributes: object) -> Note | None:
        op = self._by_id.get(id(attributes)) if attributes else None
        if not isinstance(op, Site):
            return op
        if op not in self._notes:
            place = op.place
            self._notes[op] = Note(op.node, place.type.op, place.stack, place.run_stack, place.module, site=op)
        return self._notes[op]


class _ThreadState(ThreadState):
    module: str | None = None
    is_backward = False
    forward: Note | None = None
    vectorized: Note | None = None  # the op that `vectorized_map` is making a batched version of
    waiting: Stack | None = None  # that of the thread which this one works for, under a strategy
    replica: int | None = None  # among those of this process, if it has several
    is_replica = False
    is_ours = False  # it began within the recording, so it has the op callback


class Locator:
    def __init__(self, session: Session) -> None:
        self.thread = _ThreadState()
        self.forward_ops = ForwardOps()
        self._session = session
        self._places: dict[tuple[Any, ...], Place] = {}
        self._grafted = functools.cache(self._graft)

    @property
    def has_places(self) -> bool:
        return bool(self._places)

    def here(self) -> Stack:
        return self.at(sys._getframe(1))

    def at(self, innermost: FrameType | None) -> Stack:
        stack, waiting = self._session.stacks.at(innermost), self.thread.waiting
        return stack if waiting is None else self._grafted(waiting, stack)

    def in_gradient(self, forward: Note | None, differentiate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `differentiate`, whose ops are the gradient of `forward`."""
        thread = self.thread
        before, thread.is_backward, thread.forward = (thread.is_backward, thread.forward), True, forward
        try:
            return differentiate(*args, **kwargs)
        finally:
            thread.is_backward, thread.forward = before

    def as_of_now(self, work: Callable[[], object]) -> Callable[[], None]:
        """`work` for later, when the thread that does it may be in another layer or phase."""
        state = self.thread.module, self.thread.replica, self.thread.is_backward, self.thread.forward

        def later() -> None:
            thread = self.thread
            before = thread.module, thread.replica, thread.is_backward, thread.forward
            thread.module, thread.replica, thread.is_backward, thread.forward = state
            try:
                work()
            finally:
                thread.module, thread.replica, thread.is_backward, thread.forward = before

        return later

    def note(self, name: str, op_type: str, run_stack: Stack) -> Note:
        """Of an op that this thread is making now."""
        thread = self.thread
        if thread.vectorized and _is_in(run_stack, (private.VECTORIZER_FRAME,)):
            return replace(thread.vectorized, name=name, op_type=op_type, run_stack=run_stack, site=None)
        module = thread.module
        if thread.replica is not None:
            module = f"replica_{thread.replica}/{module or ''}".rstrip("/")
        note = Note(name, op_type, run_stack, run_stack, module, is_allowed=allowance.depth > 0)
        if not thread.is_backward:
            note.phase = Phase.OPTIMIZER if _is_in(run_stack, private.OPTIMIZER_FRAMES) else Phase.FORWARD
            return note
        note.phase = Phase.BACKWARD
        if forward := thread.forward:
            called = _frames_within(run_stack, private.GRADIENT_ENGINES)
            is_hand_written = any(frame.file.owner in CALLERS for frame in called)
            note.stack = self._session.stacks.of(forward.stack.frames + called) if is_hand_written else forward.stack
            note.module, note.forward = forward.module, None if is_hand_written else forward
        return note

    def eager_place(self, op_type: OpType, stack: Stack) -> Place:
        thread = self.thread
        behind = thread.forward and (thread.forward.site or thread.forward.stack)
        key = stack, op_type.op, thread.module, thread.replica, thread.is_backward, behind
        place = self._places.get(key)
        if place is None:
            place = self._places[key] = self.place(op_type, self.note("", op_type.op, stack))
        return place

    def place(self, op_type: OpType, note: Note) -> Place:
        forward, scope = self._site_of(note.forward) if note.forward else None, note.module
        frames = _frames_within(note.run_stack, (("layers/layer.py", "__call__"),))
        if note.phase == Phase.BACKWARD:
            scope = f"{forward.node if forward else scope or 'gradient'}/grad"
            frames = _frames_within(note.run_stack, private.GRADIENT_ENGINES)
        elif note.phase == Phase.OPTIMIZER:
            scope, frames = "optimizer", _frames_within(note.run_stack, private.OPTIMIZER_FRAMES)
        return self._session.sites.place(
            op_type,
            Phase.INPUT if op_type.kind == Kind.INPUT and note.phase == Phase.FORWARD else note.phase,
            note.stack,
            scope=scope,
            module=note.module,
            local_frames=frames if scope else (),
            run_stack=note.run_stack,
            forward=forward,
        )

    def site(
        self, place: Place, node: str, slot: int | None, dtype: str | None, device: str | None, attributes: Any = None
    ) -> Site:
        """Of an eager op, whose `attributes` are names and values in turn."""
        if (node, slot, dtype) not in place.sites:
            recorded = ops.recorded_attributes(place.type.op, attributes)
            site = place.sites[node, slot, dtype] = self._session.sites.add(place, node, slot, dtype, device, recorded)
            site.gauge = gauge_for(place, dtype) if self._session.options.checks else None
        return place.sites[node, slot, dtype]

    def notes_of(self, graph: Any) -> GraphNotes:
        notes: GraphNotes | None = getattr(graph, _NOTES, None)
        if notes is None or notes.session is not self._session:
            setattr(graph, _NOTES, notes := GraphNotes(self._session, {}, {}))
        return notes

    def has_seen(self, graph: Any) -> bool:
        """Whether the graph was made during the recording."""
        return graph is not None and self.notes_of(graph).is_new

    def note_of(self, op: Any, caller: Note | None = None) -> Note | None:
        """Of an op in a graph. If it was made unseen, its traceback and name must do, or else what calls it."""
        notes = self.notes_of(op.graph).by_op
        if op.name in notes:
            return notes[op.name]
        stacks = self._session.stacks
        traceback = () if self.notes_of(op.graph).is_loaded else op.traceback or ()
        stack = stacks.of_lines((frame.filename, frame.lineno, frame.name) for frame in traceback)
        if not (stack.user_frame or stack.library_frame):
            if caller is None:
                return None
            stack = caller.stack
        note = notes[op.name] = Note(op.name, op.type, stack, stack)
        if match := _GRADIENT_NAME.search(op.name):
            forward = _forward_op(op, match[1] or match[2])
            note.phase, note.forward = Phase.BACKWARD, forward and self.note_of(forward, caller)
            note.stack, note.doubt = (note.forward.stack, None) if note.forward else (stack, _UNLINKED)
        elif _is_in(stack, private.OPTIMIZER_FRAMES):
            note.phase = Phase.OPTIMIZER
        elif caller:
            note.module, note.phase, note.doubt = caller.module, caller.phase, caller.doubt
        return note

    def _graft(self, waiting: Stack, stack: Stack) -> Stack:
        return self._session.stacks.of(waiting.frames + _frames_within(stack, (private.STRATEGY_FRAME,)))

    def _site_of(self, note: Note) -> Site:
        """A forward op that never runs, because nothing needs its value, still has a gradient."""
        if note.site is None:
            place = self.place(ops.traits_of(note.op_type).type, note)
            name = note.name or self._session.sites.next_node(place, self._session.steps.name_epoch)[0]
            note.site = self._session.sites.add(place, name, None, None, None, (), is_watchable=False)
        return note.site


@functools.lru_cache(maxsize=4096)
def _is_in(stack: Stack, frames: tuple[tuple[str, str | None], ...]) -> bool:
    return any(stack.last_index(*frame) is not None for frame in frames)


@functools.lru_cache(maxsize=4096)
def is_in_dataset(stack: Stack) -> bool:
    return any(private.DATASET_FOLDER in frame.file.path.replace("\\", "/") for frame in stack.frames)


def is_within(site: Site, frame: tuple[str, str | None]) -> bool:
    return _is_in(site.place.run_stack, (frame,))


def _frames_within(stack: Stack, frames: tuple[tuple[str, str | None], ...]) -> tuple[Frame, ...]:
    indices = [index for frame in frames if (index := stack.last_index(*frame)) is not None]
    return stack.frames[max(indices, default=-1) + 1 :]


def _forward_op(op: Any, scope: str | None) -> Any:
    """A gradient's scope may be its forward op's name. Otherwise a few can be told by the tensor that they read."""
    with suppress(KeyError, ValueError):
        return op.graph.get_operation_by_name(scope or "")
    makers = [tensor.op for tensor in op.inputs if f"{tensor.op.type}Grad" == op.type]
    logs = [other for other in op.inputs[0].consumers() if other.type == "Log"] if op.type == "Reciprocal" else []
    return (makers + logs)[0] if len(makers + logs) == 1 else None
