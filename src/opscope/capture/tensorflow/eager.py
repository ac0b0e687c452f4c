"""Records eager ops as they run, and the ways by which values come in and go out."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from opscope.capture.arrays.values import in_own_memory, is_float, is_number, summarize
from opscope.capture.observers import Seen
from opscope.capture.rules.follower import doubt_births
from opscope.capture.rules.runs import Event, Operand, OpRun, Result, Taint, Traits, flows_in
from opscope.capture.sites import Attributes, Place, Site
from opscope.capture.stacks import Stack
from opscope.capture.tensorflow import invocations, ops, private
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.kernels import rerun_op
from opscope.capture.tensorflow.locator import Note, is_in_dataset
from opscope.capture.tensorflow.tensors import ValueRecord, numbers_in, read_variable
from opscope.capture.tensorflow.writes import Writes
from opscope.recording.summary import FINITE, UNMEASURED
from opscope.recording.vocabulary import Cause, Gauge, Phase

_UPDATES = ("AssignAddVariableOp", "AssignSubVariableOp")
_LARGEST_MEASURED_ANYWAY = 2**14
_NOTHING: dict[ValueRecord, Any] = {}


class _Call(NamedTuple):
    op: ops.EagerOp
    inputs: Sequence[Any]
    given: list[ValueRecord]
    attributes: Any
    place: Place
    node: str
    iteration: int | None
    edges: tuple[int, ...]
    is_tainted: bool
    before: dict[ValueRecord, Any]  # the old values of the variables that it wrote


class EagerOps:
    def __init__(self, context: Context, writes: Writes) -> None:
        self._context, self._writes = context, writes
        self._session, self._locator, self._events = context.session, context.locator, context.events
        self._follower, self._tensors, self._tracker = context.follower, context.tensors, context.tracker
        self._thread, self._backlog = context.locator.thread, context.backlog
        self._add_event = (
            context.events.held_rows if context.session.options.guards else context.session.writer
        ).add_event
        self._gradient_places: dict[tuple[Note, str], Place] = {}
        self._refused: tuple[int, Taint, Event] | None = None

    def callback(
        self,
        op_type: str | bytes,
        inputs: Sequence[Any],
        attributes: Any,
        outputs: Sequence[Any] | None,
        op_name: str | None = None,
        graph: Any = None,
    ) -> None:
        session, thread = self._session, self._thread
        if graph is not None or thread.is_hidden or (op := ops.eager_op(op_type)) is None:
            return
        place = None
        try:
            with session.lock:
                # TensorFlow's own gradient of one forward op has one stack, so that is walked only once.
                caller, forward = sys._getframe(1), thread.forward
                place = self._gradient_places.get((forward, op.name)) if forward else None
                if place is None:
                    place = self._locator.eager_place(op.traits.type, self.arrive(caller, is_batch=op.gives_batch))
                    if forward and forward.site and place.forward:
                        self._gradient_places[forward, op.name] = place
                if thread.is_backward and self._context.scaling.is_undecided and outputs:
                    self._note_scaling(op, outputs[0])
                if session.is_in_window:
                    updated = self._new_values(inputs) if op.writes and not op.is_assignment else ()
                    record = self._postpone if self._backlog.is_needed else self._record
                    before, is_taped = self._writes.take() if op.writes else _NOTHING, not private.has_no_tape()
                    record(op, inputs, attributes, outputs or (), updated, before, place, caller, is_taped)
        except Exception as error:
            session.failed(f"the op {op.name}", error)
        if session.needs_attention and session.is_open and not thread.is_backward:
            self._context.run_pending(trains=place is not None and place.phase == Phase.OPTIMIZER)

    def arrive(self, frame: FrameType | None, *, is_batch: bool = False) -> Stack:
        """Setting up the next epoch's iterator, or finding that it has ended, begins no step."""
        stack = self._locator.at(frame)
        if not self._thread.is_backward and (is_batch or not is_in_dataset(stack)):
            self._session.steps.visit(stack)
        return stack

    def _note_scaling(self, op: ops.EagerOp, result: Any) -> None:
        if is_float(private.dtype_of(result)):
            kind, shape = op.traits.type.kind, private.shape_of(result)
            self._context.scaling.gradient_op_ran(kind, shape, lambda: private.array_of(result))

    def _new_values(self, inputs: Sequence[Any]) -> list[Any]:
        """Of the variables that an op has updated."""
        tensors = self._tensors
        handles = [own for own in inputs if type(own) is private.EagerTensor and private.dtype_of(own) == "resource"]
        given = [(handle, tensors.find(handle) or tensors.resource(handle)) for handle in handles]
        return [
            private.run_op("ReadVariableOp", 1, [own], ("dtype", known.dtype))[0]
            for own, known in given
            if known.variable
        ]

    def _postpone(
        self,
        op: ops.EagerOp,
        inputs: Sequence[Any],
        attributes: Any,
        outputs: Sequence[Any],
        updated: Sequence[Any],
        *rest: Any,
    ) -> None:
        given = [own for own in inputs if type(own) is private.EagerTensor]
        numbers = [own for own in given if self._tensors.is_new(own) and not private.shape_of(own)]
        others = given[1:] if op.is_assignment else [*updated, *numbers]
        results = [own for own in outputs if private.dtype_of(own) != "resource"]
        record = functools.partial(self._record, op, inputs, attributes, outputs, updated, *rest)
        self._tensors.postpone(record, results, others)

    def _record(
        self,
        op: ops.EagerOp,
        inputs: Sequence[Any],
        attributes: Any,
        outputs: Sequence[Any],
        updated: Sequence[Any],
        before: dict[ValueRecord, Any],
        place: Place,
        caller: FrameType | None,
        is_taped: bool,
    ) -> None:
        session, given = self._session, self._tensors.find_all(inputs)
        if given is None or (op.reads_variable and given[0].seq is None):
            inputs, given = self._meet(op, inputs, place.run_stack, caller)
        edges: tuple[int, ...] = ()
        is_tainted = False
        for known in given[1:] if op.is_assignment else given:
            if known.seq is not None:
                edges += (known.seq,)
            if known.taint is not None:
                is_tainted = True
        node, iteration = session.sites.next_node(place, session.steps.name_epoch)
        session.op_count += 1
        site = None
        if not (is_tainted or iteration or session.observers or session.is_sampled):
            if len(outputs) == 1 and not op.writes:
                site = self._record_healthy(op, place, node, edges, outputs[0], None)
            elif op.name in _UPDATES and not self._context.journal.is_armed:
                site = self._record_healthy(op, place, node, edges, updated[0], given[0])
        if site is None:
            call = _Call(op, inputs, given, attributes, place, node, iteration, edges, is_tainted, before)
            site = self._record_any(call, outputs, updated, is_taped=is_taped)
        if op.is_collective:
            self._tracker.collectives.op_checked(op.name, inputs)
        if is_taped:
            self._locator.forward_ops.add(attributes, site)

    def _record_healthy(
        self,
        op: ops.EagerOp,
        place: Place,
        node: str,
        edges: tuple[int, ...],
        tensor: Any,
        variable: ValueRecord | None,
    ) -> Site | None:
        """The ordinary op, in less time: one finite result at a site that is known, and that no watch asks for."""
        session, dtype = self._session, private.dtype_of(tensor)
        site = place.sites.get((node, 0, dtype))
        if site is None or site.wants or site.wants_statistics or site.gauge or not is_number(dtype):
            return None
        shape, summary = private.shape_of(tensor), FINITE
        if _needs_a_look(op, dtype, shape, edges) and id(tensor) not in self._backlog.finite:
            summary = summarize(private.array_of(tensor))
            if summary.nan or summary.pos_inf or summary.neg_inf:
                return None
        seq = self._add_event(site.id, session.steps.current, session.now(), None, edges, shape, summary, None)
        if variable is None:
            self._tensors.set(tensor, seq)
        else:
            variable.seq = seq
        return site

    def _record_any(self, call: _Call, outputs: Sequence[Any], updated: Sequence[Any], *, is_taped: bool) -> Site:
        session, (op, inputs, given, attributes, place, node, iteration, edges, is_tainted, _) = self._session, call
        written = [(tensor, known) for tensor, known in zip(inputs, given, strict=True) if op.writes and known.variable]
        updated = [inputs[1]] * len(written) if op.is_assignment else updated
        results, seen, time = list[Result](), list[Seen](), session.now()
        for slot, tensor in enumerate([*outputs, *updated]):
            dtype, shape = private.dtype_of(tensor), private.shape_of(tensor)
            site = self._locator.site(place, node, slot, dtype, tensor.device, attributes)
            is_wanted = is_tainted or site.wants or site.wants_statistics or session.observers
            is_unsure = _needs_a_look(op, dtype, shape, edges) and id(tensor) not in self._backlog.finite
            is_read = is_unsure or (is_wanted and is_number(dtype))
            array = private.array_of(tensor) if is_read else None
            summary = summarize(array) if array is not None else FINITE if is_number(dtype) else UNMEASURED
            numbers = _numbers_given(call) if site.wants_statistics or session.is_sampled else ()
            columns: dict[str, Any] = {"attributes": site.attributes + numbers} if numbers else {}
            if session.is_sampled and not is_taped:
                columns["tracked"] = []
            seq = self._events.add(site, edges, shape, array, summary, seen, time=time, iteration=iteration, **columns)
            results.append(Result(array, seq, site, summary))
            if site.gauge and self._context.gauges.is_due(site, site.gauge, shape):
                is_sum = site.gauge is Gauge.ROUNDING
                others = [own for own in map(numbers_in, inputs) if own is not None and (is_sum or own.size == 1)]
                self._context.gauges.read(site.gauge, seq, site, private.array_of(tensor), others)
        event = results[0][1:3] if results else self._without_output(place, node, edges, attributes, seen)
        self._events.tell(seen)

        taints: Sequence[Taint | None] = [None] * len(results)
        if is_tainted or any(result.summary.bad for result in results):
            taints = self._follow(call, event, results)
        for tensor, result, taint in zip(outputs, results, taints, strict=False):
            if result.site.dtype != "resource":
                self._tensors.set(tensor, result.seq, taint)
        is_update = not op.is_assignment or place.phase == Phase.OPTIMIZER
        for (handle, known), result, taint in zip(
            written, results[len(outputs) :], taints[len(outputs) :], strict=True
        ):
            self._context.journal.wrote(known, handle, call.before.get(known), taint, is_update=is_update)
            self._tracker.wrote(known.variable or "", known, taint, known.taint, (result.seq, result.site))
            known.seq, known.taint, known.definition = result.seq, taint, known.definition or place.stack
            if taint:
                self._context.note_taint(taint)
        if op.name == "MakeIterator":
            given[1].seq, given[1].taint = event[0], given[0].taint
        return event[1]

    def _meet(
        self, op: ops.EagerOp, inputs: Sequence[Any], stack: Stack, caller: FrameType | None
    ) -> tuple[list[Any], list[ValueRecord]]:
        """Look at the inputs that no recorded op made."""
        tensors, inputs = self._tensors, [tensor for tensor in inputs if type(tensor) is private.EagerTensor]
        given = []
        for at, tensor in enumerate(inputs):
            known = tensors.variable(tensor, stack) if op.reads_variable and not at else tensors.find(tensor)
            # A variable that is handed straight to an op is read with no callback. Only the op's own frame shows it.
            if known is None and caller and is_float(private.dtype_of(tensor)):
                for argument in private.op_arguments(caller, op.name, len(inputs))[at : at + 1]:
                    if private.is_resource_variable(argument):
                        variable = tensors.variable(argument.handle, stack)
                        known = tensors.set(tensor, variable.seq, variable.taint)
            given.append(known or tensors.get(tensor, stack))
        return inputs, given

    def record_opaque(self, name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """A function that runs as it is, so that only its results can be checked."""
        stack = self.arrive(sys._getframe())
        if self._session.is_in_window:
            op = ops.EagerOp(name, ops.traits_of(name))
            place = self._locator.eager_place(op.traits.type, stack)
            self._backlog.settle()
            self._record(op, inputs, None, outputs, (), _NOTHING, place, None, False)
        taints = (known.taint for known in map(self._tensors.find, outputs) if known)
        doubt_births(taints, f"it came out of {name}, whose ops were not recorded")

    def op_failed(self, fail: Callable[..., Any], /, *args: Any) -> Any:
        """Called by the function that TensorFlow generates for each op, whose arguments are the op's."""
        caller = sys._getframe(2)
        try:
            return fail(*args)
        except Exception:
            traits = ops.traits_of(caller.f_code.co_name.title().replace("_", ""))
            tensors = [value for value in caller.f_locals.values() if type(value) is private.EagerTensor]
            known = next((known for known in map(self._tensors.find, tensors) if known and known.taint), None)
            if known and known.taint and ops.validates(traits) and not self._thread.is_hidden:
                with self._session.bookkeeping("an op that failed"):
                    event = self.mark(traits, () if known.seq is None else (known.seq,), self._locator.here())
                    self._refused = self._session.op_count, known.taint, event
            raise

    def program_ended(self) -> None:
        if self._refused and self._refused[0] == self._session.op_count:
            self._follower.harm.refused(self._refused[1].flows, self._refused[2])

    def mark(self, traits: Traits, edges: tuple[int, ...], stack: Stack) -> Event:
        """Record a use of tensors that is no op to TensorFlow, to give harm a place."""
        place = self._locator.eager_place(traits.type, stack)
        node, _ = self._session.sites.next_node(place, self._session.steps.name_epoch)
        return self._without_output(place, node, edges, None, [])

    def converted(self, convert: Callable[..., Any], value: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Data enters where it becomes a tensor, which may be long before an op reads it."""
        if isinstance(value, np.ndarray) and self._backlog.is_needed:
            value = in_own_memory(value)  # which the tensor may share
        tensor = convert(value, *args, **kwargs)
        is_array = tensor is not value and not isinstance(value, int | float | str | bytes)
        if is_array and self._thread.is_ours and not self._thread.is_hidden:
            with self._session.bookkeeping("an input"):
                stack = self.arrive(sys._getframe())
                if self._session.is_in_window and type(tensor) is private.EagerTensor:
                    enter = functools.partial(self._tensors.get, tensor, stack)
                    self._tensors.postpone(enter, [tensor]) if self._backlog.is_needed else enter()
        return tensor

    def copied(self, copy: Callable[..., Any], source: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = copy(source, *args, **kwargs)
        self._tensors.copied(source, result)
        return result

    def _without_output(
        self, place: Place, node: str, edges: tuple[int, ...], attributes: Any, seen: list[Seen]
    ) -> Event:
        site = self._locator.site(place, node, None, None, None, attributes)
        return self._events.add(site, edges, None, None, UNMEASURED, seen), site

    def _follow(self, call: _Call, event: Event, results: list[Result]) -> list[Taint | None]:
        op_type, stack, inputs, given = call.op.name, call.place.run_stack, call.inputs, call.given
        names = ops.operand_names(op_type, len(inputs))
        operands = [
            Operand(name, numbers_in(tensor), known.taint, known.seq)
            for name, tensor, known in zip(names, inputs, given, strict=True)
        ]
        if ops.is_assignment(op_type):
            del operands[0]
        elif any(result.summary.bad for result in results) and not flows_in(operands):
            # Another thread, or a function that could not be rewritten, may have written to a variable.
            for operand, tensor, known in zip(operands, inputs, given, strict=True):
                array = read_variable(tensor, known.dtype) if op_type in ops.VARIABLE_READS else operand.array
                if array is not None and summarize(array).bad:
                    known.seq, known.taint = self._tensors.enter(array, stack, tensor.device, Cause.OUTSIDE)
                    operand.seq, operand.taint = known.seq, known.taint
        rerun = (
            None if ops.is_stateful(op_type) else functools.partial(rerun_op, op_type, call.attributes, len(results))
        )
        run = OpRun(call.op.traits, event, operands, results, rerun)
        run.invocation = functools.partial(invocations.of_op, op_type, call.attributes, inputs, len(results))
        if not self._backlog.is_needed:  # or another gradient function may be running by now
            run.forward = functools.partial(invocations.of_eager_forward, call.place.forward)
        return self._tracker.op_ran(run, is_replay=False)


def _needs_a_look(op: ops.EagerOp, dtype: str, shape: tuple[int, ...], edges: tuple[int, ...]) -> bool:
    """Some ops cannot spoil finite values. Their range is still measured, unless that is dear or the same."""
    return is_float(dtype) and not (
        edges and (op.is_view or (op.stays_finite and math.prod(shape) > _LARGEST_MEASURED_ANYWAY))
    )


def _numbers_given(call: _Call) -> Attributes:
    """The scalars and axes among an op's inputs, which are no events."""
    names = [argument.name for argument in getattr(private.op_def(call.op.name), "input_arg", ())]
    return tuple(
        (names[at] if len(names) == len(call.inputs) else f"input {at}", private.array_of(tensor).tolist())
        for at, (tensor, known) in enumerate(zip(call.inputs, call.given, strict=True))
        if known.seq is None and is_number(private.dtype_of(tensor))
    )
