"""Ops on an accelerator that have run, and whose values have yet to be looked at: to look is to wait for the device.

Such an op gets its name and edges at once, and its tensors are held. The rest is done for many ops together, in their
order, on the tensors as they were when each ran.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from opscope.capture.moment import Clock
from opscope.capture.patches import patch
from opscope.capture.rules.runs import Event
from opscope.capture.session import Session
from opscope.capture.torch import batches, devices, native, overwrites, private
from opscope.capture.torch.calls import Call, Operand, Output
from opscope.capture.torch.entries import MOST_OPS, Entry, NativeEntries, Summaries
from opscope.capture.torch.events import DUE, DUE_IF_TAINTED
from opscope.capture.torch.holdings import Holdings, NativeHoldings, Target
from opscope.capture.torch.memory import Memories
from opscope.capture.torch.native_memory import NativeMemories
from opscope.capture.torch.ops import Op, Role
from opscope.capture.torch.storages import has_storage
from opscope.capture.torch.values import holds_floats
from opscope.recording.vocabulary import GapId, Kind

_FOR_TESTS = "OPSCOPE_CPU_AS_ACCELERATOR"
_LEAST_BUDGET = 128 * 2**20
_SHARE_OF_PEAK = 0.1
_SHARE_HELD = 7 / 8  # of the budget. The reduction works in the rest
# Given a NaN, these may fail an assertion on the device, after which nothing can be fetched from it.
_VALIDATING = (Kind.LINALG, Kind.LOSS)

Conclude = Callable[[Call, Event, list[Output], Summaries], None]


class Backlog:
    """`conclude` finishes an op, given the summaries that were fetched. Callers hold the session's lock.

    `native/backlog.h` keeps the ops that the native tap has recorded.
    """

    # The native tap reads these where they lie.
    __slots__ = ("__dict__", "entries", "has_met_device", "is_capturing", "is_draining", "takes_cpu")

    def __init__(self, session: Session, clock: Clock, memories: Memories, conclude: Conclude) -> None:
        self.has_met_device = self.takes_cpu = bool(os.environ.get(_FOR_TESTS))
        self.is_capturing = False  # ops now only build a CUDA graph, and to wait for the device would spoil it
        self.is_draining = False
        self.entries: list[Entry] = []
        self._session, self._clock, self._conclude = session, clock, conclude
        self.native: NativeEntries | None = None
        if isinstance(memories, NativeMemories):
            self.native = NativeEntries(native.extension, self, session, clock, memories, self._may_wait)
        self._holdings: Holdings | NativeHoldings = self.native.holdings if self.native else Holdings()
        self._streams: set[torch.Stream] = set()
        self._device_hooks = ExitStack()
        self._has_seen_overwrite = False
        self._set_budget(_LEAST_BUDGET)

    def install(self, undo: ExitStack) -> None:
        """Hooks what would leave the backlog unreadable, and is no op."""
        undo.callback(self._let_go)
        if self._session.options.guards:
            return
        patch(undo, UntypedStorage, "resize_", self._resize)
        for graph in devices.graph_classes():
            patch(undo, graph, "capture_begin", self._begin_capture)
            patch(undo, graph, "capture_end", self._end_capture)
        if self.has_met_device:
            self._meet_device()

    def may_take(self, op: Op, args: Any) -> bool:
        """False for an op that has to be checked before it runs, or whose values are wanted as it ends."""
        copies_bytes = op.base == "copy" and args[0].dtype == torch.uint8  # perhaps of floats, as `deepcopy` does
        return self._may_wait(op) and not (copies_bytes or self._session.observers)

    def is_behind(self, tensor: Tensor) -> bool:
        """Whether an op on this tensor belongs here. Behind one op, all do: their arguments may come from it."""
        if self.has_met_device and (self.takes_cpu or self._count()):
            return True
        is_on_device = devices.is_off_host(tensor)
        if is_on_device and not self.has_met_device:
            self._meet_device()
        return is_on_device

    def keep_from(self, call: Call, wanted: list[Operand]) -> bool:
        """Move our views of what the op will overwrite to a copy, unless that would take too much memory.

        The caller needs the old values of `wanted`, and copies those that are not `is_copy` afterwards.
        """
        targets, is_wanted = {}, set(wanted)
        for own in call.written or ():
            if own.elements is not None and own.memory:
                targets[own] = Target(own.elements, own.role is Role.UPDATED, own in is_wanted)
        if (old := self._holdings.keep(list(targets.values()))) is None:
            return False
        for operand, before in zip(targets, old, strict=True):
            if before is not None:
                operand.elements, operand.is_copy = before, True  # it may prove to be tainted
        return True

    def add(self, call: Call, first: Event, outputs: list[Output]) -> None:
        """Take over an op that has just run, and let go of the program's own tensors."""
        holdings = self._holdings
        tensors = [each.given if each.is_copy and call.is_regular else each.elements for each in call.operands]
        tensors += [output.elements for output in outputs]
        distinct = {id(tensor): tensor for tensor in tensors if tensor is not None}
        fragile = set() if _can_run_again(call) else {id(own.elements) for own in outputs if _has_values_due(own)}
        views = {key: holdings.hold(tensor, is_fragile=key in fragile) for key, tensor in distinct.items()}
        for operand in call.operands:
            operand.elements = views.get(id(operand.elements), operand.elements)
            if not (operand.given.requires_grad or type(operand.given) is Parameter):  # else it may name some state
                operand.given = views.get(id(operand.given), operand.given)
        call.args = tuple(_among(views, call.args))
        if call.kwargs:
            call.kwargs = dict(zip(call.kwargs, _among(views, call.kwargs.values()), strict=True))
        outputs = [Output(views[id(output.elements)], *output[1:]) for output in outputs]
        self._streams.update(devices.current_streams(_devices_of(distinct.values())))
        self.entries.append(Entry(call, first, outputs, self._clock.now()))
        if self._count() >= MOST_OPS or holdings.bytes > holdings.limit or _is_urgent(call):
            self.drain()

    def await_copy(self, call: Call) -> None:
        """The op gave a result on the CPU. If that is a copy from a device, it may not have arrived yet."""
        devices.wait_for(_devices_of(operand.given for operand in call.operands))

    def drain(self) -> None:
        """Fetch the summaries, and finish each op. It may be called from any thread, with or without the lock."""
        session = self._session
        if not (self.has_met_device and session.is_open and (self._count() or session.writer.due_from is not None)):
            return
        with session.bookkeeping("the ops on a device"), private.as_within_an_op(), self._clock.turned_back():
            if self.is_draining:
                return
            entries, summaries = self.entries, Summaries()
            self.is_draining, self.entries = True, []
            try:
                with session.bookkeeping("a batch of summaries"):  # without them, each op reads its own
                    self._fetch(entries, summaries)
                for call, first, outputs, moment in self._in_order(entries, summaries):
                    self._clock.turn_to(moment)
                    try:
                        if _may_need_values(call, outputs, summaries):
                            self._prepare(call, outputs, summaries)
                        self._conclude(call, first, outputs, summaries)
                    except Exception as error:
                        session.failed(call.op.type.kernel, error)
            finally:
                self._forget()
                session.writer.release()

    def _may_wait(self, op: Op) -> bool:
        if op.func is None or op.transfer or op.is_collective or op.is_opaque or op.kind in _VALIDATING:
            return False
        if op.base == "amp_update_scale" or (op.traits.chooses and any(role is Role.READ for _, role in op.arguments)):
            return False
        options = self._session.options
        return not (
            options.watch or options.detail == "stats" or options.guards
        )  # whose replay stops at the first harm

    def _count(self) -> int:
        return len(self.entries) + (len(self.native.table) if self.native else 0)

    def _set_budget(self, budget: int) -> None:
        self._budget, self._holdings.limit = budget, int(budget * _SHARE_HELD)

    def _fetch(self, entries: list[Entry], summaries: Summaries) -> None:
        """In two rounds: the ranges, and then counts for what is not finite, such as a mask and the views of it.

        The native tap's entries that need the second round are added to `entries`.
        """
        # Not the whole device: one of its other streams may be waiting for another process, which waits for this one.
        for stream in self._streams.union(self.native.streams() if self.native else ()):
            stream.synchronize()
            self._set_budget(max(self._budget, int(devices.peak_bytes(stream.device) * _SHARE_OF_PEAK)))
        due = [output for entry in entries for output in entry.outputs if _has_values_due(output)]
        due = [output for output in due if batches.has_range(output.elements)]
        measure = self.native.measure if self.native else batches.finite_summaries
        found = measure([output.elements for output in due], self._budget - self._holdings.bytes)
        summaries |= {output.seq: summary for output, summary in zip(due, found, strict=True) if summary}
        if self.native:
            storages = (output.memory() for output in due if output.seq not in summaries)
            entries += self.native.take_spoiled([own for own in storages if own is not None], summaries)
            entries.sort(key=lambda entry: entry.first[0])
        spoiled, to_count = set(), {}
        for output in (own for entry in entries for own in entry.outputs if batches.has_range(own.elements)):
            memory = output.memory
            if output.summary is DUE and output.seq not in summaries:
                spoiled.add(memory.key)
            elif output.summary is not DUE_IF_TAINTED:
                continue
            if memory.key in spoiled or (memory.taint and not memory.taint.is_unwritten):
                to_count[output.seq] = output.elements
        summaries |= zip(to_count, batches.counted_summaries(list(to_count.values())), strict=True)

    def _in_order(self, entries: list[Entry], summaries: Summaries) -> Iterator[Entry]:
        for entry in entries:
            yield from self.native.take_before(entry.first[0], summaries) if self.native else ()
            yield entry
        yield from self.native.take_before(sys.maxsize, summaries) if self.native else ()

    def _prepare(self, call: Call, outputs: list[Output], summaries: Summaries) -> None:
        """Give the rules what the op had. A taint is laid out as its storage is, so each copy needs its own."""
        for memory in filter(None, [own.memory for own in call.operands] + [own.memory for own in outputs]):
            if (storage := memory()) is not None:
                self._holdings.separate(storage)
        for output in outputs:
            found = summaries.get(output.seq)
            if output.summary is DUE and found and found.bad and overwrites.is_new(call, output):
                if own := overwrites.own_summary(call, output, found):
                    summaries[output.seq] = own
                    self._has_seen_overwrite |= not own.bad
                elif self._has_seen_overwrite:
                    call.doubt = overwrites.DOUBT

    def _forget(self) -> None:
        self.is_draining, self._streams = False, set()
        if self.native:
            self.native.table.clear()
        self._holdings.clear()

    def _let_go(self) -> None:
        """The native side refers to this object, in a cycle that the garbage collector cannot see."""
        self._device_hooks.close()
        with self._session.lock:
            self._forget()
            self.native = None

    def _meet_device(self) -> None:
        self.has_met_device = True
        if not self._session.options.guards:
            patch(self._device_hooks, Tensor, "data_ptr", self._give_address)

    def _give_address(self, data_ptr: Callable[..., int], tensor: Tensor, /) -> int:
        """That is how Triton's kernels get their arguments. If one writes there, it must not change what an op gave."""
        if not torch.compiler.is_compiling() and self._count() and not (self.is_capturing or self.is_draining):
            with self._session.bookkeeping("a tensor's address"):
                if has_storage(tensor) and self._holdings.is_fragile(tensor.untyped_storage()):
                    with private.as_within_an_op():
                        is_kept = self._holdings.keep([Target(tensor)]) is not None
                    if not is_kept:
                        self.drain()
        return data_ptr(tensor)

    def _resize(self, resize: Callable[..., Any], storage: UntypedStorage, /, *args: Any, **kwargs: Any) -> Any:
        if self._holdings.holds(storage):  # FSDP frees a storage in this way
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


def _has_values_due(output: Output) -> bool:
    return output.summary is DUE and holds_floats(output.elements)


def _can_run_again(call: Call) -> bool:
    return not call.op.may_draw and all(own.is_copy for own in call.written or () if own.role is Role.UPDATED)


def _may_need_values(call: Call, outputs: list[Output], summaries: Summaries) -> bool:
    for output in outputs:
        if output.memory.taint or (output.summary is DUE and _may_be_bad(output, summaries)):
            return True
    return any(operand.memory and operand.memory.taint for operand in call.operands)


def _may_be_bad(output: Output, summaries: Summaries) -> bool:
    summary = summaries.get(output.seq)
    return holds_floats(output.elements) if summary is None else bool(summary.bad)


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
