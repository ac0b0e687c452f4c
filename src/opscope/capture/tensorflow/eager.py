"""Records eager ops as they run, and the ways by which values come in and go out."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from opscope.capture.arrays.runs import Event, Operand, Result, Run, Taint, Traits, flows_in
from opscope.capture.arrays.values import Array, is_float, is_number, summarize
from opscope.capture.observers import Seen
from opscope.capture.sites import Place, Site
from opscope.capture.stacks import Stack
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.kit import Kit
from opscope.capture.tensorflow.locator import Note
from opscope.capture.tensorflow.tensors import Known, numbers_in, read_variable
from opscope.recording.summary import FINITE, UNMEASURED
from opscope.recording.vocabulary import Cause, Kind

_FORWARD_OPS_REMEMBERED = 2**17
_VIEW = Kind.VIEW
_READ_OUT = ops.traits_of("numpy", Kind.READ)
_ENTRIES = {"OptionalGetValue": Kind.INPUT}  # which is how Keras takes a batch


class ForwardOps:
    """A tape hands an op's gradient the very tuple of attributes that the op was recorded with."""

    def __init__(self) -> None:
        self._by_id: OrderedDict[int, tuple[object, Note | Site]] = OrderedDict()

    def add(self, attributes: object, op: Note | Site) -> None:
        self._by_id[id(attributes)] = attributes, op
        if len(self._by_id) > _FORWARD_OPS_REMEMBERED:
            self._by_id.popitem(last=False)

    def find(self, attributes: object) -> Note | None:
        _, op = self._by_id.get(id(attributes), (None, None))
        if not isinstance(op, Site):
            return op
        return Note(op.node, op.place.type.op, op.place.stack, op.place.run_stack, op.place.module, site=op)


class EagerOps:
    def __init__(self, kit: Kit) -> None:
        self.forward_ops = ForwardOps()
        self._session, self._locator, self._events = kit.session, kit.locator, kit.events
        self._follower, self._tensors, self._tracker = kit.follower, kit.tensors, kit.tracker
        self._thread = kit.locator.thread
        self._refused: tuple[BaseException, Taint, Event] | None = None

    def callback(
        self,
        op_type: str | bytes,
        inputs: Sequence[Any],
        attributes: Any,
        outputs: Sequence[Any] | None,
        op_name: str | None = None,
        graph: Any = None,
    ) -> None:
        session = self._session
        if graph is not None or self._thread.is_hidden or not session.is_open or not ops.is_op(op_type):
            return
        if isinstance(op_type, bytes):  # from the slow path of some ops
            op_type = op_type.decode()
        try:
            with session.lock:
                stack = self.arrive(sys._getframe(1))
                if session.is_in_window:
                    self.record(op_type, inputs, attributes, outputs or (), stack)
        except Exception as error:
            session.failed(f"the op {op_type}", error)
        if session.needs_attention and not self._thread.is_backward:
            session.attend()

    def arrive(self, frame: FrameType | None) -> Stack:
        stack = self._session.stacks.at(frame)
        if not self._thread.is_backward:
            self._session.steps.visit(stack)
        return stack

    def record(
        self, op_type: str, inputs: Sequence[Any], attributes: Any, outputs: Sequence[Any], stack: Stack
    ) -> None:
        session, tensors = self._session, self._tensors
        traits = ops.traits_of(op_type, _ENTRIES.get(op_type))
        place = self._locator.eager_place(traits.type, stack)
        inputs = [tensor for tensor in inputs if type(tensor) is private.EagerTensor]
        given = [tensors.find(tensor) or tensors.get(tensor, stack) for tensor in inputs]
        written = [at for at, known in enumerate(given) if known.variable] if ops.writes_variables(op_type) else []
        if op_type in ops.VARIABLE_READS and given[0].seq is None:
            tensors.meet_variable(inputs[0], given[0], stack)
        read = given[1:] if ops.is_assignment(op_type) else given
        edges = tuple(known.seq for known in read if known.seq is not None)
        is_tainted = any(known.taint for known in read)
        is_same_as_input = traits.type.kind is _VIEW and not is_tainted and bool(edges)

        values = [(private.dtype_of(tensor), private.shape_of(tensor), tensor) for tensor in outputs]
        updated = [inputs[1] if ops.is_assignment(op_type) else _read(inputs[at], given[at]) for at in written]
        values += [(private.dtype_of(tensor), private.shape_of(tensor), tensor) for tensor in updated]
        node, iteration = session.sites.next_node(place, session.steps.lap)
        results, seen, time = list[Result](), list[Seen](), session.now()
        for slot, (dtype, shape, tensor) in enumerate(values):
            site = place.sites.get((node, slot, dtype)) or self._site(place, node, slot, tensor, attributes)
            is_needed = is_tainted or site.wants or site.wants_statistics or session.observers
            is_read = (is_float(dtype) and not is_same_as_input) or (is_needed and is_number(dtype))
            array = private.array_of(tensor) if is_read else None
            summary = FINITE if array is None else summarize(array)
            seq = self._events.add(site, edges, shape, array, summary, seen, time=time, iteration=iteration)
            results.append(Result(array, seq, site, summary))
        event = results[0][1:3] if results else self._without_output(place, node, edges, attributes, seen)
        session.op_count += 1
        self._events.tell(seen)
        if private.is_taping():
            self.forward_ops.add(attributes, event[1])

        taints: Sequence[Taint | None] = [None] * len(results)
        if is_tainted or any(result.summary.bad for result in results):
            taints = self._follow(traits, event, inputs, given, attributes, results)
        for tensor, result, taint, (dtype, _, _) in zip(outputs, results, taints, values, strict=False):
            if dtype != "resource":
                tensors.set(tensor, result.seq, taint)
        for at, result, taint in zip(written, results[len(outputs) :], taints[len(outputs) :], strict=True):
            known = given[at]
            self._tracker.wrote(known.variable or "", taint, known.taint, (result.seq, result.site))
            known.seq, known.taint = result.seq, taint
        if op_type == "MakeIterator":
            given[1].seq, given[1].taint = event[0], given[0].taint

    def record_opaque(self, name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """A function that runs as it is, so that only its results can be checked."""
        stack = self.arrive(sys._getframe())
        if self._session.is_in_window:
            self.record(name, inputs, None, outputs, stack)
        for known in filter(None, map(self._tensors.find, outputs)):
            for flow in known.taint.flows if known.taint else ():
                if flow.birth is flow:
                    flow.doubt = f"it came out of {name}, whose ops were not recorded"

    def op_failed(self, fail: Callable[..., Any], /, *args: Any) -> Any:
        """Called by the function that TensorFlow generates for each op, whose arguments are the op's."""
        caller = sys._getframe(2)
        try:
            return fail(*args)
        except Exception as error:
            traits = ops.traits_of(caller.f_code.co_name.title().replace("_", ""))
            tensors = [value for value in caller.f_locals.values() if type(value) is private.EagerTensor]
            known = next((known for known in map(self._tensors.find, tensors) if known and known.taint), None)
            if known and known.taint and ops.validates(traits) and not self._thread.is_hidden:
                with self._session.bookkeeping("an op that failed"):
                    event = self.mark(traits, () if known.seq is None else (known.seq,), self._session.stacks.here())
                    self._refused = error, known.taint, event
            raise

    def program_failed(self, failure: BaseException) -> None:
        if self._refused and self._refused[0] in (failure, failure.__cause__, failure.__context__):
            self._follower.harm.refused(*self._refused[1:])

    def mark(self, traits: Traits, edges: tuple[int, ...], stack: Stack) -> Event:
        """Record a use of tensors that is no op to TensorFlow, to give harm a place."""
        place = self._locator.eager_place(traits.type, stack)
        node, _ = self._session.sites.next_node(place, self._session.steps.lap)
        return self._without_output(place, node, edges, None, [])

    def converted(self, convert: Callable[..., Any], value: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Data enters where it becomes a tensor, which may be long before an op reads it."""
        tensor = convert(value, *args, **kwargs)
        is_array = tensor is not value and not isinstance(value, int | float | str | bytes)
        if is_array and self._thread.is_ours and not self._thread.is_hidden:
            with self._session.bookkeeping("an input"):
                stack = self.arrive(sys._getframe())
                if self._session.is_in_window and type(tensor) is private.EagerTensor:
                    self._tensors.get(tensor, stack)
        return tensor

    def copied(self, copy: Callable[..., Any], source: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = copy(source, *args, **kwargs)
        self._tensors.copied(source, result)
        return result

    def read_out(self, read: Callable[[Any], Any], tensor: Any) -> Any:
        value, known = read(tensor), self._tensors.find(tensor)
        if known is None or known.taint is None or self._thread.is_hidden or not self._session.is_in_window:
            return value
        with self._session.bookkeeping("a read-out"):
            stack, array = self._session.stacks.here(), numbers_in(tensor)
            is_internal = any(frame.file.path.endswith(private.READS_FOR_ITSELF) for frame in stack.frames[-3:])
            if array is not None and is_internal:
                for flow in [flow for flow in known.taint.flows if not flow.strand.is_deliberate][:1]:
                    self._follower.returns.left(flow, array, self._session.steps.current)
            elif array is not None:
                event = self.mark(_READ_OUT, () if known.seq is None else (known.seq,), stack)
                self._follower.harm.read_out(known.taint, array, event, _reader(stack))
        self._session.attend()
        return value

    def _site(self, place: Place, node: str, slot: int | None, tensor: Any, attributes: Any) -> Site:
        dtype, device = (None, None) if tensor is None else (private.dtype_of(tensor), tensor.device)
        recorded = ops.recorded_attributes(place.type.op, attributes)
        site = place.sites[node, slot, dtype] = self._session.sites.add(place, node, slot, dtype, device, recorded)
        return site

    def _without_output(
        self, place: Place, node: str, edges: tuple[int, ...], attributes: Any, seen: list[Seen]
    ) -> Event:
        site = place.sites.get((node, None, None)) or self._site(place, node, None, None, attributes)
        return self._events.add(site, edges, None, None, UNMEASURED, seen), site

    def _follow(
        self,
        traits: Traits,
        event: Event,
        inputs: list[Any],
        given: list[Known],
        attributes: Any,
        results: list[Result],
    ) -> list[Taint | None]:
        op_type, stack = traits.type.op, event[1].place.run_stack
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
        rerun = None if ops.is_stateful(op_type) else functools.partial(_rerun, op_type, attributes, len(results))
        return self._tracker.op_ran(Run(traits, event, operands, results, rerun), is_replay=False)


def _read(handle: Any, known: Known) -> Any:
    return private.run_op("ReadVariableOp", 1, [handle], ("dtype", known.dtype))[0]


def _rerun(op_type: str, attributes: Any, count: int, arrays: list[Array | None]) -> list[Array | None]:
    inputs = [private.tensor_of(array) for array in arrays if array is not None]
    return [numbers_in(tensor) for tensor in private.run_op(op_type, count, inputs, attributes)]


def _reader(stack: Stack) -> str:
    """The method of the tensor that the program called."""
    name = stack.frames[-1].code.co_name.strip("_")
    return "print" if name in ("numpy_text", "format") else "numpy" if name == "array" else name
