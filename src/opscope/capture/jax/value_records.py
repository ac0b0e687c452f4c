"""What is known about each live array, and the events of those that no recorded op made."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from opscope.capture.arrays.backlog import Backlog
from opscope.capture.arrays.events import Events
from opscope.capture.arrays.values import Array, is_number, summarize
from opscope.capture.jax import primitives, private, spanning
from opscope.capture.jax.locator import Locator, Spot
from opscope.capture.jax.private import ArrayImpl
from opscope.capture.observers import Seen
from opscope.capture.rules.follower import Follower
from opscope.capture.rules.runs import Result, Taint
from opscope.capture.session import Session
from opscope.recording.vocabulary import Cause, Phase


@dataclass(eq=False, slots=True)
class ValueRecord:
    """Kept on the array itself, so that it goes when the array does."""

    owner: object
    seq: int | None
    taint: Taint | None = None
    is_gradient: bool = False  # or computed from one, on its way to a parameter
    updates: str | None = None  # the argument of a compiled function of which it is the next value
    parameter: str | None = None  # its name, if it is one or is other state of the training
    is_entered: bool = False  # no recorded op made it, so it may be older than its event


class Marks(NamedTuple):
    """What to note on one result of every call of a function."""

    is_gradient: bool
    updates: str | None
    parameter: str | None


def to_host(value: Any) -> Array | None:
    """The elements as JAX has them, without a copy where that can be. None if they cannot be had.

    Of an array that spans several processes, they are those that this one holds.
    """
    value = private.storage(value)
    if type(value) is ArrayImpl:
        if value.is_deleted():
            return None
        return (
            np.asarray(value) if value.is_fully_addressable or value.is_fully_replicated else spanning.own_part(value)
        )
    if not isinstance(private.unwrapped(value), np.ndarray | np.generic | int | float | complex):
        return None
    with np.errstate(over="ignore"):
        array = private.as_numpy(value)
    return array if is_number(array.dtype.name) else None


class ValueRecords:
    """Callers hold the session's lock. `on_taint` hears of each taint that an array is given."""

    def __init__(
        self,
        session: Session,
        events: Events,
        follower: Follower,
        locator: Locator,
        backlog: Backlog,
        on_taint: Callable[[Taint], None],
    ) -> None:
        self._session, self._events, self._follower, self._locator = session, events, follower, locator
        self._backlog, self._on_taint, self._pending = backlog, on_taint, ValueRecord(None, None)
        self._owner = object()  # an array can outlive a recording, and meet the next

    def find(self, value: Any) -> ValueRecord | None:
        record: ValueRecord | None = getattr(
            value if type(value) is ArrayImpl else private.storage(value), "_opscope_note", None
        )
        if record is self._pending:
            self._backlog.settle()
            record = private.storage(value)._opscope_note
        return record if record is not None and record.owner is self._owner else None

    def mark_pending(self, value: Any) -> None:
        """Its op is in the backlog."""
        if type(value := private.storage(value)) is ArrayImpl:
            value._opscope_note = self._pending

    def keep(self, value: Any, seq: int | None, taint: Taint | None = None) -> ValueRecord:
        record = ValueRecord(self._owner, seq, taint)
        if type(value) is ArrayImpl or type(value := private.storage(value)) is ArrayImpl:
            value._opscope_note = record
        if taint is not None:
            self._tainted(value, taint)
        return record

    def find_all(self, values: Sequence[Any]) -> list[ValueRecord | None]:
        """Needs no lock, but has None for some that `find` would know."""
        owner, notes = self._owner, map(getattr, values, itertools.repeat("_opscope_note"), itertools.repeat(None))
        return [record if record is not None and record.owner is owner else None for record in notes]

    def keep_all(self, values: Sequence[Any], marks: Sequence[Marks]) -> list[ValueRecord]:
        """For the results of a call that is still running, so it needs no lock. They have no events yet."""
        owner, records = self._owner, []
        for value, (is_gradient, updates, parameter) in zip(values, marks, strict=True):
            records.append(record := ValueRecord(owner, None, None, is_gradient, updates, parameter))
            if type(value) is ArrayImpl or type(value := private.storage(value)) is ArrayImpl:
                value._opscope_note = record
        return records

    def spoil(self, value: Any, taint: Taint) -> None:
        if record := self.find(value):
            record.taint = taint
            self._tainted(value, taint)

    def _tainted(self, value: Any, taint: Taint) -> None:
        """In a job, local arrays and the parts of global ones become each other by ways that are not seen."""
        self._on_taint(taint)
        flow = next((flow for flow in taint.flows if not flow.source.is_deliberate), None)
        if flow and jax.process_count() > 1 and (array := to_host(value)) is not None:
            self._follower.returns.remember(flow, array)

    def enter(self, value: Any, spot: Spot, scope: str | None = None) -> ValueRecord:
        """Write the event of a value that comes from outside: from NumPy, from Python, or from before."""
        if (array := to_host(value)) is None:
            return ValueRecord(self._owner, None)
        summary, seen = summarize(array), list[Seen]()
        site = self._locator.only_site(spot, primitives.traits_of("input").type, Phase.INPUT, array.dtype.name, scope)
        seq = self._events.add(site, (), array.shape, array, summary, seen)
        self._session.op_count += 1
        self._events.tell(seen)
        is_older = self._session.options.first_step and type(value) is ArrayImpl
        cause = Cause.EARLIER if is_older else None
        taint = self._follower.entered(Result(array, seq, site, summary), cause) if summary.bad else None
        record = self.keep(value, seq, taint)
        record.is_entered = True
        return record
