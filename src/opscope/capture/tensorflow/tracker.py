"""Follows non-finite values through one op, be it eager or replayed, with the rules that are TensorFlow's own."""

import re
import weakref
from typing import Any

from opscope.capture.arrays.values import Array, holds_floats
from opscope.capture.lineage import Flow
from opscope.capture.rules.follower import Follower
from opscope.capture.rules.runs import Event, OpRun, Result, Taint, TaintedElements, flows_in
from opscope.capture.session import Session
from opscope.capture.sites import Site
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.collectives import Collectives
from opscope.capture.tensorflow.inbox import Inbox
from opscope.capture.tensorflow.locator import is_within
from opscope.capture.tensorflow.tensors import ValueRecord, read_variable
from opscope.recording.vocabulary import Cause, Harm, Kind, Phase


class Tracker:
    """Callers hold the session's lock."""

    def __init__(self, session: Session, follower: Follower, inbox: Inbox) -> None:
        self.scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.parameters: weakref.WeakSet[ValueRecord] = weakref.WeakSet()  # the variables that a tape was asked about
        self.collectives = Collectives(session, follower)
        self._session, self._follower, self._inbox = session, follower, inbox
        self._piped: Flow | None = None  # the latest to come out of a tf.data function
        self._skipped_step: int | None = None

    def op_ran(self, run: OpRun, *, is_replay: bool) -> list[Taint | None]:
        site = run.event[1]
        if (same := _unchanged(run)) is not None:
            return [same]
        if ops.is_collective(run.traits.type.op):
            return self.collectives.follow(run)
        if run.traits.is_test and is_within(site, private.SCALER_CHECK_FRAME):
            self._scaler_found(run, is_replay=is_replay)
        if _brings_values_in(run):
            inside = self._follower.follow(run) if flows_in(run.operands) else [None] * len(run.results)
            return [self.arrived(result, taint) for result, taint in zip(run.results, inside, strict=True)]
        taints = self._follower.follow(run)
        if is_within(site, private.SCALE_LOSS_FRAME):
            for flow in (flow for taint in taints if taint for flow in taint.flows):
                flow.is_scaled |= flow.birth is flow
        return taints

    def arrived(self, result: Result, inside: Taint | None) -> Taint | None:
        """A value came out of a container, a file or a dataset. `inside` is its taint by what is known to be there."""
        if result.array is None or not result.summary.bad:
            return inside
        self._inbox.empty()
        if inside and (inside.flows[0].source.cause != Cause.DATA or self._piped is None):
            return inside
        found = self._follower.returns.find(result.array, self._session.steps.current)
        piped = self._piped if "TensorList" not in result.site.place.type.op else None
        if piped and (found is None or found.is_inferred) and (piped.summary.nan or not result.summary.nan):
            taint = self._follower.carried(Taint((TaintedElements(piped),)), result)
            taint.flows[0].inferred = True
            return taint
        return inside if inside and found is None else self._follower.entered(result, Cause.DATA)

    def left_dataset_function(self, taint: Taint, array: Array) -> None:
        if flow := next((flow for flow in taint.flows if not flow.source.is_deliberate), None):
            self._follower.returns.left(flow, array, self._session.steps.current)
            self._piped = flow

    def wrote(
        self, name: str, known: ValueRecord | None, taint: Taint | None, before: Taint | None, event: Event
    ) -> None:
        """A metric's total is a result on its way out, which is harm only once it is read."""
        if taint and any(flow.is_gradient for flow in taint.flows) and self.accumulates(known, event[1]):
            return
        if (taint or before) and not is_within(event[1], private.METRIC_FRAME):
            op, label = event[1].place.type.op, variable_label(name)
            is_copy, is_update = ops.traits_of(op).copies, "Apply" in op  # an optimizer's fused op
            self._follower.harm.state(taint, before, event, label, is_copy=is_copy, is_update=is_update, identity=known)

    def accumulates(self, known: ValueRecord | None, write: Site) -> bool:
        """Given a write of a gradient. A sum of gradients is still a gradient, which the program may yet test."""
        is_sum = write.place.type.op == "AssignAddVariableOp" and write.place.phase != Phase.OPTIMIZER
        return is_sum and bool(self.parameters) and known is not None and known not in self.parameters

    def _scaler_found(self, run: OpRun, *, is_replay: bool) -> None:
        session, flows = self._session, flows_in(run.operands)
        if not flows or self._skipped_step == session.steps.current:
            return
        self._skipped_step = session.steps.current
        session.facts["skipped_updates"] += 1
        session.step_log.note(session.steps.current, skipped=True)
        for scaler in self.scalers:
            variable = getattr(getattr(scaler, "dynamic_scale", None), "value", None)
            scale = None if variable is None else read_variable(variable.handle, variable.dtype.as_datatype_enum)
            # By the time of a replay, the scaler has halved its scale.
            if scale is not None and scale * (2 if is_replay else 1) <= 1:
                self._follower.harm.report(Harm.SCALER, flows[0], run.event, stops=True)


def variable_label(name: str | None) -> str:
    return f"the variable {name}" if name and not re.fullmatch(r"Variable(_\d+)?", name) else "a variable"


def _unchanged(run: OpRun) -> Taint | None:
    """The taint of a value that the op merely hands on, as an identity or a reshape does."""
    if run.traits.type.kind != Kind.VIEW or len(run.results) != 1 or not run.operands:
        return None
    taint, (result,) = run.operands[0].taint, run.results
    may_be_spoiled = bool(result.summary.bad) or result.array is None
    if taint and taint.wide is not None and result.array is not None and taint.wide.shape != result.array.shape:
        return None
    return taint if taint and len(taint.parts) == int(may_be_spoiled) else None


def _brings_values_in(run: OpRun) -> bool:
    """Whether the op's floats come from something other than numbers: a dataset, a file, or Python."""
    op = run.traits.type
    if not any(result.summary.bad for result in run.results) or op.op in ops.VARIABLE_READS or op.kind == Kind.CAST:
        return False
    if any(holds_floats(operand.array) for operand in run.operands) or ops.writes_variables(op.op):
        return False
    return "PyFunc" in op.op or not run.operands or any(operand.array is None for operand in run.operands)
