"""Ops on an accelerator that have run, and whose values have yet to be looked at: to look is to wait for the device.

Such an op gets its name and edges at once, and its tensors are held. The rest is done for many ops together, in their
order, on the tensors as they were when each ran.
"""

import os
from collections import defaultdict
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
from opscope.capture.torch import batches, devices, op_runs, private
from opscope.capture.torch.calls import Call, Operand, Output
from opscope.capture.torch.events import DUE, DUE_IF_TAINTED, Events
from opscope.capture.torch.ops import Op, Role
from opscope.capture.torch.storages import covers_storage, flat
from opscope.capture.torch.values import NATIVE_FLOATS, holds_floats, summarize
from opscope.recording.summary import FINITE, Summary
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


class _Copy(NamedTuple):
    """Of one storage, as a part of a tensor that has the copies of several."""

    part: Tensor
    views: list[Tensor]


Conclude = Callable[[Call, Event, list[Output], dict[int, Summary]], None]


class Backlog:
    """`conclude` finishes an op, given the summaries that were fetched, by `seq`. Callers hold the session's lock."""

    def __init__(self, session: Session, clock: Clock, events: Events, conclude: Conclude) -> None:
        self._takes_cpu = bool(os.environ.get(_FOR_TESTS))
        self.has_met_device = self._takes_cpu
        self.is_capturing = False  # ops now only build a CUDA graph, and to wait for the device would spoil it
        self._session, self._clock, self._events, self._conclude = session, clock, events, conclude
        self._entries: list[_Entry] = []
        self._copies = defaultdict[int, list[_Copy]](list)  # by the storage that was overwritten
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

    def keep_from(self, call: Call, wanted: list[Operand]) -> bool:
        """Move our views of what the op will overwrite to a copy, unless that would take too much memory.

        The caller needs the old values of `wanted`, and copies those that are not `is_copy` afterwards.
        """
        keys = dict.fromkeys(operand.memory.key for operand in call.written or () if operand.memory)
        at_risk = {key: held for key in keys if (held := self._held.get(key))}
        others = [
            own.elements for own in wanted if own.elements is not None and own.memory and own.memory.key not in at_risk
        ]
        size = sum(held.storage.nbytes() for held in at_risk.values()) + sum(tensor.nbytes for tensor in others)
        if self._bytes + size > self._budget:
            return False
        self._bytes += size
        for storage in (tensor.untyped_storage() for tensor in others if covers_storage(tensor)):
            at_risk[id(storage)] = _Held(storage)
        for operand in call.written or ():
            held = at_risk.get(operand.memory.key) if operand.memory else None
            if held and operand.role is Role.UPDATED and operand.elements is not None:
                operand.elements, operand.is_copy = operand.elements.detach(), True  # it may prove to be tainted
                held.views.append(operand.elements)
        self._move_to_copies([held for held in at_risk.values() if held.views])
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
                        if _may_need_values(call, outputs, summaries):
                            self._prepare(call, outputs, summaries)
                        self._conclude(call, first, outputs, summaries)
                    except Exception as error:
                        session.failed(call.op.type.kernel, error)
            finally:
                self._is_draining, self._bytes = False, 0
                self._held, self._copies, self._streams = {}, defaultdict(list), set()
                self._events.release()

    def _fetch(self, entries: list[_Entry]) -> dict[int, Summary]:
        """In two rounds: the ranges, and then counts for what is not finite, such as a mask and the views of it."""
        # Not the whole device: one of its other streams may be waiting for another process, which waits for this one.
        for stream in self._streams:
            stream.synchronize()
            self._budget = max(self._budget, int(devices.peak_bytes(stream.device) * _SHARE_OF_PEAK))
        outputs = [output for entry in entries for output in entry.outputs if batches.has_range(output.elements)]
        due = {output.seq: output.elements for output in outputs if output.summary is DUE}
        ranges = batches.Ranges(room=self._budget - self._bytes)
        ranges.start(due.values())
        found = dict(zip(due, ranges.fetch(), strict=True))
        spoiled, to_count = set(), {}
        for output in outputs:
            memory = output.memory
            if output.seq in found and found[output.seq] is None:
                spoiled.add(memory.key)
            elif output.summary is not DUE_IF_TAINTED:
                continue
            if memory.key in spoiled or (memory.taint and not memory.taint.is_unwritten):
                to_count[output.seq] = output.elements
        counted = zip(to_count, batches.counted_summaries(list(to_count.values())), strict=True)
        return {seq: summary for seq, summary in found.items() if summary} | dict(counted)

    def _move_to_copies(self, at_risk: list[_Held]) -> None:
        """Small storages are copied together, end to end."""
        alike = defaultdict[tuple[torch.device, torch.dtype], list[_Held]](list)
        for held in at_risk:
            dtype, size = held.views[0].dtype, held.storage.nbytes()
            is_plain = size % dtype.itemsize == 0 and all(view.dtype is dtype for view in held.views)
            if len(at_risk) > 1 and is_plain and dtype in NATIVE_FLOATS and 0 < size <= batches.LARGEST_JOINED:
                alike[held.storage.device, dtype].append(held)
            else:
                _move(held.views, held.storage.clone(), 0)
                held.views = []
        for (_, dtype), group in alike.items():
            wholes = [flat(held.storage, dtype) for held in group]
            joined = torch.cat(wholes)
            for held, part in zip(group, joined.split([whole.numel() for whole in wholes]), strict=True):
                _move(held.views, joined.untyped_storage(), part.storage_offset())
                self._copies[id(held.storage)].append(_Copy(part, held.views))
                held.views = []

    def _prepare(self, call: Call, outputs: list[Output], summaries: dict[int, Summary]) -> None:
        """Give the rules what the op had. A taint is laid out as its storage is, so each copy needs its own."""
        for memory in filter(None, [own.memory for own in call.operands] + [own.memory for own in outputs]):
            for part, views in self._copies.pop(memory.key, ()):
                _move(views, part.clone().untyped_storage(), -part.storage_offset())
        for output in outputs:
            if _may_be_overwritten(call, output, summaries) and (again := _summary_of_rerun(call, output)):
                summaries[output.seq] = again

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


def _move(views: list[Tensor], storage: UntypedStorage, shift: int) -> None:
    for view in views:
        view.set_(storage, view.storage_offset() + shift, view.shape, view.stride())


def _may_need_values(call: Call, outputs: list[Output], summaries: dict[int, Summary]) -> bool:
    for output in outputs:
        if output.memory.taint or (output.summary is DUE and _may_be_bad(output, summaries)):
            return True
    return any(operand.memory and operand.memory.taint for operand in call.operands)


def _may_be_bad(output: Output, summaries: dict[int, Summary]) -> bool:
    summary = summaries.get(output.seq)
    return holds_floats(output.elements) if summary is None else bool(summary.bad)


def _may_be_overwritten(call: Call, output: Output, summaries: dict[int, Summary]) -> bool:
    """Its NaN is new. It was measured late, so it may be that of a kernel that is no op, and that wrote to it since."""
    if output.summary is not DUE or not summaries.get(output.seq, FINITE).bad or not call.is_regular:
        return False
    is_explained = any(own.before is None or (own.memory and own.memory.taint) for own in output.inputs)
    return not is_explained and call.non_finite_scalar(output.index) is None


def _summary_of_rerun(call: Call, output: Output) -> Summary | None:
    """If the op can run again, and then gives a finite result."""
    if (rerun := op_runs.giving(call, output).rerun) is None:
        return None
    try:
        result = rerun([operand.before for operand in output.inputs])[0]
    except RuntimeError:  # there may be no memory for it
        return None
    return None if result is None or (summary := summarize(result)).bad else summary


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
