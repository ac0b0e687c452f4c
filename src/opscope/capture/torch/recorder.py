"""Turns each op into events. This is the hot path: anything about a non-finite value is passed on."""

import dataclasses
import functools
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from opscope.capture.observers import Seen, tensor_info
from opscope.capture.session import Session
from opscope.capture.sites import Site
from opscope.capture.torch import private, values
from opscope.capture.torch.calls import Call, Operand, Output
from opscope.capture.torch.elements import is_unwritten
from opscope.capture.torch.harm import Event, HarmChecks
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.memory import Memories, Memory, covers_storage
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.ops import Argument, Op, Role, pseudo_op
from opscope.capture.torch.tracker import Tracker
from opscope.capture.torch.values import can_be_non_finite, elements_of, summarize
from opscope.recording.summary import FINITE, UNMEASURED, Summary
from opscope.recording.vocabulary import Cause, Kind, Phase

_READ, _UPDATED, _OVERWRITTEN, _ATTRIBUTE = Role.READ, Role.UPDATED, Role.OVERWRITTEN, Role.ATTRIBUTE
_INPUT = pseudo_op("input", Kind.INPUT)
_UNNAMED = Argument("", Role.READ)
_RUNNING_STATISTICS = ("running_mean", "running_var")
# An in-place op destroys the input that would explain a birth, so a small one is copied first.
_LARGEST_PRECAUTION = 2**18
_LARGEST_INPUT_SCANNED = 2**30  # a larger one is likely mapped from disk; its slices are checked when they are used
_LARGEST_WATCHED = 2**29


class Recorder:
    """Callers hold the session's lock."""

    def __init__(self, session: Session, modules: Modules, locator: Locator) -> None:
        self.memories = Memories()
        self.tracker = Tracker(session, self.memories)
        self.harm = HarmChecks(session, self.memories, modules, self.tracker, self.mark)
        self.last_read_at = 0
        self.has_missed_ops = False
        self._session, self._locator = session, locator
        self._wants_statistics = session.options.detail == "stats"

    def begin(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None) -> Call | None:
        place = self._locator.place(op, frame)
        if not self._session.is_in_window:
            self._locator.begin_counting_nodes()
            return None
        call = Call(op, place, args, kwargs, [])
        call.node_number = private.next_node_number()
        given: Iterable[tuple[int, Any]] = enumerate(args)
        if kwargs:
            given = [*given, *((op.positions.get(name, len(args)), value) for name, value in kwargs.items())]
        attributes, arguments = [], op.arguments
        for position, value in given:
            name, role = arguments[position] if arguments else _UNNAMED
            if role is _ATTRIBUTE:
                attributes.append((name, value))
            elif role is Role.IGNORED or value is None:
                continue
            elif isinstance(value, Tensor):
                if op.training_flag is not None and name in _RUNNING_STATISTICS and args[op.training_flag]:
                    role = _UPDATED
                self._add_operand(call, position, None, role, value)
            elif isinstance(value, list | tuple):
                for index, item in enumerate(value):
                    if isinstance(item, Tensor):
                        self._add_operand(call, position, index, role, item)
            elif name and isinstance(value, int | float | complex):
                attributes.append((name, value))
        call.attributes = tuple(attributes)
        if call.is_tainted and op.func is not None:
            with private.unobserved():
                self.harm.before_op(call)
        if op.base == "amp_update_scale":
            self.harm.scale_updating(call)
        return call

    def end(self, call: Call, result: Any) -> None:
        op, session = call.op, self._session
        call.node, call.iteration = session.sites.next_node(call.place, session.steps.lap)
        session.op_count += 1
        first: Event | None = None
        outputs: list[Output] = []
        for slot, (tensor, target, index) in enumerate(_results(call, result)):
            event, output = self._record(call, slot, tensor, target, index)
            first = first or event
            if output is not None:
                outputs.append(output)
        first = first or self._emit(call, None, None, UNMEASURED, call.operands)
        self._locator.claim_nodes(call, first[1])
        if op.kind == Kind.READ:
            self.last_read_at = session.op_count
        if op.is_opaque:
            session.gap(f"the ops inside {op.type.op} are recorded as that one op", hides_harm=False)
        if call.is_tainted and op.kind != Kind.VIEW:
            with private.unobserved():
                floats = [output.summary for output in outputs if can_be_non_finite(output.elements)]
                finite = bool(floats) and not any(summary.bad for summary in floats)
                self.harm.after_op(call, first, outputs)
                self.tracker.used(call, first[1], results_are_finite=finite)

    def mark(self, call: Call) -> Event:
        call.node, call.iteration = self._session.sites.next_node(call.place, self._session.steps.lap)
        marker = dataclasses.replace(call, started=time.perf_counter_ns())
        return self._emit(marker, None, None, UNMEASURED, call.operands)

    def observe(self, op: Op, tensors: Iterable[Tensor], frame: FrameType | None) -> Call | None:
        """A use of tensors that is no op to PyTorch. Their values are looked at afresh, whoever wrote them."""
        plain = [inner for tensor in tensors for inner in private.unwrapped(tensor)]
        call = self.begin(op, (plain,), {}, frame)
        if call is not None:
            self._look_for_unseen_writes(call, call.operands)
        return call

    def fed(self, tensors: Iterable[tuple[str, Tensor]], frame: FrameType | None) -> None:
        """Note which events hold the arguments of a call of the model."""
        call = Call(_INPUT, self._locator.place(_INPUT, frame))
        for name, tensor in tensors:
            for inner in private.unwrapped(tensor):
                self._add_operand(call, 0, None, _READ, inner)
                for seq in call.operands[-1].producers[:1]:
                    self._session.writer.add("feeds", step=self._session.steps.current, seq=seq, name=name)

    def _add_operand(self, call: Call, position: int, index: int | None, role: Role, tensor: Tensor) -> None:
        elements = elements_of(tensor)
        if elements is None:
            call.is_regular = False
            call.operands.append(Operand(position, index, role, tensor, None, None, (), None))
            return
        if elements is not tensor:
            call.is_regular = False
        memory = self.memories.by_storage.get(id(elements.untyped_storage()))
        if role is _OVERWRITTEN:
            call.operands.append(
                Operand(position, index, role, tensor, elements, memory, (), memory.taint if memory else None)
            )
            return
        if memory is None:
            memory = self._discover(elements, call, self._cause_of_strangers())
        taint = memory.taint
        operand = Operand(position, index, role, tensor, elements, memory, memory.producers(elements), taint)
        call.operands.append(operand)
        if taint is not None:
            call.is_tainted = True
        if role is _UPDATED and not call.op.reshapes and can_be_non_finite(elements):
            is_cheap = call.place.phase == Phase.FORWARD and elements.nbytes <= _LARGEST_PRECAUTION
            if taint is not None or is_cheap:
                operand.elements, operand.is_copy = elements.clone(), True

    def _record(
        self, call: Call, slot: int, tensor: Tensor, target: Operand | None, index: int | None
    ) -> tuple[Event, Output | None]:
        op, inputs = call.op, _inputs(call, index)
        elements = elements_of(tensor)
        if elements is None:
            self._note_unreadable(tensor)
            return self._emit(call, slot, tensor, UNMEASURED, inputs), None
        if elements is not tensor:
            call.is_regular = False
        storage = elements.untyped_storage()
        memory = self.memories.by_storage.get(id(storage))
        holds_floats = can_be_non_finite(elements)
        if op.kind == Kind.EMPTY:
            summary = UNMEASURED if holds_floats else FINITE
        elif memory is not None and (target is None or op.reshapes) and (memory.holds_floats or not holds_floats):
            return self._record_view(call, slot, tensor, elements, memory, inputs), None
        elif op.kind == Kind.INPUT or (memory is not None and (target is None or op.reshapes)):
            output = self._enter(call, elements, Cause.DATA)
            return (output.seq, output.site), None
        else:
            summary = summarize(elements)
            if summary.nan or summary.pos_inf or summary.neg_inf:
                self._look_for_unseen_writes(call, inputs)
        is_whole = memory is None or covers_storage(elements)
        earlier = () if is_whole or memory is None else memory.crowded_writers()
        seq, site = self._emit(call, slot, tensor, summary, inputs, elements, earlier)
        if memory is None:
            memory = self.memories.add(storage, seq, holds_floats=holds_floats)
        else:
            memory.written(elements, seq, is_whole=is_whole)
        if not (call.is_tainted or memory.taint or op.kind in (Kind.EMPTY, Kind.CAST) or summary.bad):
            return (seq, site), None
        output = Output(elements, memory, seq, site, summary, inputs, index, target)
        self._follow(call, output)
        return (seq, site), output

    def _follow(self, call: Call, output: Output) -> None:
        if call.op.kind == Kind.EMPTY:
            if can_be_non_finite(output.elements):
                self.tracker.allocated(output)
        elif output.summary.bad or output.memory.taint:
            with private.unobserved():
                flows = self.tracker.produced(call, output)
                if flows and output.target is not None:
                    self.harm.written(call, output, flows)
        if call.op.base == "copy" and output.elements.dtype == torch.uint8 and output.inputs:
            source = output.inputs[0]
            if source.given.dtype == torch.uint8 and source.memory is not None and source.memory.holds_floats:
                output.memory.holds_floats = True
                self.tracker.copied_bytes(source, output)

    def _record_view(
        self, call: Call, slot: int, tensor: Tensor, elements: Tensor, memory: Memory, inputs: list[Operand]
    ) -> Event:
        taint, summary = memory.taint, FINITE
        if taint is not None and is_unwritten(taint):
            summary = UNMEASURED
        elif taint is not None or self._wants_statistics:
            summary = summarize(elements)
        # A view of part of a storage that was written in pieces depends on those pieces alone.
        own = memory.producers(elements) if memory.pieces or not inputs else ()
        event = self._emit(call, slot, tensor, summary, [] if own else inputs, elements, own)
        if not memory.pieces:
            memory.viewed(elements, event[0])
        return event

    def _enter(self, call: Call, elements: Tensor, cause: Cause) -> Output:
        """Record a tensor whose values come from outside the recorded ops."""
        summary = summarize(elements) if elements.nbytes <= _LARGEST_INPUT_SCANNED else UNMEASURED
        seq, site = self._emit(call, 0, elements, summary, [], elements)
        memory = self.memories.find(elements)
        if memory is None:
            memory = self.memories.add(elements.untyped_storage(), seq, holds_floats=False)
        else:
            memory.written(elements, seq, is_whole=covers_storage(elements))
        memory.is_foreign |= cause != Cause.OUTSIDE
        # Until all of it has been looked at, each float view of it enters in its own right.
        memory.holds_floats |= can_be_non_finite(elements) and (covers_storage(elements) or call.op is _INPUT)
        output = Output(elements, memory, seq, site, summary, [], None, None)
        if summary.bad:
            with private.unobserved():
                self.tracker.entered(call, output, cause)
        return output

    def _discover(self, elements: Tensor, user: Call, cause: Cause) -> Memory:
        place = self._locator.beside(user.place, _INPUT)
        call = Call(_INPUT, place, started=time.perf_counter_ns())
        call.node, call.iteration = self._session.sites.next_node(place, self._session.steps.lap)
        return self._enter(call, elements, cause).memory

    def _cause_of_strangers(self) -> Cause:
        if self.has_missed_ops:
            return Cause.OUTSIDE
        return Cause.EARLIER if self._session.options.first_step else Cause.DATA

    def _look_for_unseen_writes(self, call: Call, inputs: list[Operand]) -> None:
        """NumPy, an extension or another process may have written to an input since we last saw it finite."""
        fills = call.op.copies and call.non_finite_scalar(None) is not None
        is_explained = fills or any(operand.taint for operand in inputs)
        for operand in inputs:
            memory, elements = operand.memory, operand.before
            if memory is None or elements is None or operand.taint or (is_explained and not memory.is_foreign):
                continue
            if summarize(elements).bad:
                cause = self._cause_of_strangers() if memory.is_foreign else Cause.OUTSIDE
                found = self._discover(elements, call, cause)
                operand.taint, operand.producers, call.is_tainted = found.taint, found.producers(elements), True

    def _note_unreadable(self, tensor: Tensor) -> None:
        if tensor.is_meta:
            self._session.gap("meta tensors have no values to check", hides_harm=False)
        elif can_be_non_finite(tensor):
            kind = "mkldnn" if type(tensor) is Tensor else type(tensor).__name__
            self._session.gap(f"the values of {kind} tensors cannot be read", hides_harm=True)

    def _emit(
        self,
        call: Call,
        slot: int | None,
        tensor: Tensor | None,
        summary: Summary,
        inputs: list[Operand],
        elements: Tensor | None = None,
        more_edges: tuple[int, ...] = (),
    ) -> Event:
        session, place = self._session, call.place
        dtype = None if tensor is None else tensor.dtype
        site = place.sites.get((call.node, slot, dtype)) or self._new_site(call, slot, tensor)
        edges = more_edges
        for operand in inputs:
            edges += operand.producers
        extra: dict[str, Any] | None = None
        if call.attributes != site.attributes:
            extra = {"attributes": call.attributes}
        if call.iteration is not None:
            extra = {**(extra or {}), "iteration": call.iteration}
        is_readable = elements is not None and summary is not UNMEASURED and call.op.kind != Kind.EMPTY
        if self._wants_statistics and is_readable and elements is not None and values.is_plain_number(elements):
            summary, columns = values.statistics(elements, summary)
            extra = {**(extra or {}), **columns}
        shape = None if tensor is None or tensor.is_nested else tuple(tensor.shape)
        step, started = session.steps.current, call.started - session.started
        seq = session.writer.add_event(
            site.id, step, started, None if slot else call.duration, edges, shape, summary, extra
        )
        if site.watched and is_readable and elements is not None:
            self._keep(site, seq, elements)
        if session.observers:
            info = tensor_info(site, (session.attempt, session.rank, seq), step, shape, summary)
            value = functools.partial(values.to_numpy, elements if is_readable else None)
            if call.seen is None:
                call.seen = []
                for observer in session.observers:
                    session.tell(functools.partial(observer.op_ran, call.seen))
            call.seen.append(Seen(info, tensor is not None, site.watched, value))
        return seq, site

    def _new_site(self, call: Call, slot: int | None, tensor: Tensor | None) -> Site:
        dtype, device = (None, None) if tensor is None else (values.dtype_name(tensor.dtype), str(tensor.device))
        site = self._session.sites.add(call.place, call.node, slot, dtype, device, call.attributes)
        call.place.sites[call.node, slot, None if tensor is None else tensor.dtype] = site
        return site

    def _keep(self, site: Site, seq: int, elements: Tensor) -> None:
        session = self._session
        limit = min(_LARGEST_WATCHED, session.options.max_disk // 2)
        if elements.nbytes > limit or not values.is_plain_number(elements):
            reason = f"is larger than {limit} bytes" if elements.nbytes > limit else "has no plain values"
            session.gap(f"the watched tensor {site.name} {reason}, and was not kept", hides_harm=False, warns=True)
            return
        dtype, data = values.raw_bytes(elements)
        session.writer.add("tensors", seq=seq, step=session.steps.current, dtype=dtype, shape=elements.shape, data=data)


def _results(call: Call, result: Any) -> list[tuple[Tensor, Operand | None, int | None]]:
    """Each tensor that the op returned or wrote, with the argument that it was written into and its list index."""
    found: list[tuple[Tensor, Operand | None, int | None]] = []
    written = [operand for operand in call.operands if operand.role is not _READ]
    if isinstance(result, Tensor):
        if not written:
            return [(result, None, None)]
        result = (result,)
    if isinstance(result, list | tuple):
        for index, item in enumerate(result):
            for tensor in item if isinstance(item, list | tuple) else (item,):
                if isinstance(tensor, Tensor):
                    target = next((operand for operand in written if operand.given is tensor), None)
                    found.append((tensor, target, index))
                    if target is not None:
                        written.remove(target)
    return found + [(operand.given, operand, operand.index) for operand in written]


def _inputs(call: Call, index: int | None) -> list[Operand]:
    if not call.op.by_index:
        return (
            [operand for operand in call.operands if operand.role is not _OVERWRITTEN]
            if call.op.writes
            else call.operands
        )
    if call.by_index is None:
        call.by_index = {}
        for operand in call.operands:
            if operand.role is not _OVERWRITTEN:
                call.by_index.setdefault(operand.index, []).append(operand)
    shared = call.by_index.get(None, [])
    return shared if index is None else call.by_index.get(index, []) + shared
