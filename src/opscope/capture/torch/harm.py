"""The checks for harm: the loss, the model's state, choices, read-outs and the loss scaler."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from opscope.capture.lineage import Flow, by_blame
from opscope.capture.rules.endings import is_unintended, was_deliberate
from opscope.capture.session import Session
from opscope.capture.stacks import Stack, is_constructing
from opscope.capture.torch import private
from opscope.capture.torch.calls import Call, Output
from opscope.capture.torch.elements import flows_in, sources_in
from opscope.capture.torch.events import Event
from opscope.capture.torch.expectations import NanTest
from opscope.capture.torch.memory import Memories, Memory, Taint
from opscope.capture.torch.modules import Modules, unnamed
from opscope.capture.torch.tracker import Tracker
from opscope.capture.torch.values import as_real, elements_of
from opscope.recording.vocabulary import Cause, Harm, Kind, Phase

_OPS_AFTER_A_REFUSAL = 8  # more, and the program had caught the error and gone on
_OPS_BEFORE_A_VALIDATION = 3  # autograd detaches each result that it saves
_OPS_BETWEEN_INDEXINGS = 500
_VALIDATING = (Kind.LINALG, Kind.LOSS, Kind.CHOICE)


class _Refusal(NamedTuple):
    """A non-finite value that the program may be about to fail on."""

    flow: Flow
    event: Event
    op_count: int


class HarmChecks:
    """`mark` records a call as an event with no output, to give harm a place where no result does."""

    def __init__(
        self, session: Session, memories: Memories, modules: Modules, tracker: Tracker, mark: Callable[[Call], Event]
    ) -> None:
        self._session, self._memories, self._modules, self._tracker, self._mark = (
            session,
            memories,
            modules,
            tracker,
            mark,
        )
        self.report = session.harm  # a replay reports only what the program's own values confirm
        self._state: dict[int, tuple[Memory, str]] = {}
        self._indexed_at: int | None = None
        self._discarded: Flow | None = None
        self._last_discarded: Flow | None = None  # if the latest update was skipped
        self._found: tuple[NanTest, int] | None = None  # and the step
        self._outlived: set[Stack] = set()  # tests that found something, after which the program went on
        self._validated: _Refusal | None = None
        self._refused: _Refusal | None = None

    def before_op(self, call: Call) -> None:
        """A tainted op is about to run. Choices are checked now, since sampling from NaN fails or kills a GPU."""
        op = call.op
        if op.kind == Kind.VIEW or call.place.phase == Phase.BACKWARD:
            return
        self._check_indices(call)
        if op.chooses and (flow := _nan_in(call)) and not flow.is_scaled and flow.source.cause != Cause.ALLOWED:
            self.report(Harm.CHOICE, flow, *self._mark(call), stops=True, target=op.type.op)
        elif op.base == "amp_foreach_non_finite_check_and_unscale":
            self._discarded = min(_flows(call), key=by_blame, default=self._discarded)

    def after_op(self, call: Call, event: Event, outputs: list[Output]) -> None:
        if call.op.kind == Kind.READ:
            self.read_out(call, event)
        elif call.op.kind == Kind.LINALG and (flow := next(filter(is_unintended, _flows(call)), None)):
            self._validated = _Refusal(flow, event, self._session.op_count)  # a later op raises if this one failed
        elif call.op.picks and outputs and not outputs[-1].elements.is_floating_point():
            flow = _nan_in(call)
            if flow and not flow.source.is_deliberate and not flow.is_scaled and outputs[-1].elements.numel():
                step, indices = self._session.steps.current, outputs[-1]
                choice = self._session.lineage.carry(flow, indices.seq, indices.site, step, flow.summary)
                self._memories.set_taint(indices.memory, Taint([], choice=choice))

    def op_failed(self, call: Call) -> None:
        if call.op.kind in _VALIDATING and (flows := [flow for flow in _flows(call) if is_unintended(flow)]):
            self._refused = _Refusal(flows[0], self._mark(call), self._session.op_count)
        elif call.op.kind == Kind.LINALG and (validated := self._validated):
            is_recent = self._session.op_count - validated.op_count <= _OPS_BEFORE_A_VALIDATION
            self._refused = validated if is_recent else self._refused

    def loss(self, call: Call, *, is_scaled: bool) -> None:
        self._went_on()
        flows = [flow for flow in _flows(call) if not flow.is_scaled and flow.source.cause != Cause.ALLOWED]
        if any(operand.given.numel() > 1 for operand in call.operands):
            flows = [flow for flow in flows if not flow.source.is_deliberate]  # the seed gradient may leave a mask out
        if flows:
            self.report(Harm.LOSS, flows[0], *self._mark(call), stops=not is_scaled)

    def gradients(self, call: Call, target: str) -> None:
        """An update is about to use them."""
        if flow := next((flow for flow in _flows(call) if flow.source.cause != Cause.ALLOWED), None):
            self.report(Harm.GRADIENT, flow, *self._mark(call), stops=True, target=target)

    def read_out(self, call: Call, event: Event | None = None) -> None:
        self._check_indices(call)
        for test in (test for operand in call.operands if operand.taint for test in operand.taint.tests):
            if is_unintended(test.flow) and call.operands[0].given.dtype == torch.bool:
                if self._found and self._found[1] < self._session.steps.current:
                    self._went_on()
                self._found = test, self._session.steps.current
        flows = [flow for flow in _flows(call) if not flow.source.is_deliberate]
        if flows and call.op.base != "print":
            self._tracker.returns.was_read(flows[0], self._session.steps.current, call.operands[0].given.numel())
        if flows := [flow for flow in flows if not flow.is_scaled]:
            name = call.op.type.op
            self.report(Harm.READ_OUT, flows[0], *(event or self._mark(call)), stops=False, target=name)

    def scale_updating(self, call: Call) -> None:
        scale, _, found_inf = call.args[:3]
        flow, self._discarded = self._discarded, None
        is_skipped = bool(found_inf.item())
        self._last_discarded = flow if is_skipped else None
        if is_skipped:
            self._session.facts["skipped_updates"] += 1
            if flow is not None and scale.item() <= 1:
                self.report(Harm.SCALER, flow, *self._mark(call), stops=True)

    def update_taken(self) -> None:
        self._last_discarded = None

    def written(self, call: Call, output: Output, flows: list[Flow]) -> None:
        """An op wrote `flows` into a tensor that was there before."""
        assert output.target is not None
        old = {flow.source.key: flow for flow in (output.target.taint.flows if output.target.taint else ())}
        for flow in sorted(flows, key=by_blame):
            was = old.get(flow.source.key)
            is_new = was is None or (flow.summary.nan and not was.summary.nan)
            if is_new and self._spoils_state(call, flow) and (name := self._state_name(output)):
                self.report(Harm.STATE, flow, output.seq, output.site, stops=True, target=name)
                return

    def sweep(self, *, is_unused: bool = False) -> None:
        """Find state that was replaced rather than written to, as by `.data =`.

        `is_unused` says that the program never ran a model. What it put into one was then its result, not a start.
        """
        flows = [
            flow for memory in list(self._memories.tainted.values()) if memory.taint for flow in memory.taint.flows
        ]
        for flow in flows if is_unused else ():
            flow.source.is_initial &= is_constructing(flow.birth.site.place.stack)
        if any(map(_spoils_when_assigned, flows)):
            for description, tensor in self._modules.holders():
                self.assigned(description, tensor, is_initial=False)

    def assigned(self, description: str, tensor: Tensor, *, is_initial: bool) -> None:
        for elements, memory in self._memories_of(tensor):
            flows = [flow for flow, _ in sources_in(memory.taint, elements, elements)] if memory.taint else []
            for flow in sorted(flows, key=by_blame):
                flow.source.is_initial |= is_initial
                if _spoils_when_assigned(flow):
                    self.report(Harm.STATE, flow, flow.seq, flow.site, stops=True, target=description)
                    return

    def program_ended(self, failure: BaseException | None) -> None:
        """A program that ends on a non-finite value, which it found and did nothing about, ended because of it."""
        session = self._session
        self.sweep(is_unused=not session.steps.has_begun)
        if failure and self._refused and session.op_count - self._refused.op_count <= _OPS_AFTER_A_REFUSAL:
            flow, (seq, site), _ = self._refused
            self.report(Harm.ERROR, flow, seq, site, stops=True, target=site.place.type.op)
        elif self._found and self._found[1] == session.steps.current:
            test = self._found[0]
            is_routine = failure is None and test.event[1].place.stack in self._outlived
            if _ended_program(test, failure) and not (is_routine or test.flow.source.was_harmless):
                self.report(Harm.ERROR, test.flow, *test.event, stops=True)
        if self._last_discarded and not session.harm_count:
            session.lineage.write(self._last_discarded.birth)

    def state_changed(self) -> None:
        self._indexed_at = None

    def _went_on(self) -> None:
        if self._found:
            self._outlived.add(self._found[0].event[1].place.stack)

    def _check_indices(self, call: Call) -> None:
        for operand in call.operands:
            if operand.taint and (flow := operand.taint.choice):
                self.report(Harm.CHOICE, flow, flow.seq, flow.site, stops=True, target=flow.site.place.type.op)

    def _spoils_state(self, call: Call, flow: Flow) -> bool:
        if call.op.copies:
            return _spoils_when_assigned(flow)
        if flow.source.is_deliberate:
            return flow.source.cause == Cause.DATA and bool(flow.summary.nan) and self._session.steps.has_begun
        if is_constructing(call.place.stack) or not (self._session.steps.has_begun or flow.summary.nan):
            flow.source.is_initial = True
            return False
        return True

    def _state_name(self, output: Output) -> str | None:
        now = self._session.op_count
        if (
            self._indexed_at is None
            or now - self._indexed_at > _OPS_BETWEEN_INDEXINGS
            or self._modules.has_loose_weights
        ):
            self._indexed_at, self._state = now, {}
            for description, tensor in self._modules.holders():
                for _, memory in self._memories_of(tensor):
                    self._state.setdefault(id(memory), (memory, description))
        if known := self._state.get(id(output.memory)):
            return known[1]
        assert output.target is not None
        base = private.view_base(output.target.given)
        tensor = output.target.given if base is None else base
        is_parameter = tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, Parameter))
        return unnamed(tensor) if is_parameter and output.site.place.phase != Phase.BACKWARD else None

    def _memories_of(self, tensor: Tensor) -> list[tuple[Tensor, Memory]]:
        pieces = (elements_of(inner) for inner in private.unwrapped(tensor) if not is_lazy(inner))
        return [(piece, memory) for piece in pieces if piece is not None and (memory := self._memories.find(piece))]


def _flows(call: Call) -> list[Flow]:
    return sorted((flow for operand in call.operands for flow in flows_in(operand)), key=by_blame)


def _nan_in(call: Call) -> Flow | None:
    flows = []
    for operand in call.operands:
        if operand.taint and (values := operand.before) is not None:
            found = sources_in(operand.taint, values, values)
            flows += [flow for flow, mask in found if (mask & as_real(values).isnan()).any()]
    return min(flows, key=by_blame, default=None)


def _ended_program(test: NanTest, failure: BaseException | None) -> bool:
    flow, _, (_, site), is_scalar = test
    if failure is None:  # as in `if isnan(loss): break`
        return is_scalar and not flow.is_scaled and not flow.source.is_deliberate
    is_anomaly_mode = site.place.phase == Phase.BACKWARD  # whose check raises from inside the engine
    return is_anomaly_mode or was_deliberate(failure)


def _spoils_when_assigned(flow: Flow) -> bool:
    """Initial values are not harm. Nor is a tensor with only -inf: that is how masks and log-zeros are stored."""
    return (
        not flow.source.is_deliberate and not flow.source.is_initial and bool(flow.summary.nan or flow.summary.pos_inf)
    )
