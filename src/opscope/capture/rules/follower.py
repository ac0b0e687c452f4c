"""Gives each result of an op the history of its non-finite elements. Healthy ops never come here."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from opscope.capture.lineage import Flow, Lineage, by_blame
from opscope.capture.moment import Clock, Scaling
from opscope.capture.rules import evidence, expectations, literals, overflows, replacements
from opscope.capture.rules.elements import Attribution, Share
from opscope.capture.rules.harm import HarmChecks
from opscope.capture.rules.recipes import Recipes
from opscope.capture.rules.returns import Return
from opscope.capture.rules.runs import (
    Array,
    ArrayOps,
    Event,
    OpRun,
    Region,
    Result,
    Taint,
    TaintedElements,
    Traits,
    size,
)
from opscope.capture.stacks import is_constructing
from opscope.recording.summary import Summary
from opscope.recording.vocabulary import Cause, Phase

_TURNS = (Cause.CONVERTED, Cause.SPREAD, Cause.GRADIENT, Cause.SCALAR)
_NEEDS_NO_EVIDENCE = (Cause.LITERAL, Cause.ALLOWED)
_MOST_CONTENTS = 8


class Follower:
    """Callers hold the session's lock. An adapter calls `follow`, or else its three stages one by one."""

    def __init__(self, lineage: Lineage, clock: Clock, harm: HarmChecks, ops: ArrayOps, *, widens: bool) -> None:
        self.clock, self.harm, self.returns = clock, harm, harm.returns
        self._lineage, self._ops, self._widens = lineage, ops, widens
        self._recipes = Recipes(lineage, ops)
        self.on_replaced: Callable[[Flow, Event], None] | None = None

    def follow(self, run: OpRun) -> list[Taint | None]:
        """The taint of each result of an op that read a tainted value or gave a non-finite one."""
        with np.errstate(all="ignore"):
            if bad := next((result for result in run.results if result.summary.bad), None):
                self._name_constants(run, bad)
            self.harm.before_op(run.traits, run.operands, run.event[1].place, run.event)
            return self.after_op(run, [self.taint_of(run, slot) for slot in range(len(run.results))])

    def taint_of(self, run: OpRun, slot: int) -> Taint | None:
        result = run.results[slot]
        if result.array is None:
            return _contents(run)
        shares = Attribution(run, slot, self._ops).shares() if result.summary.bad else []
        is_only = len(shares) == 1
        parts = tuple(
            TaintedElements(self._flow(run, result, share, is_only=is_only), None if is_only else share.mask)
            for share in shares
        )
        is_birth = any(flow.birth is flow and flow.source.cause == Cause.COMPUTED for flow, *_ in parts)
        is_birth &= not any(part.flow.is_scaled for part in parts)
        overflow = overflows.follow(run, slot, self._ops, is_birth=is_birth) if self._widens else overflows.Overflow()
        if overflow.vanished:
            self.harm.overflow_vanished(overflow.vanished, (result.seq, result.site))
        return Taint(parts, wide=overflow.wide) if parts else None

    def after_op(self, run: OpRun, taints: Sequence[Taint | None]) -> list[Taint | None]:
        """Notes what the op shows that the program expects. A result that has no taint yet may get one."""
        ops, step = self._ops, self.clock.now().step
        if self.on_replaced:
            for flow in replacements.replaced_by(run):
                self.on_replaced(flow, run.event)
        found = expectations.tests_in(run, step, ops)
        answer = expectations.answer_of(run, found, ops)
        self.harm.after_op(run, found or [], expectations.note_lost(run, taints, ops))
        picked = self.harm.picked_among(run)
        everything = []
        for slot, (result, taint) in enumerate(zip(run.results, taints, strict=True)):
            if picked and result.array is not None and not ops.holds_floats(result.array) and size(result.array):
                taint = Taint(choice=self._lineage.carry(picked, result.seq, result.site, step, picked.summary))
            everything.append(taint or (None if slot else answer))
        return everything

    def entered(self, result: Result, cause: Cause | None = None, *, may_return: bool = True) -> Taint:
        """`result` is non-finite, and no recorded op computed it. With no `cause`, it is a constant or else data."""
        array: Array = result.array
        is_nan, stack = bool(result.summary.nan), result.site.place.stack
        is_constant = literals.is_written_out(stack, is_nan=is_nan, depth=1 if array.ndim else 2)
        may_return &= not (is_constant and size(array) == 1)
        if may_return and (found := self.returns.find(array, self.clock.now().step)):
            return Taint((TaintedElements(self._returned(found, result, result.summary)),))
        cause = cause or (Cause.LITERAL if is_constant or not array.ndim else Cause.DATA)
        run = OpRun(Traits(result.site.place.type), (result.seq, result.site), (), (result,))
        return Taint((TaintedElements(self._flow(run, result, Share(None, cause), is_only=True)),))

    def carried(self, taint: Taint, result: Result) -> Taint:
        """`taint` has reached `result` by a way that was not followed, so its elements are no longer told apart."""
        flow = self._lineage.carry(taint.flows[0], result.seq, result.site, self.clock.now().step, result.summary)
        return Taint((TaintedElements(flow),))

    def doubtful(self, result: Result, doubt: str) -> Taint:
        """`result` is non-finite, and its birth was not seen. `doubt` says why."""
        flow = self._lineage.begin(Cause.COMPUTED, result.seq, result.site, self.clock.now().step, result.summary)
        flow.doubt = doubt
        return Taint((TaintedElements(flow),))

    def _name_constants(self, run: OpRun, result: Result) -> None:
        """A non-finite operand that has no taint is a constant of the graph."""
        for operand in run.operands:
            if operand.taint is None and operand.array is not None and (own := self._ops.summarize(operand.array)).bad:
                constant = Result(operand.array, result.seq, result.site, own)
                flow = self._flow(run, constant, Share(None, Cause.LITERAL), is_only=True)
                operand.taint = Taint((TaintedElements(flow),))

    def _returned(self, found: Return, result: Result, summary: Summary) -> Flow:
        flow = self._lineage.carry(found.flow, result.seq, result.site, self.clock.now().step, summary)
        flow.inferred = found.is_inferred
        return flow

    def _flow(self, run: OpRun, result: Result, share: Share, *, is_only: bool) -> Flow:
        (parent, cause, mask, others), place, moment = share, result.site.place, self.clock.now()
        summary = result.summary if is_only or mask is None else summary_within(result.array, mask, self._ops)
        where, region = (result.seq, result.site, moment.step, summary), _region(run, parent)
        rows = []
        is_data = parent is not None and parent.source.cause == Cause.DATA
        if cause in _TURNS and parent and is_data and not expectations.is_expected(parent, region):
            cause = Cause.USED
        if cause == Cause.SCALAR and parent is None and (found := self.returns.as_number(moment.step)):
            flow = self._returned(found, result, summary)
        elif cause is None:
            assert parent is not None
            flow = self._lineage.carry(parent, *where)
            self._recipes.carried(flow.birth, run)
        else:
            cause, before = (Cause.ALLOWED, None) if moment.is_allowed else (cause, parent)
            flow = self._lineage.begin(cause, *where, before)
            if before and before.source.is_deliberate:  # which this op is blamed for only if that is so
                flow.doubt = next((link.doubt for link in before.history() if link.doubt), None)
            flow.source.is_initial = not moment.has_begun or is_constructing(place.stack)
            if cause not in _NEEDS_NO_EVIDENCE:
                rows = evidence.gather(run, result, mask, self._lineage, self._ops)
                self._lineage.attach(flow, rows)
        flow.others, flow.iteration, flow.region = tuple(other.birth for other in others), run.iteration, region
        if place.phase == Phase.BACKWARD or (parent is None and moment.scaling is Scaling.SCALER):
            overflowed_half = cause == Cause.COMPUTED and self._ops.dtype_of(result.array) == "float16"
            flow.is_scaled |= (
                overflowed_half if moment.scaling is Scaling.BY_HAND else moment.scaling is not Scaling.NONE
            )
        if rows:
            self._recipes.born(flow, run, result, rows)
        return flow


def doubt_births(taints: Iterable[Taint | None], doubt: str | None) -> None:
    """What began in an op that hides the program's code began at some line of that code."""
    for flow in (flow for taint in taints if taint and doubt for flow in taint.flows):
        if flow.birth is flow and flow.source.cause != Cause.ALLOWED:
            flow.doubt = doubt


def summary_within(array: Array, mask: Array, ops: ArrayOps) -> Summary:
    return ops.summarize(ops.xp.where(mask, ops.as_real(array), 0))._replace(min=None, max=None)


def _region(run: OpRun, parent: Flow | None) -> Region | None:
    taints = (operand.taint for operand in run.operands if parent and parent.source.cause == Cause.DATA)
    return next((taint.region_of(parent) for taint in taints if taint and parent in taint.possible_flows), None)


def _contents(run: OpRun) -> Taint | None:
    """A container holds whatever went into it, the latest of each source."""
    contents = {}
    for operand in run.operands:
        for part in operand.taint.parts if operand.taint else ():
            shape = part.shape if operand.array is None else operand.array.shape
            contents[part.flow.source.key, shape] = TaintedElements(part.flow, None, shape)
    kept = sorted(contents.values(), key=lambda part: by_blame(part.flow))[:_MOST_CONTENTS]
    return Taint(tuple(kept)) if kept else None
