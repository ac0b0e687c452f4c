"""The values that variables had before a step went wrong, for a stop to put back. A healthy step leaves it empty."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opscope.capture.arrays.damage import follows_gradient, is_damage
from opscope.capture.arrays.values import as_real, summarize
from opscope.capture.rules.runs import Taint
from opscope.capture.session import Session
from opscope.capture.stop import Rollback
from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.locator import is_within
from opscope.capture.tensorflow.tensors import ValueRecord, read_variable
from opscope.capture.tensorflow.tracker import variable_label


@dataclass(slots=True)
class _Entry:
    handle: Any
    value: Any
    seq: int | None
    taint: Taint | None


class Journal:
    """Callers hold the session's lock."""

    def __init__(self, session: Session) -> None:
        self.is_armed = False  # a gradient is not finite, so the next update may have to be undone whole
        self._session = session
        self._entries: dict[ValueRecord, _Entry] = {}
        self._has_failed = False  # the update has, and so its finite writes are undone too

    @property
    def is_idle(self) -> bool:
        return not (self.is_armed or self._entries or self._has_failed)

    def saw(self, taint: Taint) -> None:
        self.is_armed = self.is_armed or (not self._session.options.keep_going and follows_gradient(taint))

    def wrote(self, known: ValueRecord, handle: Any, before: Any, taint: Taint | None, *, is_update: bool) -> None:
        """Call it while `known` still describes the value `before`. A write that is no update may be a repair."""
        is_damaging = is_damage(taint)
        if not (is_damaging or is_update):
            self._entries.pop(known, None)
        elif (is_damaging or self.is_armed) and before is not None and not self._session.options.keep_going:
            self._entries.setdefault(known, _Entry(handle, before, known.seq, known.taint))
            self._has_failed |= is_damaging and follows_gradient(taint)

    def update_failed(self) -> None:
        self.is_armed = self._has_failed = True

    def gradient_began(self) -> None:
        """The update before it has done no harm. Statistics that the forward pass spoilt may yet have."""
        self.step_began(keeps_damage=True)

    def step_began(self, *, keeps_damage: bool) -> None:
        if not (self.is_idle or self._session.is_stopping):
            kept = {known: own for known, own in self._entries.items() if keeps_damage and is_damage(known.taint)}
            self._entries, self.is_armed, self._has_failed = kept, False, False

    def roll_back(self, variables: list[ValueRecord]) -> Rollback:
        restored = []
        entries, has_failed = self._entries, self._has_failed
        self._entries, self.is_armed, self._has_failed = {}, False, False
        for known, entry in entries.items():
            now = read_variable(entry.handle, known.dtype)
            is_bad = now is not None and summarize(now).bad
            if is_damage(known.taint) and not is_bad:
                known.taint = None  # something that was not recorded has written it since
            elif now is not None and (is_bad or has_failed):
                private.run_op("AssignVariableOp", 0, [entry.handle, entry.value], ("dtype", known.dtype))
                if _is_spoilt(known) and not np.isnan(as_real(private.array_of(entry.value))).any():
                    restored.append(variable_label(known.variable))
                known.seq, known.taint = entry.seq, entry.taint
        return Rollback(restored, [variable_label(known.variable) for known in variables if _is_spoilt(known)])


def _is_spoilt(known: ValueRecord) -> bool:
    """A metric's total is no part of the model."""
    taint = known.taint
    return taint is not None and is_damage(taint) and not is_within(taint.flows[0].site, private.METRIC_FRAME)
