"""Which arrays are parameters or other state that has gone bad.

An update in JAX is a new array, which is state only if the program goes on with it. So a spoilt one waits until the
step is over, and is harm unless the program has discarded it or let go of it by then.
"""

import weakref
from collections import deque
from typing import Any, NamedTuple

from opscope.capture.lineage import Flow
from opscope.capture.rules import reactions
from opscope.capture.rules.harm import HarmChecks
from opscope.capture.rules.runs import Taint
from opscope.capture.stacks import Stack
from opscope.capture.steps import Steps
from opscope.recording.vocabulary import Phase

OPTIMIZER_STATE = "the optimizer's state"
_MOST_REMEMBERED = 2**14  # of a step that does not end
_LONGEST_TRAJECTORY = 64


class _Update(NamedTuple):
    array: "weakref.ref[Any]"
    taint: Taint
    parameter: str | None


class PendingUpdates:
    """Callers hold the session's lock."""

    def __init__(self, harm: HarmChecks, steps: Steps) -> None:
        self.gradient_stack: Stack | None = None  # where the latest gradient was taken
        self._harm, self._steps = harm, steps
        self._updates: deque[_Update] = deque(maxlen=_MOST_REMEMBERED)
        self._discarded: weakref.WeakSet[Taint] = weakref.WeakSet()
        self._let_go: weakref.WeakSet[Flow] = weakref.WeakSet()
        self._carried: dict[str, _Update] = {}

    def __bool__(self) -> bool:
        return bool(self._updates)

    @property
    def will_be_tested(self) -> bool:
        """Whether the code goes on to test what came of the latest gradient, and so may keep its old parameters."""
        return self.gradient_stack is not None and reactions.of_read_out(self.gradient_stack) is not None

    @property
    def is_unsettled(self) -> bool:
        """Whether the program holds an array that is harm if it goes on with it."""
        return bool(self._discarded or self._harm.spoilt_state)

    def add(self, array: Any, taint: Taint, parameter: str | None) -> None:
        """With no `parameter`, it is something that an optimizer computed."""
        self._updates.append(_Update(weakref.ref(array), taint, parameter))

    def carried(self, array: Any, taint: Taint, name: str) -> None:
        """State that goes from call to call outside the update, as running statistics do."""
        self._harm.state(taint, None, None, name, is_copy=True)
        self._carried[name] = _Update(weakref.ref(array), taint, name)

    def taken_up(self, taint: Taint, name: str) -> None:
        """A gradient is about to be taken at this parameter. It may be a copy, as `pmap` makes in a job."""
        is_updated = any(flow.is_gradient for flow in taint.flows)
        is_back = any(flow.site.place.phase == Phase.INPUT and flow.parent in self._let_go for flow in taint.flows)
        if taint in self._discarded or is_back or (is_updated and not self.will_be_tested):
            self._report(taint, name)

    def step_ended(self, *, has_optimizer: bool) -> None:
        """The passes of a sampler's inner loop move a proposal, which is tested after the last."""
        if not (self._updates or self._carried):
            return
        self._note_repairs(is_last=False)
        if self._updates and not has_optimizer and self._steps.is_in_inner_loop and self.will_be_tested:
            flow = self._updates[0].taint.flows[0]
            if self._steps.current - flow.step < _LONGEST_TRAJECTORY and not self._is_discarded(flow):
                return
        self.settle()

    def settle(self, *, is_last: bool = False) -> None:
        """At the end the program's own variables may be gone, so a parameter need not be alive."""
        if is_last:
            self._note_repairs(is_last=True)
        updates = sorted(self._updates, key=lambda update: update.parameter is None)
        self._updates.clear()
        for array, taint, parameter in updates:
            flow = taint.flows[0]
            if self._is_discarded(flow):
                self._discarded.add(taint)
            elif array() is not None or (is_last and parameter is not None):
                self._report(taint, parameter or OPTIMIZER_STATE)
            else:
                self._let_go.add(flow)

    def _is_discarded(self, flow: Flow) -> bool:
        discards, was_masked = self._harm.discards, flow.is_expected and flow.source.masked_by is not None
        if was_masked or discards.covers(flow):
            return True
        return self.will_be_tested and (flow.is_scaled or discards.covers_loss(flow))

    def _note_repairs(self, *, is_last: bool) -> None:
        """An array that is gone was replaced. At the end that is sure only if the program had tested it."""
        for name, (array, taint, _) in list(self._carried.items()):
            if array() is None and (not is_last or taint.flows[0].source.is_discarded):
                del self._carried[name]
                self._harm.state(None, None, None, name, is_copy=True)

    def _report(self, taint: Taint, name: str) -> None:
        self._harm.state(taint, None, (taint.flows[0].seq, taint.flows[0].site), name, is_copy=False)
