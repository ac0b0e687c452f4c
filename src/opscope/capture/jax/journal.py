"""The arrays that an update replaced, for a stop to put back. A healthy step leaves it empty.

A bad update is harm only once its step is over, and by then the program has bound its names to the new arrays. So a
stop gives each of those the contents of the array that it succeeded.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from opscope.capture.arrays.damage import follows_gradient, is_damage
from opscope.capture.jax import private, spanning
from opscope.capture.jax.state import OPTIMIZER_STATE
from opscope.capture.jax.value_records import ValueRecord, ValueRecords
from opscope.capture.rules.runs import Taint
from opscope.capture.session import Session
from opscope.capture.stop import Rollback
from opscope.recording.vocabulary import Kind

# The next value of some state is a sum or a choice. A product is only a term of one, as in `0.9 * momentum`.
_SUCCEEDING = (Kind.ADD, Kind.SUB, Kind.WHERE)
_PRESERVING = (Kind.CAST, Kind.VIEW, Kind.CLAMP)
_SCALING = (Kind.MUL, Kind.DIV)
_FIRST_SWEEP = 64


class _Entry(NamedTuple):
    array: "weakref.ref[Any]"
    old: Any  # the array from before the gradient that it comes from, element by element
    succeeds: bool  # it is that one's next value
    name: str | None


class Journal:
    """Callers hold the session's lock."""

    def __init__(self, session: Session, records: ValueRecords) -> None:
        self.is_armed = False  # a gradient is not finite, so the next update may have to be undone
        self._session, self._records = session, records
        self._entries: dict[int, _Entry] = {}
        self._gradient_seq, self._next_sweep = 0, _FIRST_SWEEP

    @property
    def is_idle(self) -> bool:
        return not (self.is_armed or self._entries)

    def saw(self, taint: Taint) -> None:
        self.is_armed = self.is_armed or (not self._session.options.keep_going and follows_gradient(taint))

    def gradient_began(self) -> None:
        self._gradient_seq = self._session.writer.reserve(0)

    def step_began(self, *, keeps_damage: bool) -> None:
        if not self._session.is_stopping:
            entries = self._entries.items() if keeps_damage else ()
            self._entries, self.is_armed = {key: own for key, own in entries if self._is_damaged(own.array())}, False

    def op_ran(
        self, kind: Kind, arguments: Sequence[Any], output: Any, record: ValueRecord, *, is_update: bool
    ) -> None:
        """An eager op that works element by element."""
        found = [(value, entry) for value in arguments if _fits(value, output) and (entry := self._entry_of(value))]
        if record.parameter:
            found = [(value, entry) for value, entry in found if self._name_of(value) == record.parameter]
        terms, successors = ([entry for _, entry in found if entry.succeeds == flag] for flag in (False, True))
        is_same_state = kind in (*_SUCCEEDING, *_PRESERVING)
        entries = terms or (successors if is_same_state else [])
        if len({id(entry.old) for entry in entries}) == 1 and (is_same_state or kind in _SCALING):
            succeeds = entries[0].succeeds or (is_update and kind in _SUCCEEDING)
            self._add(output, entries[0].old, succeeds, record.parameter)
        elif record.parameter and record.taint:
            self._add(output, None, True, record.parameter)

    def call_ran(
        self, arguments: Sequence[Any], results: Sequence[Any], links: Sequence[tuple[int, int]], names: Sequence[str]
    ) -> None:
        """A compiled update. `links` has the slot of a result and an argument that reaches it, the nearest first."""
        taken, placed = set[int](), set[int]()
        for slot, at in links:
            result, value = results[slot], arguments[at]
            if slot not in placed and at not in taken and _fits(value, result) and (entry := self._entry_of(value)):
                placed.add(slot)
                taken.add(at)
                self._add(result, entry.old, True, self._name_of(value) or names[at])

    def given(self, value: Any, name: str, old: Any = None) -> None:
        """State that is not finite, and the array that it succeeded if that is at hand."""
        if type(value) is private.ArrayImpl and self._find(value) is None:
            self._add(value, old, True, name)

    def is_state(self, value: Any) -> bool:
        return (entry := self._find(value)) is not None and entry.succeeds

    def held(self) -> set[int]:
        """The ids of the arrays that it would put back, if it has any cause to."""
        arrays = [(entry.array(), entry.old) for entry in self._entries.values()]
        return {id(old) for _, old in arrays} if any(self._is_damaged(array) for array, _ in arrays) else set()

    def roll_back(self) -> Rollback:
        alive = ((entry.array(), entry) for entry in self._entries.values() if entry.succeeds)
        states = [(array, entry) for array, entry in alive if array is not None and not array.is_deleted()]
        self._entries, self.is_armed = {}, False
        has_failed = any(self._is_damaged(array) for array, _ in states)
        rollback = Rollback([], [])
        for array, (_, old, _, name) in states if has_failed else ():
            can_restore = old is not None and _fits(old, array) and old.dtype == array.dtype
            can_restore = can_restore and not self._is_damaged(old) and self._overwrite(array, old)
            if self._is_damaged(array):
                (rollback.restored if can_restore else rollback.spoilt).append(name or OPTIMIZER_STATE)
            if can_restore:
                record = self._records.find(old) or ValueRecord(None, None)
                self._records.keep(array, record.seq, record.taint).parameter = name
        return rollback

    def _overwrite(self, array: Any, old: Any) -> bool:
        if spanning.spans(array) and not (spanning.is_spread_alike(old, array) and old.weak_type == array.weak_type):
            return False  # the other processes may not be here to help
        with self._session.feature("jax", "the undoing of an update", hides_harm=False):
            with jax.core.eval_context(), jax.transfer_guard("allow"):
                private.overwrite(array, _copy_like(array, old))
            return True
        return False

    def _find(self, value: Any) -> _Entry | None:
        entry = self._entries.get(id(value))
        return entry if entry and entry.array() is value else None

    def _entry_of(self, value: Any) -> _Entry | None:
        """An array from before the gradient stands for itself."""
        if entry := self._find(value):
            return None if entry.old is None else entry
        record = self._records.find(value)
        is_older = record is None or record.seq is None or record.is_entered or record.seq < self._gradient_seq
        return _Entry(weakref.ref(value), value, False, None) if is_older or (record and record.parameter) else None

    def _name_of(self, value: Any) -> str | None:
        record = self._records.find(value)
        return record.parameter if record else None

    def _is_damaged(self, value: Any) -> bool:
        record = self._records.find(value)
        return record is not None and is_damage(record.taint)

    def _add(self, array: Any, old: Any, succeeds: bool, name: str | None) -> None:
        if array is not old and type(array) is private.ArrayImpl:
            self._entries[id(array)] = _Entry(weakref.ref(array), old, succeeds, name)
        if len(self._entries) > self._next_sweep:
            self._entries = {key: entry for key, entry in self._entries.items() if entry.array() is not None}
            self._next_sweep = 2 * len(self._entries) + _FIRST_SWEEP


def _copy_like(array: Any, contents: Any) -> Any:
    """A copy, so that neither can delete the other. It is committed to its devices only if `array` is."""
    if spanning.spans(array):
        return spanning.copy_of(contents)
    if array.committed or not isinstance(array.sharding, jax.sharding.SingleDeviceSharding):
        return private.with_weak_type_of(array, jax.device_put(contents, array.sharding, may_alias=False))
    with jax.default_device(array.device):
        return private.with_weak_type_of(array, jax.device_put(np.array(contents)))


def _fits(value: Any, other: Any) -> bool:
    is_array = type(value) is private.ArrayImpl and type(other) is private.ArrayImpl
    return is_array and value.shape == other.shape and not value.is_deleted()
