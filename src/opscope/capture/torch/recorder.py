"""Relates each op's arguments and results to the storages behind them. Anything non-finite is passed on.

Enum members are bound to module names, because Python 3.11 is slow to look them up.
"""

import sys
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from opscope.capture.rules.runs import Event
from opscope.capture.session import Session
from opscope.capture.sites import Place
from opscope.capture.torch import private
from opscope.capture.torch.backlog import Backlog
from opscope.capture.torch.calls import Call, Operand, Output
from opscope.capture.torch.collectives import Collectives
from opscope.capture.torch.events import DUE, DUE_IF_TAINTED, Events
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.lookups import Lookups
from opscope.capture.torch.memory import Memories, Memory
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.ops import Argument, Op, Role, attributes_of, pseudo_op
from opscope.capture.torch.storages import covers_storage, pieces_of
from opscope.capture.torch.survey import Given, Survey
from opscope.capture.torch.tracker import Tracker
from opscope.capture.torch.values import elements_of, holds_floats, summarize
from opscope.recording.summary import FINITE, UNMEASURED, Summary
from opscope.recording.vocabulary import Cause, GapId, Kind, Phase

_READ, _UPDATED, _OVERWRITTEN = Role.READ, Role.UPDATED, Role.OVERWRITTEN
_ATTRIBUTE, _IGNORED = Role.ATTRIBUTE, Role.IGNORED
_CAST, _EMPTY, _ENTRY, _FORWARD = Kind.CAST, Kind.EMPTY, Kind.INPUT, Phase.FORWARD
_INPUT = pseudo_op("input", Kind.INPUT)
_ASSEMBLED = pseudo_op("assembled", Kind.MOVE)
_UNNAMED = Argument("", Role.READ)
# An in-place op destroys the input that would explain a birth, so a small one is copied first.
LARGEST_PRECAUTION = 2**18
_LARGEST_INPUT_SCANNED = 2**30  # a larger one is likely mapped from disk; its slices are checked when they are used


class Recorder:
    """Callers hold the session's lock. What they are given of its state accounts for every op that has run."""

    def __init__(self, session: Session, modules: Modules, locator: Locator, memories: Memories) -> None:
        self.has_missed_ops = False
        self._session, self._locator, self._events = session, locator, Events(session)
        self._memories = memories
        self.gauges = self._events.gauges
        self._tracker = Tracker(session, self._memories, modules, self._events)
        self.survey = self._new_survey(modules)
        self.lookups = Lookups(session, self._events, memories, locator)
        self._collectives = Collectives(session, self, locator, self._events)
        self.backlog = Backlog(session, self._tracker.clock, memories, self._conclude)

    @property
    def memories(self) -> Memories:
        if self.backlog.has_met_device:
            self.drain()
        return self._memories

    @property
    def tracker(self) -> Tracker:
        if self.backlog.has_met_device:
            self.drain()
        return self._tracker

    def drain(self) -> None:
        self.backlog.drain()

    def begin(
        self, op: Op, place: Place, args: tuple[Any, ...], kwargs: dict[str, Any], *, has_run: bool = False
    ) -> Call:
        call = Call(op, place, args, kwargs, [], private.next_node_number(), attributes_of(op, args, kwargs))
        backlog = self.backlog
        if backlog.has_met_device and not backlog.may_take(op, args):
            backlog.drain()
        given: Iterable[tuple[int, Any]] = enumerate(args)
        if kwargs:
            given = [*given, *[(op.positions.get(name, len(args)), value) for name, value in kwargs.items()]]
        arguments = op.arguments
        for position, value in given:
            name, role = arguments[position] if arguments else _UNNAMED
            if role is _ATTRIBUTE or role is _IGNORED or value is None:
                continue
            if isinstance(value, Tensor):
                if op.undeclared and op.also_writes(name, args):
                    role = _UPDATED
                self._add_operand(call, position, None, role, value)
            elif isinstance(value, (list, tuple)):
                for index, item in enumerate(value):
                    if isinstance(item, Tensor):
                        self._add_operand(call, position, index, role, item)
        call.is_deferred = any(backlog.is_behind(own.given) for own in call.operands) and backlog.may_take(op, args)
        if call.written and not (op.reshapes or has_run):
            self._prepare_write(call, call.written)
        if op.transfer:
            self._collectives.before(call)
        elif call.is_tainted and op.func is not None and not call.is_deferred:
            with private.unobserved():
                self._tracker.before_op(call)
        if op.indexing and not has_run:
            self.lookups.begins(op, place, args, self._session.steps.current)
        if op.base == "amp_update_scale":
            self._tracker.scaler.scale_updating(call)
        return call

    def end(self, call: Call, result: Any) -> None:
        op, session = call.op, self._session
        if op.transfer:
            return self._collectives.after(call, result)
        self._events.name(call)
        session.op_count += 1
        followed: list[Output] = []
        if not call.is_deferred and isinstance(result, Tensor) and self.backlog.is_behind(result):
            call.is_deferred = self.backlog.may_take(op, call.args)
        if self.backlog.has_met_device and op.kind is _CAST and isinstance(result, Tensor) and result.is_cpu:
            self.backlog.await_copy(call)
        if isinstance(result, Tensor) and (
            call.written is None or (len(call.written) == 1 and call.written[0].given is result)
        ):
            first = self._record(call, 0, result, call.written[0] if call.written else None, None, followed)
        else:
            events = [self._record(call, slot, *found, followed) for slot, found in enumerate(call.results(result))]
            first = events[0] if events else self._events.add_without_output(call)
        given, written = (operand.given for operand in call.operands), [operand.given for operand in call.written or ()]
        self._locator.claim_nodes(op, first[1], call.node_number, given, written)
        if op.is_opaque:
            session.gap(GapId.OPAQUE_OP, f"the ops inside {op.type.op} are recorded as that one op", hides_harm=False)
        if call.is_deferred:
            self.backlog.add(call, first, followed)
        elif call.is_tainted:
            self._after_tainted_op(call, first, followed)

    def observe(self, op: Op, tensors: Iterable[Tensor], frame: FrameType | None) -> Call | None:
        """A use of tensors that is no op to PyTorch. Their values are looked at afresh, whoever wrote them."""
        place = self._locator.place(op, frame)
        if not self._session.is_in_window or self.backlog.is_capturing:
            return None
        call = self.begin(op, place, ([inner for tensor in tensors for inner in private.unwrapped(tensor)],), {})
        self._look_for_unseen_writes(call, call.operands)
        return call

    def mark(self, op: Op, tensors: Iterable[Tensor] = ()) -> None:
        """Give such a use an event, for the checks."""
        if call := self.observe(op, tensors, sys._getframe()):
            self._events.mark(call)

    def read(self, call: Call, position: int, tensors: list[Tensor]) -> None:
        """Give a collective its operands. They are looked at afresh, as no result here will show what they held."""
        for tensor in tensors:
            self._add_operand(call, position, None, _READ, tensor)
        self._look_for_unseen_writes(call, call.operands)

    def fed(self, tensors: Iterable[tuple[str, Tensor]], frame: FrameType | None) -> None:
        """Note which events hold the arguments of a call of the model."""
        self.drain()  # or a row here would refer to an event that has yet to be written
        arguments = [(self.survey.describe(name, own), own) for name, tensor in tensors for own in pieces_of(tensor)]
        self.given(arguments, frame)
        self.survey.arguments = [given for given, _ in arguments if given.seq is not None]
        for given in self.survey.arguments:
            self._session.writer.add("feeds", step=given.step, seq=given.seq, name=given.name)

    def given(self, tensors: list[tuple[Given, Tensor]], frame: FrameType | None) -> None:
        """Find for each tensor of a batch one event that has all of its values."""
        call = Call(_INPUT, self._locator.place(_INPUT, frame))
        for given, tensor in () if self.backlog.is_capturing else tensors:
            self._add_operand(call, 0, None, _READ, tensor)
            if (operand := call.operands[-1]).memory is not None:
                seq = self._assembled(call, operand, operand.memory) if operand.memory.pieces else operand.producers[0]
                self.survey.holds(given, tensor, seq)

    def _assembled(self, user: Call, operand: Operand, memory: Memory) -> int:
        """Of a tensor that was written piece by piece, as a batch is padded."""
        call = Call(_ASSEMBLED, self._locator.beside(user.place, _ASSEMBLED), started=time.perf_counter_ns())
        self._events.name(call)
        seq, _ = self._events.add(call, 0, operand.given, operand.given, summarize(operand.given), [operand])
        if covers_storage(operand.given):
            memory.written(operand.given, seq, is_whole=True)
        else:
            memory.viewed(operand.given, seq)
        return seq

    def _new_survey(self, modules: Modules) -> Survey:
        return Survey(self._session, modules, self._memories)

    def exposed(self, call: Call) -> None:
        """Something that we cannot see may fill these operands, so they no longer count as uninitialised."""
        for operand in call.operands:
            flows = operand.taint.flows if operand.taint else []
            if operand.memory and flows and all(flow.source.cause == Cause.UNINITIALISED for flow in flows):
                self._memories.set_taint(operand.memory, None)

    def _add_operand(self, call: Call, position: int, index: int | None, role: Role, tensor: Tensor) -> None:
        elements = elements_of(tensor)
        memory = None if elements is None else self._memories.find(elements)
        if elements is not tensor:
            call.is_regular = False
        elif self._collectives.awaited and memory is not None:
            self._collectives.settle(memory, tensor, only_views=call.op.kind is Kind.VIEW)
        if elements is None or role is _OVERWRITTEN:
            operand = Operand(position, index, role, tensor, elements, memory, (), memory.taint if memory else None)
        else:
            if memory is None:
                memory = self._discover(elements, call, self._cause_of_untracked(tensor))
            taint = memory.taint
            operand = Operand(position, index, role, tensor, elements, memory, memory.producers(elements), taint)
            if taint is not None:
                call.is_tainted = True
        call.operands.append(operand)
        if role is not _READ:
            if call.written is None:
                call.written = []
            call.written.append(operand)

    def _prepare_write(self, call: Call, written: list[Operand]) -> None:
        if call.is_deferred and not self.backlog.keep_from(
            call, [own for own in written if _is_worth_copying(call, own)]
        ):
            self.drain()
            self._catch_up(call)
        for operand in written:
            if operand.elements is not None and not operand.is_copy and _is_worth_copying(call, operand):
                operand.elements, operand.is_copy = operand.elements.clone(), True

    def _record(
        self, call: Call, slot: int, tensor: Tensor, target: Operand | None, index: int | None, followed: list[Output]
    ) -> Event:
        op = call.op
        inputs = call.inputs_of(index) if op.overwrites or op.by_index else call.operands
        elements = elements_of(tensor)
        if slot == 1 and op.padded_dimension is not None and elements is tensor and not call.args[0].is_nested:
            elements = tensor[..., : call.args[0].shape[op.padded_dimension]]
        if elements is not tensor:
            call.is_regular = False
        if elements is None:
            self._note_unreadable(tensor)
            return self._events.add(call, slot, tensor, None, UNMEASURED, inputs)
        storage = elements.untyped_storage()
        memory = self._memories.of(storage)
        is_alias = memory is not None and (target is None or op.reshapes)
        if op.kind is _EMPTY:
            summary = UNMEASURED if holds_floats(elements) else FINITE
        elif is_alias and memory is not None and (memory.holds_floats or not holds_floats(elements)):
            return self._record_view(call, slot, tensor, elements, memory, inputs, followed)
        elif is_alias or op.kind is _ENTRY:
            output = self._enter(call, elements, Cause.DATA)
            return output.seq, output.site
        else:
            summary = DUE if call.is_deferred else summarize(elements)
        if summary.nan or summary.pos_inf or summary.neg_inf:
            self._look_for_unseen_writes(call, inputs)
        readable = None if op.kind is _EMPTY else elements
        if memory is None:
            event = self._events.add(call, slot, tensor, readable, summary, inputs)
            memory = self._memories.add(storage, event[0], holds_floats(elements))
        else:
            is_whole = elements.nbytes == storage.nbytes()
            event = self._events.add(
                call, slot, tensor, readable, summary, inputs, () if is_whole else memory.crowded_writers()
            )
            memory.written(elements, event[0], is_whole=is_whole)
            if memory.holds_floats and not (holds_floats(elements) or memory.taint):
                memory.holds_floats = False  # so that the next view of it as floats is looked at
        if call.is_deferred or _needs_following(call, memory, summary):
            followed.append(Output(elements, memory, *event, summary, inputs, index, target))
            if not call.is_deferred:
                self._follow(call, followed[-1])
        return event

    def _conclude(self, call: Call, first: Event, outputs: list[Output], fetched: dict[int, Summary]) -> None:
        """What `begin` and `end` left undone for an op in the backlog. Every op before it has been concluded."""
        self._catch_up(call)
        if call.is_tainted:
            self._tracker.before_op(call)
        followed = []
        for output in outputs:
            summary, is_view = output.summary, output.summary is DUE_IF_TAINTED
            if is_view:
                summary = self._summary_of_view(output.memory)
            if summary is DUE:
                summary = fetched.get(output.seq) or summarize(output.elements)
            self._session.writer.complete(output.seq, summary)
            if not is_view and _needs_following(call, output.memory, summary):
                if summary.bad:
                    self._look_for_unseen_writes(call, output.inputs)
                followed.append(output._replace(summary=summary))
                self._follow(call, followed[-1])
        if call.is_tainted:
            self._after_tainted_op(call, first, followed)

    def _catch_up(self, call: Call) -> None:
        """Take the taints of its operands anew, now that the ops before it have been looked at."""
        call.is_tainted = False
        for operand in call.operands:
            operand.taint = operand.memory.taint if operand.memory else None
            operand.is_copy = operand.is_copy and _is_worth_copying(call, operand)
            call.is_tainted |= operand.taint is not None and operand.role is not _OVERWRITTEN

    def _after_tainted_op(self, call: Call, first: Event, followed: list[Output]) -> None:
        if call.op.kind != Kind.VIEW:
            with private.unobserved():
                self._tracker.after_op(call, first, followed)
            if call.op.is_collective:
                self.exposed(call)

    def _follow(self, call: Call, output: Output) -> None:
        if call.op.kind is _EMPTY:
            if holds_floats(output.elements):
                self._tracker.allocated(output)
        elif (
            output.summary.bad
            or output.memory.taint
            or any(own.taint and own.taint.wide is not None for own in output.inputs)
        ):
            with private.unobserved():
                self._tracker.produced(call, output)
        if call.op.base == "copy" and output.elements.dtype == torch.uint8 and output.inputs:
            source = output.inputs[0]
            if source.given.dtype == torch.uint8 and source.memory is not None and source.memory.holds_floats:
                output.memory.holds_floats = True
                self._tracker.copied_bytes(source, output)

    def _record_view(
        self,
        call: Call,
        slot: int,
        tensor: Tensor,
        elements: Tensor,
        memory: Memory,
        inputs: list[Operand],
        followed: list[Output],
    ) -> Event:
        if memory.key in self._collectives.awaited:
            summary = UNMEASURED
        elif call.is_deferred:
            summary = DUE_IF_TAINTED
        elif (summary := self._summary_of_view(memory)) is DUE:
            summary = summarize(elements)
        readable = None if summary is UNMEASURED else elements
        if memory.pieces or not inputs:  # it depends only on the writes that it overlaps
            event = self._events.add(call, slot, tensor, readable, summary, [], memory.producers(elements))
        else:
            event = self._events.add(call, slot, tensor, readable, summary, inputs)
            memory.viewed(elements, event[0])
        if summary is DUE_IF_TAINTED:
            followed.append(Output(elements, memory, *event, summary, inputs, None, None))
        return event

    def _summary_of_view(self, memory: Memory) -> Summary:
        if memory.taint is not None and memory.taint.is_unwritten:
            return UNMEASURED
        return DUE if memory.taint is not None or self._events.wants_statistics else FINITE

    def _enter(self, call: Call, elements: Tensor, cause: Cause) -> Output:
        """Record a tensor whose values come from outside the recorded ops."""
        readable = elements if elements.nbytes <= _LARGEST_INPUT_SCANNED else None
        summary = UNMEASURED if readable is None else summarize(readable)
        memory = self._memories.find(elements)
        # Recorded ops may have written these bytes under another dtype.
        writers = (
            memory.producers(elements) if memory and summary.bad and elements.untyped_storage().resizable() else ()
        )
        seq, site = self._events.add(call, 0, elements, readable, summary, [], writers)
        if memory is None:
            memory = self._memories.add(elements.untyped_storage(), seq, False)
        else:
            memory.written(elements, seq, is_whole=covers_storage(elements))
        memory.is_foreign |= cause != Cause.OUTSIDE
        # Until all of it has been looked at, each float view of it enters in its own right.
        memory.holds_floats |= holds_floats(elements) and (covers_storage(elements) or call.op is _INPUT)
        output = Output(elements, memory, seq, site, summary, [], None, None)
        if summary.bad:
            with private.unobserved():
                self.tracker.entered(call, output, cause)
        return output

    def _discover(self, elements: Tensor, user: Call, cause: Cause) -> Memory:
        call = Call(_INPUT, self._locator.beside(user.place, _INPUT), started=time.perf_counter_ns())
        self._events.name(call)
        return self._enter(call, elements, cause).memory

    def _cause_of_untracked(self, tensor: Tensor) -> Cause:
        """What to make of non-finite values that no recorded op produced."""
        if self.has_missed_ops:
            return Cause.OUTSIDE
        return Cause.EARLIER if self._session.options.first_step or tensor.requires_grad else Cause.DATA

    def _look_for_unseen_writes(self, call: Call, inputs: list[Operand]) -> None:
        """NumPy, an extension or another process may have written to an input since we last saw it finite."""
        fills = call.op.traits.copies and call.non_finite_scalar(None) is not None
        is_explained = fills or any(operand.taint for operand in inputs)
        for operand in inputs:
            memory, elements = operand.memory, operand.before
            if memory is None or elements is None or operand.taint or (is_explained and not memory.is_foreign):
                continue
            if summarize(elements).bad:
                is_data = memory.is_foreign and not operand.given.requires_grad
                cause = self._cause_of_untracked(operand.given) if is_data else Cause.OUTSIDE
                found = self._discover(elements, call, cause)
                operand.taint, operand.producers, call.is_tainted = found.taint, found.producers(elements), True

    def _note_unreadable(self, tensor: Tensor) -> None:
        if tensor.is_meta:
            if self._session.steps.has_begun:  # before that they only stand for weights that have yet to be loaded
                self._session.gap(GapId.UNREADABLE_VALUES, "meta tensors have no values to check", hides_harm=False)
        elif holds_floats(tensor):
            kind = "mkldnn" if type(tensor) is Tensor else type(tensor).__name__
            self._session.gap(GapId.UNREADABLE_VALUES, f"the values of {kind} tensors cannot be read", hides_harm=True)


def _is_worth_copying(call: Call, operand: Operand) -> bool:
    elements = operand.elements
    if operand.role is not _UPDATED or elements is None or call.op.reshapes or not holds_floats(elements):
        return False
    return operand.taint is not None or (call.place.phase is _FORWARD and elements.nbytes <= LARGEST_PRECAUTION)


def _needs_following(call: Call, memory: Memory, summary: Summary) -> bool:
    return bool(call.is_tainted or memory.taint or summary.bad or call.op.kind is _EMPTY or call.op.base == "copy")
