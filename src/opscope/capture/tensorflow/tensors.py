"""What is known of each live tensor and variable: the event that made it, and its non-finite history."""

import cmath
import math
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opscope.capture.arrays.backlog import Backlog
from opscope.capture.arrays.events import Events
from opscope.capture.arrays.values import Array, is_float, is_number, summarize
from opscope.capture.observers import Seen
from opscope.capture.rules.follower import Follower
from opscope.capture.rules.runs import Result, Taint
from opscope.capture.scene import Named
from opscope.capture.session import Session
from opscope.capture.stacks import Stack
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.locator import Locator
from opscope.recording.vocabulary import Cause, Kind

_VARIABLE = re.compile(r'<ResourceHandle\(name="(.*?)(?:/\d+)?", .*type="tensorflow::Var"(?:.*DType enum: (\d+))?')
_FULL_SHAPE = re.compile(r"Shape: \[([1-9]\d*,?)*\]")
_INPUT = ops.traits_of("input", Kind.INPUT).type
_LONGEST_SETTING = 8


@dataclass(eq=False, slots=True, weakref_slot=True)
class ValueRecord:
    """Of one tensor. All the handles of a variable share one, which describes its latest value."""

    owner: "Tensors | None"
    seq: int | None
    taint: Taint | None = None
    variable: str | None = None  # its name
    dtype: int | None = None  # of a variable
    is_large: bool = False
    definition: Stack | None = None  # where a variable got its first value

    def named(self) -> Named | None:
        is_known = self.variable and self.seq is not None
        return Named(f"the variable {self.variable}", "parameter", self.seq or 0, self.definition) if is_known else None


class Tensors:
    """Callers hold the session's lock. A tensor carries its own record, so that the two go together."""

    def __init__(
        self,
        session: Session,
        locator: Locator,
        events: Events,
        follower: Follower,
        backlog: Backlog,
        on_taint: Callable[[Taint], None],
    ) -> None:
        self._session, self._locator, self._events, self._follower = session, locator, events, follower
        self._backlog, self._on_taint, self._pending = backlog, on_taint, ValueRecord(None, None)
        self.on_first_suspect: Callable[[], None] | None = None
        self._resources: weakref.WeakValueDictionary[str, ValueRecord] = weakref.WeakValueDictionary()

    def find(self, tensor: Any) -> ValueRecord | None:
        known: ValueRecord | None = getattr(tensor, "_opscope", None)
        if known is self._pending:
            self._backlog.settle()
            known = tensor._opscope
        return known if known is not None and known.owner is self else None

    def is_new(self, tensor: Any) -> bool:
        """Whether no op that is recorded, or in the backlog, has met it."""
        return not hasattr(tensor, "_opscope")

    def postpone(self, record: Callable[[], object], results: Sequence[Any], others: Sequence[Any] = ()) -> None:
        """Have the backlog call `record`, which will want to know whether these tensors are finite."""
        for tensor in results:
            tensor._opscope = self._pending
        self._watch_buffers()
        self._backlog.add(self._locator.as_of_now(record), [*results, *others])

    def find_all(self, tensors: Sequence[Any]) -> list[ValueRecord] | None:
        """None unless each is known. Every eager op asks."""
        found = []
        for tensor in tensors:
            known = getattr(tensor, "_opscope", None)
            if known is None or known.owner is not self:
                return None
            found.append(known)
        return found

    def set(self, tensor: Any, seq: int | None, taint: Taint | None = None) -> ValueRecord:
        known = tensor._opscope = ValueRecord(self, seq, taint)
        if taint:
            self._on_taint(taint)
            if not taint.is_deliberate:
                self._watch_buffers()
        return known

    def copied(self, source: Any, copy: Any) -> None:
        if known := self.find(source):
            copy._opscope = known

    def get(self, tensor: Any, stack: Stack, *, is_feed: bool = False) -> ValueRecord:
        """A tensor that no recorded op made enters the recording here. Numbers and axes given to ops stay out of it."""
        if known := self.find(tensor):
            return known
        dtype = private.dtype_of(tensor)
        if dtype == "resource":
            return self.resource(tensor)
        if not is_number(dtype):
            return self.set(tensor, None)
        shape = private.shape_of(tensor)
        if not is_feed and self._is_setting(tensor, dtype, shape):
            return ValueRecord(self, None)
        cause = Cause.EARLIER if self._session.options.first_step and shape else None
        return self.set(tensor, *self.enter(private.array_of(tensor), stack, tensor.device, cause))

    def resource(self, handle: Any) -> ValueRecord:
        text = private.handle_text(handle)
        known = self._resources.get(text)
        if known is None:
            known = self._resources[text] = ValueRecord(self, None)
            if match := _VARIABLE.match(text):
                known.variable, known.dtype = match[1], int(match[2]) if match[2] else None
        handle._opscope = known
        return known

    def variables(self) -> list[ValueRecord]:
        return [known for known in self._resources.values() if known.variable]

    def variable(self, handle: Any, stack: Stack) -> ValueRecord:
        """Of a variable that is about to be read. If no recorded op has written it, its value enters here."""
        known = self.find(handle) or self.resource(handle)
        if known.seq is None and (array := read_variable(handle, known.dtype)) is not None:
            known.seq, known.taint = self.enter(array, stack, handle.device, Cause.EARLIER)
        return known

    def enter(self, array: Array, stack: Stack, device: str | None, cause: Cause | None) -> tuple[int, Taint | None]:
        result = self.add_input(array, stack, device)
        return result.seq, self._follower.entered(result, cause) if result.summary.bad else None

    def add_input(self, array: Array, stack: Stack, device: str | None) -> Result:
        summary, seen = summarize(array), list[Seen]()
        place = self._locator.eager_place(_INPUT, stack)
        node, iteration = self._session.sites.next_node(place, self._session.steps.name_epoch)
        site = self._locator.site(place, node, 0, array.dtype.name, device)
        seq = self._events.add(site, (), array.shape, array, summary, seen, iteration=iteration)
        self._events.tell(seen)
        return Result(array, seq, site, summary)

    def _is_setting(self, tensor: Any, dtype: str, shape: tuple[int, ...]) -> bool:
        if not is_float(dtype):
            return math.prod(shape) <= _LONGEST_SETTING
        return not shape and (id(tensor) in self._backlog.finite or cmath.isfinite(private.array_of(tensor).item()))

    def _watch_buffers(self) -> None:
        if notify := self.on_first_suspect:
            self.on_first_suspect = None
            notify()


def read_variable(handle: Any, dtype: int | None) -> Array | None:
    """None if it is not initialised, or holds no numbers."""
    if dtype is None or not is_number(private.dtype_name(dtype)):
        return None
    if not private.is_initialised(handle):
        return None
    return private.array_of(private.run_op("ReadVariableOp", 1, [handle], ("dtype", dtype))[0])


def declares_shape(handle: Any) -> bool:
    """Whether the variable was made for one shape, which is not empty."""
    return _FULL_SHAPE.search(private.handle_text(handle)) is not None


def numbers_in(tensor: Any) -> Array | None:
    return private.array_of(tensor) if tensor is not None and is_number(private.dtype_of(tensor)) else None
