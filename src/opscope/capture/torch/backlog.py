"""Ops on an accelerator that have run, and whose values have yet to be looked at: to look is to wait for the device.

Such an op gets its name and edges at once, and the reduction of each result is started. The rest is done for many ops
together, in their order, on the tensors as they were when each ran.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from opscope.capture.moment import Clock, Moment
from opscope.capture.patches import patch
from opscope.capture.rules.runs import Event
from opscope.capture.session import Session
from opscope.capture.torch import batches, devices, private
from opscope.capture.torch.calls import Call, Output
from opscope.capture.torch.events import DUE, DUE_IF_TAINTED, Events
from opscope.capture.torch.ops import Op, Role
from opscope.recording.summary import Summary
from opscope.recording.vocabulary import GapId, Kind

_FOR_TESTS = "OPSCOPE_CPU_AS_ACCELERATOR"
_MOST_OPS = 2048
_LEAST_BUDGET = 128 * 2**20
_SHARE_OF_PEAK = 0.1
# Given a NaN, these may fail an assertion on the device, after which nothing can be fetched from it.
_VALIDATING = (Kind.LINALG, Kind.LOSS)


class _Entry(NamedTuple):
    call: Call
    first: Event
    outputs: list[Output]
    moment: Moment


@dataclass(slots=True)
class _Held:
    """A storage, and our own views of it. To hold the program's would keep autograd from reusing a gradient."""

    storage: UntypedStorage
    views: list[Tensor] = field(default_factory=list)


Conclude = Callable[[Call, Event, list[Output], dict[int, Summary]], None]


class Backlog:
    """`conclude` finishes an op, given the summaries that were fetched, by `seq`. Callers hold the session's lock."""

    def __init__(self, session: Session, clock: Clock, events: Events, conclude: Conclude) -> None:
        self._takes_cpu = bool(os.environ.get(_FOR_TESTS))
        self.has_met_device = self._takes_cpu
        self.is_capturing = False  # ops now only build a CUDA graph, and to wait for the device would spoil it
        self._session, self._clock, self._events, self._conclude = session, clock, events, conclude
        self._entries: list[_Entry] = []
        self._ranges: dict[int, Any] = {}  # by seq
        self._held: dict[int, _Held] = {}  # by storage
        self._streams: set[torch.Stream] = set()
        self._bytes, self._budget = 0, _LEAST_BUDGET
        self._is_draining = False

    def install(self, undo: ExitStack) -> None:
        """Hooks what would leave the backlog unreadable, and is no op."""
        if self._session.options.guards:
            return
        patch(undo, UntypedStorage, "resize_", self._resize)
        for graph in devices.graph_classes():
            patch(undo, graph, "capture_begin", self._begin_capture)
            patch(undo, graph, "capture_end", self._end_capture)

    def may_take(self, op: Op, args: Any) -> bool:
        """False for an op that has to be checked before it runs, or whose values are wanted as it ends."""
        session = self._session
        if op.func is None or op.transfer or op.is_collective or op.is_opaque or op.kind in _VALIDATING:
            return False
        if op.base == "amp_update_scale" or (op.traits.chooses and any(role is Role.READ for _, role in op.arguments)):
            return False
        copies_bytes = op.base == "copy" and args[0].dtype == torch.uint8  # perhaps of floats, as `deepcopy` does
        wants_values = session.observers or session.options.watch or self._events.wants_statistics
        return not (copies_bytes or wants_values or session.options.guards)  # whose replay stops at the first harm

    def is_behind(self, tensor: Tensor) -> bool:
        """Whether an op on this tensor belongs here. Behind one op, all do: their arguments may come from it."""
        if self._entries or self._takes_cpu:
            return True
        is_on_device = devices.is_off_host(tensor)
        self.has_met_device |= is_on_device
        return is_on_device

    def keep_from(self, call: Call) -> bool:
        """Move our views of what the op will overwrite to a copy, unless that would take too much memory."""
        written = [operand for operand in call.written or () if operand.memory and operand.memory.key in self._held]
        at_risk = {key: self._held[key] for key in (operand.memory.key for operand in written if operand.memory)}
        size = sum(held.storage.nbytes() for held in at_risk.values() if held.views)
        size += sum(operand.given.nbytes for operand in call.written or () if operand.is_copy and call.is_regular)
        if self._bytes + size > self._budget:
            return False
        self._bytes += size
        for operand in written:
            if operand.role is Role.UPDATED and not operand.is_copy and operand.elements is not None:
                operand.elements, operand.is_copy = self._hold(operand.elements), True  # it may prove to be tainted
        for held in at_risk.values():
            if held.views:
                copy = held.storage.clone()
                for view in held.views:
                    view.set_(copy, view.storage_offset(), view.shape, view.stride())
                held.views = []
        return True

    def add(self, call: Call, first: Event, outputs: list[Output]) -> None:
        """Take over an op that has just run, and let go of the program's own tensors."""
        tensors = [each.given if each.is_copy and call.is_regular else each.elements for each in call.operands]
        tensors += [output.elements for output in outputs]
        distinct = {id(tensor): tensor for tensor in tensors if tensor is not None}
        views = {key: self._hold(tensor) for key, tensor in distinct.items()}
        for operand in call.operands:
            operand.elements = views.get(id(operand.elements), operand.elements)
            if not (operand.given.requires_grad or type(operand.given) is Parameter):  # else it may name some state
                operand.given = views.get(id(operand.given), operand.given)
        call.args = tuple(_among(views, call.args))
        if call.kwargs:
            call.kwargs = dict(zip(call.kwargs, _among(views, call.kwargs.values()), strict=True))
        outputs = [Output(views[id(output.elements)], *output[1:]) for output in outputs]
        for output in outputs:
            if output.summary is DUE and batches.has_range(output.elements):
                self._ranges[output.seq] = batches.start_range(output.elements)
        self._streams.update(devices.current_streams(_devices_of(distinct.values())))
        self._entries.append(_Entry(call, first, outputs, self._clock.now()))
        if len(self._entries) >= _MOST_OPS or self._bytes > self._budget or _is_urgent(call):
            self.drain()

    def await_copy(self, call: Call) -> None:
        """The op gave a result on the CPU. If that is a copy from a device, it may not have arrived yet."""
        devices.wait_for(_devices_of(operand.given for operand in call.operands))

    def drain(self) -> None:
        """Fetch the summaries, and finish each op. It may be called from any thread, with or without the lock."""
        session = self._session
        if not (session.is_open and (self._entries or self._events.waiting)):
            return
        with session.bookkeeping("the ops on a device"), private.as_within_an_op(), self._clock.turned_back():
            if self._is_draining:
                return
            entries = self._entries
            self._is_draining, self._entries = True, []
            try:
                summaries = {}
                with session.bookkeeping("a batch of summaries"):  # without them, each op reads its own
                    summaries = self._fetch(entries)
                for call, first, outputs, moment in entries:
                    self._clock.turn_to(moment)
                    try:
                        self._conclude(call, first, outputs, summaries)
                    except Exception as error:
                        session.failed(call.op.type.kernel, error)
            finally:
                self._is_draining, self._bytes = False, 0
                self._held, self._ranges, self._streams = {}, {}, set()
                self._events.release()

    def _fetch(self, entries: list[_Entry]) -> dict[int, Summary]:
        """In two rounds: the ranges, and then counts for what is not finite, such as a mask and the views of it."""
        # Not the whole device: one of its other streams may be waiting for another process, which waits for this one.
        for stream in self._streams:
            stream.synchronize()
            self._budget = max(self._budget, int(devices.peak_bytes(stream.device) * _SHARE_OF_PEAK))
        found = dict(zip(self._ranges, batches.finite_summaries(list(self._ranges.values())), strict=True))
        spoiled, to_count = set(), {}
        for output in (output for entry in entries for output in entry.outputs):
            memory = output.memory
            if output.seq in found and found[output.seq] is None:
                spoiled.add(memory.key)
            elif output.summary is not DUE_IF_TAINTED or not batches.has_range(output.elements):
                continue
            if memory.key in spoiled or (memory.taint and not memory.taint.is_unwritten):
                to_count[output.seq] = output.elements
        counted = zip(to_count, batches.counted_summaries(list(to_count.values())), strict=True)
        return {seq: summary for seq, summary in found.items() if summary} | dict(counted)

    def _hold(self, tensor: Tensor) -> Tensor:
        view, storage = tensor.detach(), tensor.untyped_storage()
        if (held := self._held.get(id(storage))) is None:
            held = self._held[id(storage)] = _Held(storage)
            self._bytes += 0 if type(tensor) is Parameter else storage.nbytes()  # which would live on anyway
        held.views.append(view)
        return view

    def _resize(self, resize: Callable[..., Any], storage: UntypedStorage, /, *args: Any, **kwargs: Any) -> Any:
        if id(storage) in self._held:  # FSDP frees a storage in this way
            self.drain()
        return resize(storage, *args, **kwargs)

    def _begin_capture(self, begin: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self.drain()
        begin(*args, **kwargs)
        self.is_capturing = True
        self._session.gap(GapId.CUDA_GRAPH, "the ops in a CUDA graph were not recorded", hides_harm=True, warns=True)

    def _end_capture(self, end: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self.is_capturing = False
        end(*args, **kwargs)


def _among(views: dict[int, Tensor], values: Iterable[Any]) -> list[Any]:
    """Arguments, with our views in the place of their tensors."""
    return [_among(views, value) if type(value) is list else views.get(id(value), value) for value in values]


def _devices_of(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if not tensor.is_cpu}


def _is_urgent(call: Call) -> bool:
    """After a read from a device, the program has waited anyway. And NumPy may write to its memory at any time."""
    for operand in call.operands:
        if operand.elements is None or operand.memory is None:
            continue
        if not operand.elements.is_cpu:
            if call.op.kind is Kind.READ:
                return True
        elif operand.memory.is_foreign and not operand.elements.untyped_storage().resizable():
            return True
    return False
