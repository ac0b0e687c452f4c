"""Holds on to what the passes since the last update began with. A stop saves that, with the weights."""

import functools
import weakref
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from opscope.capture.retry import trees
from opscope.capture.retry.draws import States
from opscope.capture.retry.inventory import Inventory
from opscope.capture.retry.saving import keeping
from opscope.capture.retry.scopes import UserFiles, is_readable, scope_of, variables_of
from opscope.capture.retry.trees import OTHER, Held, Reach
from opscope.capture.session import Session
from opscope.capture.stacks import Stack
from opscope.capture.torch import private
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.named_state import NamedState, is_plain
from opscope.capture.torch.passes import Passes, stream_of
from opscope.capture.torch.storages import is_private

_MOST_PASSES, _MOST_HELD, _MOST_STREAMS, _LONGEST_LOOKAHEAD = 256, 2**28, 8, 2
_LARGEST_COPIED, _LARGEST_FOREIGN_COPIED, _LEAST_SHARED_HELD = 2**16, 2**24, 2**21
_MOST_BUFFERS_COPIED = 32


class HeldTensor(Held):
    """A small one is copied. A large one is only referred to, and is lost if the program writes to it."""

    __slots__ = ("_address", "_is_copy", "_shape", "_storage", "_version")

    def __init__(self, tensor: Tensor, *, keeps: bool) -> None:
        storage, size = tensor.untyped_storage(), tensor.nbytes
        self._storage, self._address, self._shape = weakref.ref(storage), tensor.data_ptr(), tensor.shape
        self._version = private.version(tensor)
        # Memory that is not PyTorch's may be unmapped, and a worker's costs a file descriptor to keep.
        is_safe = not tensor.is_cpu or is_private(storage) or (storage.is_shared() and size >= _LEAST_SHARED_HELD)
        self._is_copy = tensor.is_cpu and size <= (_LARGEST_COPIED if is_safe else _LARGEST_FOREIGN_COPIED)
        keeps &= self._is_copy or (is_safe and size <= _MOST_HELD)
        super().__init__((tensor.clone() if self._is_copy else tensor.detach()) if keeps else None, size * keeps)

    def stands_for(self, tensor: Tensor) -> bool:
        is_there = self._storage() is tensor.untyped_storage() and self._address == tensor.data_ptr()
        return is_there and self._shape == tensor.shape and self._version == private.version(tensor)

    def values(self) -> Any:
        return self.array if self._is_copy or private.version(self.array) == self._version else None


class Batch(NamedTuple):
    number: int
    tree: Any
    indices: Any  # as the sampler gave them
    draws: States  # before it was fetched


@dataclass
class Stream:
    """The batches of one loader."""

    first_pass: int
    count: int = 0
    ahead: int = 0  # how many it had given by the first call of the model
    first_tree: Any = None
    batches: deque[Batch] = field(default_factory=lambda: deque(maxlen=_MOST_PASSES))


@dataclass
class Pass:
    step: int
    number: int
    window: int  # the passes between two updates share one
    updates: int  # that had been made
    stack: Stack
    module: "weakref.ref[Module] | None"
    has_grad: bool
    is_in_loop: bool
    arguments: Any
    variables: dict[str, dict[str, Any]]
    earlier_variables: dict[str, dict[str, Any]]
    buffers: dict[str, HeldTensor]
    draws: States
    draws_before: States | None  # as the last pass ended
    fetched: dict[str, int]  # how many batches each stream had given
    size: int = 0
    scale: Tensor | None = None
    has_old_gradients: bool = False


class Keeper(Passes):
    def __init__(self, session: Session, modules: Modules) -> None:
        self.session, self.modules, self.state = session, modules, NamedState(modules)
        self.files = UserFiles(session.sources)
        self.inventory = Inventory(self.files, self.state)
        self.passes: deque[Pass] = deque(maxlen=_MOST_PASSES)
        self.first: Pass | None = None
        self.first_settings: dict[str, dict[str, Any]] = {}
        self.streams: dict[str, Stream] = {}
        self.updates = 0
        self.dropped_window: int | None = None  # some of its passes were let go
        self.backward: Stack | None = None
        self.scaler: weakref.ref[Any] | None = None
        self.unreadable: list[str] = []
        self._buffers: list[tuple[str, weakref.ref[Module], str]] = []
        self._window, self._count, self._has_fetched = 0, 0, False
        self._draws: States | None = None
        self._gradient: tuple[weakref.ref[Optimizer], HeldTensor] | None = None
        self._pass_holds: dict[int, HeldTensor] = {}
        self._is_on, self._keeps = True, True
        self._of_batch = Reach(self._hold, Tensor, 4096, _LARGEST_FOREIGN_COPIED, True)
        self._of_arguments = self._of_batch._replace(most_members=64)
        self._of_variables = Reach(self._hold, Tensor, 16, _LARGEST_COPIED // 4, False)

    def install(self, undo: ExitStack) -> None:
        undo.callback(self._give_up)

    def fetching(self) -> None:
        if self._is_on:
            with keeping(self.session, self._give_up), private.unobserved():
                self._draws = self.state.draws.now()

    def fetched(self, iterator: Any, batch: Any, index: Any) -> tuple[Any, Any]:
        if self._is_on and not self.session.is_stopping:
            with keeping(self.session, self._give_up), private.unobserved():
                self._note_batch(stream_of(iterator), batch, index)
        return batch, index

    def model_called(self, stack: Stack, module: Module | None, args: Any, kwargs: Any, *, may_train: bool) -> None:
        steps, last = self.session.steps, self.passes[-1] if self.passes else None
        if not (self._is_on and may_train) or self.session.is_stopping:
            return
        is_in_loop = bool(steps.anchor and steps.anchor.loop)
        if last and last.step == steps.current:
            if last.is_in_loop or last.number or steps.has_trained or not is_in_loop:
                return
            self.passes.clear()  # that was a trial call
            self.first, self._count = None, 0
        has_grad = torch.is_grad_enabled()
        with keeping(self.session, self._give_up), private.unobserved():
            self._begin_pass(stack, module, {"args": args, "kwargs": kwargs}, has_grad, is_in_loop)

    def scaling(self, scaler: Any) -> None:
        if self.passes and scaler.is_enabled() and self.passes[-1].scale is None:
            self.scaler = weakref.ref(scaler)
            with private.unobserved():
                self.passes[-1].scale = None if (scale := private.scale_of(scaler)) is None else scale.clone()

    def backward_began(self, stack: Stack) -> None:
        if not self.passes or self.session.is_stopping:
            return
        self.session.save_step()  # of a bad loss, for which a scaler has skipped the update
        with keeping(self.session, self._give_up), private.unobserved():
            self.backward = stack
            self._draws = None if self._has_fetched else self.state.draws.now()
            self._has_fetched = False
            self._let_go_before(self.passes[-1].window)
            if self._gradient and (optimizer := self._gradient[0]()) and (now := _a_gradient(optimizer)) is not None:
                self.passes[-1].has_old_gradients = self._gradient[1].stands_for(now)
            self._gradient = None

    def updated(self, optimizer: Optimizer) -> None:
        self.updates += 1
        self._window += 1
        with private.unobserved():
            if self._is_on and (gradient := _a_gradient(optimizer)) is not None:
                self._gradient = weakref.ref(optimizer), HeldTensor(gradient, keeps=False)

    def scale_updated(self) -> None:
        self._window += 1

    def scopes(self) -> dict[str, Any]:
        frames = self.files.frames(self.session.stacks.launcher)
        return self.files.modules() | variables_of(frames) | self.state.scopes()

    def _note_batch(self, key: str, batch: Any, index: Any) -> None:
        if key not in self.streams and len(self.streams) == _MOST_STREAMS:
            del self.streams[next(reversed(self.streams))]
        stream = self.streams.setdefault(key, Stream(self._count))
        self._pass_holds = {}
        tree = trees.take(batch, None, self._of_batch)
        stream.batches.append(Batch(stream.count, tree, index, self._draws or {}))
        stream.first_tree = stream.first_tree or _shapes(tree)
        stream.count, self._has_fetched = stream.count + 1, True
        size = sum(own.size for own in trees.held_in(tree))
        while len(stream.batches) * size > _MOST_HELD and len(stream.batches) > _LONGEST_LOOKAHEAD:
            stream.batches.popleft()

    def _begin_pass(
        self, stack: Stack, module: Module | None, arguments: Any, has_grad: bool, is_in_loop: bool
    ) -> None:
        frames, last = self.files.frames(self.session.stacks.launcher), self.passes[-1] if self.passes else None
        if self.first is None:
            self._settle()
            self.unreadable = [scope_of(frame) for frame in frames if not is_readable(frame)]
        if not self.modules.optimizers:
            self._window += 1
            self._let_go_before(self._window - 1)
        self._pass_holds = {}
        taken = trees.take(arguments, None, self._of_arguments, 5)
        self._keeps = self.first is not None  # what is there at the first step may be the whole data set
        earlier = last.variables if last else {}
        variables = {scope: self._take(own, earlier.get(scope, {})) for scope, own in variables_of(frames).items()}
        self._keeps = True
        is_first = not last or last.window != self._window
        fetched = {key: stream.count for key, stream in self.streams.items()}
        begun = Pass(
            self.session.steps.current, self._count, self._window, self.updates, stack,
            None if module is None else weakref.ref(module), has_grad, is_in_loop, taken, variables, earlier,
            self._take_buffers() if is_first else {}, self.state.draws.now(), self._draws, fetched,
        )  # fmt: skip
        begun.size, self._pass_holds = sum(own.size for own in self._pass_holds.values()), {}
        for stream in self.streams.values():
            stream.ahead = stream.ahead or stream.count
        self._count += 1
        self.passes.append(begun)
        if self.first is None:
            self.first = Pass(**vars(begun) | {"arguments": _shapes(taken)})
        while len(self.passes) == _MOST_PASSES or (len(self.passes) > 1 and len(self.passes) * begun.size > _MOST_HELD):
            self.dropped_window = self.passes.popleft().window

    def _settle(self) -> None:
        self.state.settle()
        self.state.add_generators(self.inventory.take(self.scopes()))
        self.first_settings = self.state.settings()
        # The statistics of PyTorch's own norms play no part in a training pass.
        layers = [(name, own) for name, own in self.state.layers() if not hasattr(own, "track_running_stats")]
        self._buffers = [
            (f"{prefix}.{name}", weakref.ref(layer), name)
            for prefix, layer in layers
            for name, _ in layer.named_buffers(recurse=False)
        ][:_MOST_BUFFERS_COPIED]

    def _take(self, variables: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
        reach = self._of_variables
        wanted = [(name, own) for name, own in list(variables.items()) if _may_hold_numbers(type(own))]  # type: ignore[arg-type]
        return {name: trees.take(own, earlier.get(name), reach, 2) for name, own in wanted if name[:2] != "__"}

    def _take_buffers(self) -> dict[str, HeldTensor]:
        found = ((label, getattr(layer(), name, None)) for label, layer, name in self._buffers)
        return {label: HeldTensor(own, keeps=True) for label, own in found if own is not None and is_plain(own)}

    def _hold(self, tensor: Tensor, before: Any) -> Any:
        if type(tensor) is not Tensor or tensor.requires_grad or not is_plain(tensor):
            return OTHER
        if type(before) is HeldTensor and before.stands_for(tensor):
            return before
        if id(tensor) not in self._pass_holds:
            self._pass_holds[id(tensor)] = HeldTensor(tensor, keeps=self._keeps)
        return self._pass_holds[id(tensor)]

    def _let_go_before(self, window: int) -> None:
        while self.passes and self.passes[0].window < window and len(self.passes) > 1:
            self.passes.popleft()
        for key, stream in self.streams.items() if self.passes else ():
            while stream.batches and stream.batches[0].number < first_batch(stream, key, self.passes[0]):
                stream.batches.popleft()

    def _give_up(self) -> None:
        self._is_on, self.first = False, None
        self.passes.clear()
        self.streams.clear()


def first_batch(stream: Stream, key: str, begun: Pass) -> int:
    """The number of the batch that a pass took. A trainer may have fetched further."""
    fetched = begun.fetched.get(key, 0)
    by_count = begun.number - stream.first_pass
    # A loader that has fallen behind the passes feeds something else, such as a validation.
    return max(by_count, fetched - stream.ahead)


def _shapes(node: Any) -> Any:
    if type(node) is trees.Branch:
        return trees.Branch(node.kind, {key: _shapes(own) for key, own in node.members.items()})
    return list(node.array.shape) if isinstance(node, Held) and node.array is not None else None


@functools.lru_cache(maxsize=1024)
def _may_hold_numbers(kind: type) -> bool:
    return kind in trees.NUMBERS or issubclass(kind, Tensor | tuple | list | dict) or kind.__module__ == "numpy"


def _a_gradient(optimizer: Optimizer) -> Tensor | None:
    weights: list[Tensor] = optimizer.param_groups[-1]["params"] if optimizer.param_groups else []
    gradient = weights[-1].grad if weights else None
    return gradient if gradient is not None and is_plain(gradient) else None
