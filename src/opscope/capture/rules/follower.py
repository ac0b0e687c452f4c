"""Gives each result of an op the history of its non-finite elements. Healthy ops never come here."""

from collections.abc import Iterable

import numpy as np

from opscope.capture.allowance import allowance
from opscope.capture.arrays.held_rows import HeldRows
from opscope.capture.arrays.values import Array, as_real, holds_floats, non_finite, summarize
from opscope.capture.lineage import Flow, by_blame
from opscope.capture.rules import evidence
from opscope.capture.rules.elements import Share, share_out
from opscope.capture.rules.expectations import is_expected, note_discarded, note_expectations
from opscope.capture.rules.harm import HarmChecks
from opscope.capture.rules.returns import Returns
from opscope.capture.rules.runs import OpRun, Result, Taint, TaintedElements, Traits
from opscope.capture.session import Session
from opscope.capture.stacks import is_constructing, names_constant
from opscope.recording.summary import Summary
from opscope.recording.vocabulary import Cause, Phase

_TURNS = (Cause.CONVERTED, Cause.SPREAD, Cause.GRADIENT, Cause.SCALAR)
_NEEDS_NO_EVIDENCE = (Cause.LITERAL, Cause.ALLOWED)
_MOST_CONTENTS = 8


class Follower:
    """Callers hold the session's lock."""

    def __init__(self, session: Session, held_rows: HeldRows) -> None:
        self.is_scaling = False  # the program has a loss scaler, which will check its gradients
        self.returns = Returns()
        self.harm = HarmChecks(session, self.returns, held_rows)
        self._session = session

    def follow(self, run: OpRun) -> list[Taint | None]:
        """The taint of each result of an op that read a tainted value or gave a non-finite one."""
        with np.errstate(all="ignore"):
            if bad := next((result for result in run.results if result.summary.bad), None):
                self._name_literals(run, bad)
            picked = self.harm.op_ran(run)
            answer = note_expectations(run, self._session.steps.current)
            taints = [
                self._taint(run, slot) or self._side_taint(run, slot, picked, answer)
                for slot in range(len(run.results))
            ]
            if bad and run.traits.masks:
                note_discarded(run, taints)
            return taints

    def entered(self, result: Result, cause: Cause | None = None) -> Taint:
        """`result` is non-finite, and no recorded op computed it. With no `cause`, it is a constant or else data."""
        session, array = self._session, result.array
        assert array is not None
        step, stack = session.steps.current, result.site.place.stack
        is_spelled_out = names_constant(stack, is_nan=bool(result.summary.nan), depth=1 if array.ndim else 2)
        if not (is_spelled_out and array.size == 1) and (found := self.returns.find(array, step)):
            flow = session.lineage.carry(found.flow, result.seq, result.site, step, result.summary)
            flow.inferred = found.is_inferred
            return Taint((TaintedElements(flow),))
        cause = cause or (Cause.LITERAL if is_spelled_out or not array.ndim else Cause.DATA)
        run = OpRun(Traits(result.site.place.type), (result.seq, result.site), (), (result,))
        return Taint((TaintedElements(self._flow(run, result, Share(None, cause, non_finite(array)), is_only=True)),))

    def carried(self, taint: Taint, result: Result) -> Taint:
        """`taint` has reached `result` by a way that was not followed, so its elements are no longer told apart."""
        step = self._session.steps.current
        flow = self._session.lineage.carry(taint.flows[0], result.seq, result.site, step, result.summary)
        return Taint((TaintedElements(flow),))

    def doubtful(self, result: Result, doubt: str) -> Taint:
        """`result` is non-finite, and its birth was not seen. `doubt` says why."""
        step = self._session.steps.current
        flow = self._session.lineage.begin(Cause.COMPUTED, result.seq, result.site, step, result.summary)
        flow.doubt = doubt
        return Taint((TaintedElements(flow),))

    def _name_literals(self, run: OpRun, result: Result) -> None:
        for operand in run.operands:
            if operand.taint is None and operand.array is not None and (summary := summarize(operand.array)).bad:
                literal = Result(operand.array, result.seq, result.site, summary)
                share = Share(None, Cause.LITERAL, non_finite(operand.array))
                operand.taint = Taint((TaintedElements(self._flow(run, literal, share, is_only=True)),))

    def _taint(self, run: OpRun, slot: int) -> Taint | None:
        result = run.results[slot]
        if result.array is None:
            return _contents(run)
        if not result.summary.bad:
            return None
        shares = share_out(run, slot)
        is_only = len(shares) == 1
        flows = [self._flow(run, result, share, is_only=is_only) for share in shares]
        return Taint(
            tuple(
                TaintedElements(flow, None if is_only else share.mask)
                for flow, share in zip(flows, shares, strict=True)
            )
        )

    def _side_taint(self, run: OpRun, slot: int, picked: Flow | None, answer: Taint | None) -> Taint | None:
        result = run.results[slot]
        if picked is None or result.array is None or holds_floats(result.array):
            return answer if slot == 0 else None
        step = self._session.steps.current
        return Taint(choice=self._session.lineage.carry(picked, result.seq, result.site, step, picked.summary))

    def _flow(self, run: OpRun, result: Result, share: Share, *, is_only: bool) -> Flow:
        session, (parent, cause, mask, others), place = self._session, share, result.site.place
        assert result.array is not None
        summary = result.summary if is_only else _within(result.array, mask)
        where = result.seq, result.site, session.steps.current, summary
        if cause in _TURNS and parent and parent.source.cause == Cause.DATA and not is_expected(parent):
            cause = Cause.USED
        if cause is None:
            assert parent is not None
            flow = session.lineage.carry(parent, *where)
        else:
            cause = Cause.ALLOWED if allowance.depth else cause
            flow = session.lineage.begin(cause, *where, None if allowance.depth else parent)
            if flow.parent and flow.parent.source.is_deliberate:  # which this op is blamed for only if that is so
                flow.doubt = next((link.doubt for link in flow.parent.history() if link.doubt), None)
            flow.source.is_initial = is_constructing(place.stack)
            if cause not in _NEEDS_NO_EVIDENCE:
                session.lineage.attach(flow, evidence.gather(run, result, mask, session.lineage))
        flow.others, flow.iteration = tuple(other.birth for other in others), run.iteration
        if place.phase == Phase.BACKWARD:
            # A gradient that overflows float16 is taken to be that of a scaler, even of one written by hand.
            flow.is_scaled |= self.is_scaling or (cause == Cause.COMPUTED and result.array.dtype == np.float16)
        return flow


def doubt_births(taints: Iterable[Taint | None], doubt: str | None) -> None:
    """What began in an op that hides the program's code began at some line of that code."""
    for flow in (flow for taint in taints if taint and doubt for flow in taint.flows):
        if flow.birth is flow and flow.source.cause != Cause.ALLOWED:
            flow.doubt = doubt


def _contents(run: OpRun) -> Taint | None:
    """A container holds whatever went into it, the latest of each taint source."""
    contents = {}
    for operand in run.operands:
        for held in operand.taint.parts if operand.taint else ():
            shape = held.shape if operand.array is None else operand.array.shape
            contents[held.flow.source.key, shape] = TaintedElements(held.flow, None, shape)
    kept = sorted(contents.values(), key=lambda held: by_blame(held.flow))[:_MOST_CONTENTS]
    return Taint(tuple(kept)) if kept else None


def _within(array: Array, mask: Array) -> Summary:
    return summarize(as_real(array)[mask])
