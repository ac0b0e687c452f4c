"""Harm to parameters and optimizer state that the program may yet throw away.

An update in JAX is a new array, which is state only if the program goes on with it. So a spoiled one waits until the
step is over, and is harm unless the program has masked it, tested it or let go of it by then.
"""

import weakref
from collections import deque
from typing import Any, NamedTuple

from opscope.capture.lineage import TaintSource
from opscope.capture.rules.harm import HarmChecks
from opscope.capture.rules.runs import Taint

OPTIMIZER_STATE = "the optimizer's state"
_MOST_REMEMBERED = 2**14  # of a step that does not end


class _Update(NamedTuple):
    array: "weakref.ref[Any]"
    taint: Taint
    parameter: str | None


class PendingUpdates:
    """Callers hold the session's lock."""

    def __init__(self, harm: HarmChecks) -> None:
        self._harm = harm
        self._updates: deque[_Update] = deque(maxlen=_MOST_REMEMBERED)
        self._tested: dict[TaintSource, None] = {}

    def add(self, array: Any, taint: Taint, parameter: str | None) -> None:
        """With no `parameter`, it is something that an optimizer computed."""
        self._updates.append(_Update(weakref.ref(array), taint, parameter))

    def note_tests(self, taint: Taint) -> None:
        self._tested.update((test.flow.source, None) for test in taint.tests)
        while len(self._tested) > _MOST_REMEMBERED:
            del self._tested[next(iter(self._tested))]

    def __bool__(self) -> bool:
        return bool(self._updates)

    def settle(self, *, is_last: bool = False) -> None:
        """At the end the program's own variables may be gone, so a parameter need not be alive."""
        updates, tested = sorted(self._updates, key=lambda update: update.parameter is None), self._tested
        self._updates, self._tested = deque(maxlen=_MOST_REMEMBERED), {}
        for array, taint, parameter in updates:
            flow = taint.flows[0]
            is_kept = array() is not None or (is_last and parameter is not None)
            was_masked = flow.is_expected and flow.source.masked_by is not None
            if is_kept and not was_masked and flow.source not in tested:
                target = parameter or OPTIMIZER_STATE
                self._harm.state(taint, None, (flow.seq, flow.site), target, is_copy=False)
