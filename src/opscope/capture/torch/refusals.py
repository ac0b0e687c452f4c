"""Notes the op that would not take a non-finite value, in case the program ends in its error."""

from collections.abc import Callable
from typing import NamedTuple

from opscope.capture.lineage import Flow
from opscope.capture.rules.harm import HarmChecks
from opscope.capture.rules.runs import Event, flows_in
from opscope.capture.session import Session
from opscope.capture.torch import devices
from opscope.capture.torch.calls import Call
from opscope.capture.torch.op_runs import operands_of
from opscope.recording.vocabulary import Kind

_OPS_AFTER_A_REFUSAL = 8  # more, and the program had caught the error and gone on
_OPS_BEFORE_A_VALIDATION = 3  # autograd detaches each result that it saves
_VALIDATING = (Kind.LINALG, Kind.LOSS, Kind.CHOICE)


class _Refusal(NamedTuple):
    flows: list[Flow]
    event: Event
    op_count: int


class Refusals:
    def __init__(self, session: Session, harm: HarmChecks, mark: Callable[[Call], Event]) -> None:
        self._session, self._harm, self._mark = session, harm, mark
        self._validated: _Refusal | None = None
        self._refused: _Refusal | None = None

    def op_begins(self, call: Call) -> None:
        """After an assertion on a device nothing can be read from it, or saved. So the program is stopped before."""
        op = call.op
        if op.refuses_infinity and devices.may_assert(call.operands[0].given):
            checked = operands_of(call)[: op.asserted]
            # To choose among NaN is harm in its own right.
            flows = [flow for flow in flows_in(checked) if not (op.traits.chooses and flow.summary.nan)]
            if any(flow.is_unintended for flow in flows):
                self._harm.refused(flows, self._mark(call))

    def op_ran(self, call: Call, event: Event) -> None:
        if call.op.kind == Kind.LINALG and (flows := _unintended(call)):  # a later op raises if this one failed
            self._validated = _Refusal(flows, event, self._session.op_count)

    def op_failed(self, call: Call) -> None:
        if call.op.kind in _VALIDATING and (flows := _unintended(call)):
            self._refused = _Refusal(flows, self._mark(call), self._session.op_count)
        elif call.op.kind == Kind.LINALG and (validated := self._validated):
            is_recent = self._session.op_count - validated.op_count <= _OPS_BEFORE_A_VALIDATION
            self._refused = validated if is_recent else self._refused

    def program_failed(self) -> None:
        if self._refused and self._session.op_count - self._refused.op_count <= _OPS_AFTER_A_REFUSAL:
            self._harm.refused(self._refused.flows, self._refused.event)


def _unintended(call: Call) -> list[Flow]:
    return [flow for flow in flows_in(operands_of(call)) if flow.is_unintended]
