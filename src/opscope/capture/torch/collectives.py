"""Records what leaves through a collective, and what arrives.

A collective returns before its result has arrived, and to wait for it here could deadlock the job. The program itself
must wait before it uses the result, so that first use is when the result is looked at, as the event `received`.
"""

import sys
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from opscope.capture.exchanges import Exchange
from opscope.capture.lineage import Flow, by_blame
from opscope.capture.rules.follower import summary_within
from opscope.capture.rules.runs import Taint, TaintedElements
from opscope.capture.session import Session
from opscope.capture.sites import Place
from opscope.capture.torch import private
from opscope.capture.torch import values as tensor_ops
from opscope.capture.torch.calls import Call, Operand, Output
from opscope.capture.torch.events import Events
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.memory import Memories, Memory
from opscope.capture.torch.ops import Argument, Op, Role, pseudo_op
from opscope.capture.torch.storages import Region, covers_storage
from opscope.capture.torch.tracker import Tracker
from opscope.capture.torch.transfers import STAGE, WAIT, Split, Transfer, tensors_in
from opscope.capture.torch.values import as_real, elements_of, holds_floats, non_finite, summarize
from opscope.recording.vocabulary import Cause, Kind

_RECEIVED = pseudo_op("received", Kind.MOVE)
_STAGING = [Argument("inputs", Role.READ), Argument("out", Role.OVERWRITTEN)]
_MOST_SOURCES_TOLD_APART = 8


class Ops(Protocol):
    """What is needed of the recorder, since a collective's parts are recorded as ops."""

    @property
    def memories(self) -> Memories: ...

    @property
    def tracker(self) -> Tracker: ...

    def begin(self, op: Op, place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call: ...

    def end(self, call: Call, result: Any) -> None: ...

    def read(self, call: Call, position: int, tensors: list[Tensor]) -> None: ...


class _Own(NamedTuple):
    """A taint source in this process's own share of a result. Once it is kept, the tensors are flat."""

    flow: Flow
    mask: Tensor
    values: Tensor


@dataclass(eq=False)
class _Running:
    """One collective. Members are numbered within its group, and `ranks` gives their ranks in the job."""

    transfer: Transfer
    given: dict[str, Any]  # its arguments, less the tensors, which must not be kept alive
    group: str
    ranks: list[int]
    me: int
    sender: int | None
    receiver: int | None
    place: Place  # of its `received`
    seq: int = 0
    exchange: Exchange | None = None
    work: Any = None  # of a receive from any source, until that is known
    own: dict[int, list[_Own]] = field(default_factory=dict)  # by `Split.pair`

    @property
    def channel(self) -> str:
        if not self.transfer.is_paired:
            return f"{self.group}/{self.transfer.name}"
        return f"{self.group}/{self.sender} to {self.receiver}/{self.given.get('tag', 0)}"

    def split(self, side: str, tensor_count: int) -> Split:
        rows = self.given.get(f"{side}_split_sizes") or ()
        return Split(len(self.ranks), tensor_count, self.transfer.by_list, rows)


class _Awaited(NamedTuple):
    """One tensor that a collective will fill."""

    running: _Running
    storage: weakref.ref[torch.UntypedStorage]
    region: Region
    dtype: torch.dtype
    index: int  # type: ignore[assignment]
    split: Split | None


class Collectives:
    """Callers hold the session's lock."""

    def __init__(self, session: Session, recorder: Ops, locator: Locator, events: Events) -> None:
        self.awaited: dict[int, list[_Awaited]] = {}  # by storage
        self._session, self._recorder, self._locator, self._events = session, recorder, locator, events
        self._running: dict[int, _Running] = {}  # by call, between `before` and `after`
        self._from_anyone: list[_Running] = []

    def before(self, call: Call) -> None:
        if not isinstance(transfer := call.op.transfer, Transfer):
            return
        session, given = self._session, _arguments(call)
        running = self._running[id(call)] = self._describe(transfer, given)
        inputs = tensors_in(given.get(transfer.input or "")) if running.sender in (None, running.me) else []
        overwritten = tensors_in(given.get(transfer.output or ""))
        with private.unobserved():
            for tensor in overwritten:
                self._settle_tensor(tensor)
            self._recorder.read(call, call.op.positions.get(transfer.input or "", 0), inputs)
            call.started = time.perf_counter_ns()
            self._events.name(call)
            session.op_count += 1
            running.seq, site = self._events.add_without_output(call)
            self._locator.claim_nodes(call.op, site, call.node_number, inputs, ())
            self._learn_senders()
            if running.sender is not None or not transfer.is_paired:
                running.exchange = session.exchanges.begin(running.channel)
            split = running.split("input", len(inputs)) if transfer.splits_input else None
            for index, operand in enumerate(call.operands):
                if operand.taint and operand.elements is not None:
                    for flow, mask, _ in operand.taint.parts_in(operand.elements, operand.elements):
                        found = summary_within(operand.elements, mask, tensor_ops)
                        sent = session.lineage.carry(flow, running.seq, site, session.steps.current, found)
                        self._send(running, _Own(sent, mask, operand.elements), index, split)
            if transfer.name == "broadcast" and not inputs:
                self._keep_constants(running, overwritten)

    def after(self, call: Call, result: Any) -> None:
        if call.op.transfer == WAIT:
            return self._settle_tensor(result)
        if call.op.transfer == STAGE:
            # It copies into a slice of its second argument, which it returns, and its schema says nothing of that.
            op = replace(call.op, transfer=None, arguments=_STAGING, overwrites=True)
            copy = self._recorder.begin(op, call.place, (call.args[0], result[0]), {})
            copy.started, copy.duration = call.started, call.duration
            return self._recorder.end(copy, result[0])
        running = self._running.pop(id(call))
        transfer = running.transfer
        is_unchanged = running.sender == running.me and transfer.input == transfer.output
        if running.receiver not in (None, running.me) or is_unchanged:
            return
        if running.exchange is None:
            running.work = result
            self._from_anyone.append(running)
        outputs = tensors_in(_arguments(call)[transfer.output] if transfer.output else result)
        split = running.split("output", len(outputs)) if transfer.splits_output else None
        for index, tensor in enumerate(outputs):
            if elements_of(tensor) is tensor:
                self._await(running, tensor, index, split)

    def settle(self, memory: Memory, tensor: Tensor, *, only_views: bool = False) -> None:
        """`tensor` is about to be used, so whatever was to arrive in it has. A view may be taken sooner."""
        region = Region.of(tensor)
        for awaited in self.awaited.get(memory.key, [])[:]:
            if awaited.region.overlaps(region) and not (only_views and awaited.running.given.get("async_op", True)):
                self.awaited[memory.key].remove(awaited)
                with private.unobserved():
                    self._receive(awaited, memory)
        if not self.awaited.get(memory.key):
            self.awaited.pop(memory.key, None)

    def _describe(self, transfer: Transfer, given: dict[str, Any]) -> _Running:
        group = private.process_group(given.get("process_group", given.get("group_name")))
        ranks, me = torch.distributed.get_process_group_ranks(group), group.rank()
        self._session.facts["member"] = ranks[me]
        sender, receiver = given.get(transfer.sender or ""), given.get(transfer.receiver or "")
        if transfer.is_paired:
            sender, receiver = (me, receiver) if transfer.input else (sender, me)
        settings = {name: value for name, value in given.items() if name.endswith(("tag", "async_op", "split_sizes"))}
        place = self._locator.place(_RECEIVED, sys._getframe())
        return _Running(transfer, settings, group.group_name, ranks, me, sender, receiver, place)

    def _send(self, running: _Running, source: _Own, index: int, split: Split | None) -> None:
        assert running.exchange is not None
        mask = source.mask.flatten()
        if split is None:
            own, targets = slice(None), None if running.receiver is None else [running.ranks[running.receiver]]
        else:
            parts = {member: part for member, part in split.parts(index, source.mask.shape) if mask[part].any()}
            own, targets = parts.get(running.me, slice(0)), [running.ranks[member] for member in parts]
        if mask[own].numel():
            kept = _Own(source.flow, mask[own], as_real(source.values).flatten()[own].clone())
            running.own.setdefault(split.pair(index) if split else index, []).append(kept)
        self._session.exchanges.sent(running.exchange, source.flow, targets)

    def _keep_constants(self, running: _Running, tensors: list[Tensor]) -> None:
        """A buffer that begins as NaN or Inf on every rank is none the worse for being broadcast, as DDP does."""
        for index, tensor in enumerate(tensors):
            if elements_of(tensor) is tensor and (memory := self._recorder.memories.find(tensor)) and memory.taint:
                running.own[index] = [
                    _Own(flow, mask.flatten(), as_real(tensor).flatten().clone())
                    for flow, mask, _ in memory.taint.parts_in(tensor, tensor)
                    if flow.source.cause in (Cause.LITERAL, Cause.ALLOWED)
                ]

    def _learn_senders(self) -> None:
        """Number the receives from any source that have ended, before any later one from the same sender."""
        for running in self._from_anyone[:]:
            if (sender := private.sender_of(running.work)) >= 0:
                running.sender, running.work = sender, None
                running.exchange = self._session.exchanges.begin(running.channel)
                self._from_anyone.remove(running)

    def _await(self, running: _Running, tensor: Tensor, index: int, split: Split | None) -> None:
        memories, storage = self._recorder.memories, tensor.untyped_storage()
        memory = memories.find(tensor) or memories.add(storage, running.seq, holds_floats(tensor))
        memory.written(tensor, running.seq, is_whole=False)
        # The native tap leaves to Python any op on a storage that is in pieces.
        memory.pieces = memory.pieces or {Region.of(tensor): running.seq}
        if tensor.numel():
            key = memory.key
            held = weakref.ref(storage, lambda _: self.awaited.pop(key, None))
            self.awaited.setdefault(key, []).append(
                _Awaited(running, held, Region.of(tensor), tensor.dtype, index, split)
            )

    def _settle_tensor(self, tensor: Tensor) -> None:
        if self.awaited and elements_of(tensor) is tensor and (memory := self._recorder.memories.find(tensor)):
            self.settle(memory, tensor)

    def _receive(self, awaited: _Awaited, memory: Memory) -> None:
        running, region, storage = awaited.running, awaited.region, awaited.storage()
        if storage is None or storage.nbytes() < region.end:  # freed unread, as FSDP does
            return
        strides = [stride // region.item_size for stride in region.strides]
        tensor = torch.empty(0, dtype=awaited.dtype, device=storage.device)
        tensor.set_(storage, region.start // region.item_size, region.shape, strides)
        call, summary = Call(_RECEIVED, running.place, started=time.perf_counter_ns()), summarize(tensor)
        self._events.name(call)
        seq, site = self._events.add(call, 0, tensor, tensor, summary, [], (running.seq,))
        memory.written(tensor, seq, is_whole=covers_storage(tensor))
        target = Operand(0, None, Role.OVERWRITTEN, tensor, tensor, memory, (), memory.taint)
        output = Output(tensor, memory, seq, site, summary, [], None, target)
        self._learn_senders()
        parts = tuple(TaintedElements(*share) for share in self._share_out(awaited, output)) if summary.bad else ()
        self._recorder.tracker.store(call, output, Taint(parts) if parts else None)

    def _share_out(self, awaited: _Awaited, output: Output) -> Iterator[tuple[Flow, Tensor]]:
        """What this process put in keeps its history. The rest was received: its NaN and its Inf, from each source."""
        running, split, session, shape = awaited.running, awaited.split, self._session, output.elements.shape
        where = output.seq, output.site, session.steps.current
        values, rest = as_real(output.elements).flatten(), non_finite(output.elements).flatten()
        parts = dict(split.parts(awaited.index, shape)) if split else {}
        own = parts.get(running.me, slice(0)) if split else slice(None)
        taint_sources = running.own.get(split.pair(awaited.index) if split else awaited.index, [])
        for source in sorted(taint_sources, key=lambda source: by_blame(source.flow)):
            if source.mask.shape == rest[own].shape:
                is_same = (values[own] == source.values) | (values[own].isnan() & source.values.isnan())
                mask = torch.zeros_like(rest)
                mask[own] = rest[own] & source.mask & is_same
                if mask.any():
                    rest &= ~mask
                    yield (
                        session.lineage.carry(source.flow, *where, summary_within(values, mask, tensor_ops)),
                        mask.view(shape),
                    )
        for members, within in _sources(running, parts, rest):
            for mask in (within & values.isnan(), within & values.isinf()):
                if mask.any():
                    assert running.exchange is not None
                    sources, found = (
                        [running.ranks[member] for member in members],
                        summary_within(values, mask, tensor_ops),
                    )
                    flow = session.exchanges.received(
                        running.exchange, sources, *where, found, adds=running.transfer.adds
                    )
                    flow.is_scaled = self._recorder.tracker.may_be_scaled(output.elements)
                    yield flow, mask.view(shape)


def _arguments(call: Call) -> dict[str, Any]:
    return dict(zip(call.op.positions, call.args, strict=False)) | call.kwargs


def _sources(running: _Running, parts: dict[int, slice], bad: Tensor) -> Iterator[tuple[list[int], Tensor]]:
    """The members that elements of the flat mask `bad` can have come from, with those elements."""
    if not parts:
        yield list(range(len(running.ranks))) if running.sender is None else [running.sender], bad
        return
    members = [member for member, part in parts.items() if bad[part].any()]
    for group in [members] if len(members) > _MOST_SOURCES_TOLD_APART else [[member] for member in members]:
        mask = torch.zeros_like(bad)
        for member in group:
            mask[parts[member]] = bad[parts[member]]
        yield group, mask
