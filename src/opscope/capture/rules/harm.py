"""The checks for harm: the loss, the model's state, choices and read-outs."""

import numpy as np

from opscope.capture.alarms import raise_alarm
from opscope.capture.arrays.held_rows import HeldRows
from opscope.capture.arrays.values import Array, as_real
from opscope.capture.lineage import Flow, by_blame
from opscope.capture.rules.elements import elements_of
from opscope.capture.rules.endings import is_unintended, was_deliberate
from opscope.capture.rules.returns import Returns
from opscope.capture.rules.runs import Event, NanTest, OpRun, Taint
from opscope.capture.session import Session
from opscope.capture.sites import Site
from opscope.capture.stacks import is_constructing
from opscope.recording.vocabulary import Cause, Harm, Kind, Phase


class HarmChecks:
    def __init__(self, session: Session, returns: Returns, held_rows: HeldRows) -> None:
        self._session, self._returns, self._held_rows = session, returns, held_rows
        self._found: tuple[NanTest, int] | None = None  # and the step

    def report(self, kind: Harm, flow: Flow, seq: int, site: Site, *, stops: bool, target: str | None = None) -> None:
        """Record harm. In guard mode that brings out its step's rows, and if its birth is in doubt, an alarm."""
        session, count = self._session, self._session.harm_count
        session.harm(kind, flow, seq, site, stops=stops, target=target)
        if session.options.guards and session.harm_count > count:
            self._held_rows.release(flow.birth.step)
            if doubt := flow.birth.doubt:
                since = min(link.step for link in flow.history() if link.doubt)
                raise_alarm(session, "A non-finite value did harm", doubt, stops=False, born_since=since)

    def op_ran(self, run: OpRun) -> Flow | None:
        """Returns the NaN that the op picked indices among, which is harm once they are used."""
        traits, op = run.traits, run.traits.type
        if op.kind == Kind.VIEW or run.event[1].place.phase == Phase.BACKWARD:
            return None
        for operand in run.operands:
            if operand.taint and op.kind == Kind.READ and operand.array is not None:
                self.read_out(operand.taint, operand.array, run.event, op.op)
            elif operand.taint:
                self._check_indices(operand.taint)
        flow = _nan_in(run) if traits.chooses or traits.picks else None
        if flow is None or flow.is_scaled or flow.source.cause == Cause.ALLOWED:
            return None
        if traits.chooses:
            self.report(Harm.CHOICE, flow, *run.event, stops=True, target=op.op)
        return flow if traits.picks and not flow.source.is_deliberate else None

    def loss(self, taint: Taint, size: int, event: Event, *, is_scaled: bool = False) -> None:
        flows = [flow for flow in taint.flows if not flow.is_scaled and flow.source.cause != Cause.ALLOWED]
        if size > 1:
            flows = [flow for flow in flows if not flow.source.is_deliberate]  # the seed gradient may leave a mask out
        if flows:
            self.report(Harm.LOSS, flows[0], *event, stops=not is_scaled)

    def state(self, taint: Taint, before: Taint | None, event: Event, target: str, *, is_copy: bool) -> None:
        """`taint` was written into a parameter or other state, by assignment (`is_copy`) or by arithmetic."""
        old = {flow.source.key: flow for flow in (before.flows if before else ())}
        for flow in taint.flows:
            was = old.get(flow.source.key)
            is_new = was is None or (flow.summary.nan and not was.summary.nan)
            if is_new and self._spoils_state(flow, event, is_copy=is_copy):
                self.report(Harm.STATE, flow, *event, stops=True, target=target)
                return

    def read_out(self, taint: Taint, array: Array, event: Event, name: str) -> None:
        step = self._session.steps.current
        self._check_indices(taint)
        for test in taint.tests:
            if is_unintended(test.flow) and array.dtype == bool:
                self._found = test, step
        flows = [flow for flow in taint.flows if not flow.source.is_deliberate]
        if flows:
            self._returns.left(flows[0], array, step)
        if flows := [flow for flow in flows if not flow.is_scaled]:
            self.report(Harm.READ_OUT, flows[0], *event, stops=False, target=name)

    def refused(self, taint: Taint, event: Event) -> None:
        """The program ended in an error of an op that would not take this value."""
        if flow := next(filter(is_unintended, taint.flows), None):
            self.report(Harm.ERROR, flow, *event, stops=True, target=event[1].place.type.op)

    def program_ended(self, failure: BaseException | None) -> None:
        """A program that ends on a non-finite value, which it found and did nothing about, ended because of it."""
        if self._found is None or self._found[1] != self._session.steps.current:
            return
        flow, event, is_scalar, _ = self._found[0]
        left_its_loop = is_scalar and not flow.is_scaled and not flow.source.is_deliberate
        if (left_its_loop if failure is None else was_deliberate(failure)) and not flow.source.was_harmless:
            self.report(Harm.ERROR, flow, *event, stops=True)

    def _check_indices(self, taint: Taint) -> None:
        if flow := taint.choice:
            self.report(Harm.CHOICE, flow, flow.seq, flow.site, stops=True, target=flow.site.place.type.op)

    def _spoils_state(self, flow: Flow, event: Event, *, is_copy: bool) -> bool:
        """Initial values are not harm. Nor is a copy of only -inf: that is how masks and log-zeros are stored."""
        source, summary = flow.source, flow.summary
        if is_constructing(event[1].place.stack):
            return False
        if source.is_deliberate:
            return source.cause == Cause.DATA and bool(summary.nan) and not is_copy and self._session.steps.has_begun
        return not is_copy or (not source.is_initial and bool(summary.nan or summary.pos_inf))


def _nan_in(run: OpRun) -> Flow | None:
    flows = [
        held.flow
        for operand in run.operands
        if operand.taint and operand.array is not None
        for held in operand.taint.parts
        if (elements_of(held, operand.array) & np.isnan(as_real(operand.array))).any()
    ]
    return min(flows, key=by_blame, default=None)
