"""Works out where an op runs: its stack, module and phase, and for a gradient op the forward op behind it."""

import inspect
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from opscope.capture.allowance import allowance
from opscope.capture.delegation import Delegation
from opscope.capture.session import Session
from opscope.capture.sites import Place, Site
from opscope.capture.stacks import Frame, Stack, StackPrefix
from opscope.capture.torch import native, private
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.ops import Op, describe
from opscope.recording.vocabulary import GapId, Kind, Owner, Phase

NODES_REMEMBERED = 2**17
_THREADS_REMEMBERED = 64
BY_DELEGATE = "opscope.by_delegate"  # a key in the metadata of an autograd node that a device's thread made
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True, eq=False, slots=True)
class Scope:
    name: str | None
    module: str | None
    phase: Phase


OUTSIDE = Scope(None, None, Phase.FORWARD)


@dataclass(eq=False, slots=True)
class Nodes:
    """The op that made each autograd node. Each thread numbers its nodes from zero."""

    next_number: int
    thread: int = field(default_factory=threading.get_ident)
    sites: dict[int, Site] = field(default_factory=dict)
    wrote_to_view: Site | None = None
    last_claim: tuple[int, Site] | None = None  # the first node credited to a clone that has just run
    used_at: int = 0


class _ThreadState(threading.local):
    scope = OUTSIDE
    prefix: StackPrefix | None = None  # whoever ends the scope lets go of it, as a frame holds its tensors
    nodes: Nodes | None = None
    backward_pass: int | None = None
    engine_stack: Stack
    is_ours = False  # it began within the recording, so it can be given the dispatch mode
    is_hidden = False  # it is in a read-out, which may call another, or in an observer
    caller: FrameType | Stack | None = None  # on a device's thread, the call of the backward pass that it works for
    pinned: Stack | None = None  # the stack of the graph's node that it is running

    def __init__(self, delegation: Delegation) -> None:
        if private.backward_pass_id() >= 0:  # a thread that began a backward pass would have been met before
            delegation.join()


class Locator:
    def __init__(self, session: Session, modules: Modules) -> None:
        self.delegation = Delegation()  # the autograd engine has a thread for each device
        self.thread = _ThreadState(self.delegation)
        self.delegation.share(self.thread, "scope", "is_ours", "is_hidden")
        self.delegation.share(allowance, "depth")
        self.kernels: set[str] = set()  # all that have run
        self._session, self._modules = session, modules
        self._ops: dict[int, tuple[Op, Any]] = {}  # by id, since hashing an op is slow
        self._scopes: dict[tuple[str, Phase], Scope] = {}
        self._places: dict[tuple[Any, ...], Place] = {}
        self._continued: dict[tuple[Stack, Stack], Stack] = {}
        self.node_tables: deque[Nodes] = deque(maxlen=_THREADS_REMEMBERED)

    def describe(self, func: Any) -> Op:
        """Places go by the object that this gives, so there is one for each op."""
        return (self._ops.get(id(func)) or self._ops.setdefault(id(func), (describe(func), func)))[0]

    def scope(self, name: str, module: str | None, phase: Phase) -> Scope:
        if (name, phase) not in self._scopes:
            self._scopes[name, phase] = Scope(name, module, phase)
        return self._scopes[name, phase]

    def program_stack(self, frame: FrameType | None) -> Stack:
        """Only opscope's own frames lie within `frame`."""
        return (native.extension and native.extension.stack()) or self.walk(frame)

    def here(self) -> Stack:
        """Of this thread alone."""
        is_native = native.extension and self.thread.caller is None
        return (is_native and native.extension.stack()) or self._session.stacks.here()

    @contextmanager
    def pinned(self, stack: Stack, scope: Scope) -> Iterator[None]:
        """The ops within it are forward ops at `stack`. The native tap tells such stacks apart by the `caller`."""
        thread = self.thread
        outer = thread.pinned, thread.caller, thread.scope, thread.is_hidden
        try:
            thread.pinned, thread.caller, thread.scope, thread.is_hidden = stack, stack, scope, True
            yield
        finally:
            thread.pinned, thread.caller, thread.scope, thread.is_hidden = outer

    def walk(self, frame: FrameType | None) -> Stack:
        """A model may lie a hundred frames deep, so this walks only as far as the call of the module."""
        thread, stacks = self.thread, self._session.stacks
        if thread.pinned:
            return thread.pinned
        if not ((prefix := thread.prefix) and (stack := stacks.beneath(prefix, frame))):
            stack, is_update = stacks.at(frame), thread.scope.phase is Phase.OPTIMIZER and not native.extension
            if is_update and frame and not frame.f_code.co_flags & _RESUMABLE:
                thread.prefix = frame, stack  # an update runs most of its ops from one loop
        return stack if (caller := thread.caller) is None else self._beneath_caller(caller, stack)

    stack_at = program_stack  # which a replay overrides

    def place(self, op: Op, frame: FrameType | None) -> Place:
        scope, node = self.thread.scope, private.current_node()
        if node is None:
            stack, behind = self.stack_at(frame), None
            self._session.steps.visit(stack)
        else:
            stack, behind = self._stack_in_backward(frame), self.behind_node(node)
        return self.place_at(op, stack, scope, behind)

    def place_at(self, op: Op, stack: Stack, scope: Scope, behind: Site | Scope | None) -> Place:
        behind = None if self.thread.pinned else behind
        key = stack, op, scope, behind
        place = self._places.get(key)
        if place is None:
            # The engine adds two gradients in place only if nothing else holds them, which depends on the tap.
            is_engines = isinstance(behind, Site) and not _frames_within(stack, *private.ENGINE_FRAME)
            if is_engines and op.type.kernel == "aten.add_.Tensor":
                place = self.place_at(self.describe(torch.ops.aten.add.Tensor), stack, scope, behind)
            place = self._places[key] = place or self._new_place(op, stack, scope, behind)
        return place

    def beside(self, place: Place, op: Op) -> Place:
        """The place of a pseudo-op that stands just before the op at `place`."""
        if (place, op) not in self._places:
            self._places[place, op] = self._new_place(op, place.stack, self.thread.scope, None)
        return self._places[place, op]

    def begin_counting_nodes(self) -> None:
        """The nodes that this thread made so far were not seen."""
        if nodes := self.thread.nodes:
            nodes.next_number = private.next_node_number()
        else:
            self.thread.nodes = Nodes(private.next_node_number())

    def claim_nodes(self, op: Op, site: Site, end: int, given: Iterable[Any], written: Sequence[Tensor]) -> None:
        """Credit to this op the nodes that autograd has made since the last one, which are those below `end`."""
        nodes = self.thread.nodes
        if nodes is None:  # one of the engine's own threads
            nodes = self.thread.nodes = Nodes(max(end - 1, 0))
        first = nodes.next_number
        if end <= first:
            if not (written and nodes.last_claim and nodes.last_claim[1].place.stack is site.place.stack):
                return
            first = nodes.last_claim[0]  # autograd made this op's node, then cloned its target for it
        if not nodes.sites:
            self.node_tables.append(nodes)
        involves_view = bool(written or nodes.wrote_to_view)
        has_own = (
            involves_view
            and torch.is_grad_enabled()
            and any(isinstance(value, Tensor) and value.requires_grad for value in given)
        )
        for number in range(first, end):
            # A write through a view gets its real node only after it has run.
            is_late = nodes.wrote_to_view is not None and (number < end - 1 or not has_own)
            nodes.sites[number] = nodes.wrote_to_view if is_late and nodes.wrote_to_view else site
            nodes.sites.pop(number - NODES_REMEMBERED, None)
        writes_to_view = has_own and any(map(private.is_view, written))
        nodes.next_number, nodes.used_at = end, self._session.op_count
        nodes.wrote_to_view = site if writes_to_view else None
        nodes.last_claim = (max(first, end - 2), site) if op.base == "clone" else None

    def could_have_made(self, thread: int, node: Any) -> bool:
        delegates = self.delegation.delegates
        return not delegates or (thread in delegates) == (BY_DELEGATE in node.metadata)

    def _beneath_caller(self, caller: FrameType | Stack, stack: Stack) -> Stack:
        """The stack that a device's thread would have if the engine ran on the thread that called it."""
        stacks = self._session.stacks
        if not isinstance(caller, Stack):
            engine = stacks.frame_in(private.ENGINE_CODE, 0, vars(torch.autograd.graph))
            caller = self.thread.caller = stacks.of((*stacks.at(caller).frames, engine))
        if (caller, stack) not in self._continued:
            self._continued[caller, stack] = stacks.of(caller.frames + stack.frames)
        return self._continued[caller, stack]

    def _stack_in_backward(self, frame: FrameType | None) -> Stack:
        """Every op that the engine itself runs in one backward pass has the same stack, so it is walked once."""
        thread = self.thread
        if frame is not None and frame.f_code is not private.ENGINE_CODE:
            return self.stack_at(frame)
        if (task := private.backward_pass_id()) != thread.backward_pass:
            thread.backward_pass, thread.engine_stack = task, self.stack_at(frame)
        return thread.engine_stack

    def behind_node(self, node: Any) -> Site | Scope:
        """The forward op of an autograd node, or else the scope to name its ops in."""
        number = private.node_number(node)
        if len(self.node_tables) == 1 and (site := self.node_tables[0].sites.get(number)):
            return site
        if found := [nodes for nodes in self.node_tables if number in nodes.sites]:
            name = node.name().lower()

            def likelihood(nodes: Nodes) -> tuple[bool, bool, int]:
                is_alike = name.startswith(_squashed(nodes.sites[number]))
                return is_alike, self.could_have_made(nodes.thread, node), nodes.used_at

            return max(found, key=likelihood).sites[number]
        parameter = getattr(node, "variable", None)
        if parameter is None and self._session.is_in_window:
            text = "some gradient ops are shown at the call of backward, as their forward ops were not recorded"
            self._session.gap(GapId.NO_FORWARD_OP, text, hides_harm=False)
        if parameter is not None and not self._modules.optimizers:
            self._modules.leaf_found(parameter)
        owner = None if parameter is None else self._modules.owner_of(parameter)
        module, name = owner or (None, "backward")
        return self.scope(f"{name}/grad", module, Phase.BACKWARD)

    def _new_place(self, op: Op, run_stack: Stack, scope: Scope, behind: Site | Scope | None) -> Place:
        self.kernels.add(op.type.kernel)
        stack, forward = run_stack, None
        if scope.phase == Phase.OPTIMIZER and run_stack.last_index(*private.OPTIMIZER_FRAME) is None:
            scope = OUTSIDE  # the update ended in an exception, which no hook reports
        local = _frames_within(run_stack, *private.MODULE_FRAME if scope.module else private.OPTIMIZER_FRAME)
        if behind is not None:
            # Python frames that the engine called: a custom backward, a hook, or a checkpoint's second forward pass.
            called = _frames_within(run_stack, *private.ENGINE_FRAME)
            stack = (
                self._session.stacks.of(_callers(behind, called) + called) if isinstance(behind, Site) else run_stack
            )
            if _recomputes(called):
                name = f"{scope.name}/recomputed" if scope.name else None
                scope = Scope(name, scope.module, Phase.FORWARD)
            elif isinstance(behind, Site) and _is_hand_written(called):
                module = behind.place.module
                scope, local = Scope(module and f"{module}/grad", module, Phase.BACKWARD), called
            elif isinstance(behind, Site):
                forward, local = behind, called
                scope = Scope(f"{behind.node}/grad", behind.place.module, Phase.BACKWARD)
            else:
                scope, local = behind, called
        return self._session.sites.place(
            op.type,
            Phase.INPUT if op.kind == Kind.INPUT and scope.phase == Phase.FORWARD else scope.phase,
            stack,
            scope=scope.name,
            module=scope.module,
            local_frames=local if scope.name else (),
            run_stack=run_stack,
            forward=forward,
        )


def _frames_within(stack: Stack, file_suffix: str, function: str | None) -> tuple[Frame, ...]:
    index = stack.last_index(file_suffix, function)
    return stack.frames if index is None else stack.frames[index + 1 :]


def _callers(forward: Site, called: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """The frames that a gradient op is credited to. Those of a custom function end at the call of `apply`."""
    stack = forward.place.stack
    return stack.frames[: private.custom_function_begins(stack, called)] if called else stack.frames


def _is_hand_written(called: tuple[Frame, ...]) -> bool:
    return any(frame.file.owner in (Owner.USER, Owner.LIBRARY) for frame in called)


def _recomputes(called: tuple[Frame, ...]) -> bool:
    return Stack(-1, called, None, None).last_index(*private.CHECKPOINT_FRAME) is not None


def _squashed(site: Site) -> str:
    """`native_layer_norm` as it begins `NativeLayerNormBackward0`."""
    return site.place.type.op.replace("_", "")
