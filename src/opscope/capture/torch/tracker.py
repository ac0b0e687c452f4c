"""Hands each call that meets a non-finite value to the rules, and keeps the taints that they give by storage."""

import functools

import torch
from torch import Tensor, UntypedStorage

from opscope.capture.following import follower_for
from opscope.capture.lineage import by_blame
from opscope.capture.moment import Clock, Scaling
from opscope.capture.rules import literals
from opscope.capture.rules.follower import doubt_births
from opscope.capture.rules.runs import Event, Taint, TaintedElements, flows_in
from opscope.capture.session import Session
from opscope.capture.torch import op_runs, private, values
from opscope.capture.torch.calls import Call, Operand, Output
from opscope.capture.torch.events import Events
from opscope.capture.torch.memory import Memories
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.refusals import Refusals
from opscope.capture.torch.scaler import Scaler
from opscope.capture.torch.state import State
from opscope.capture.torch.storages import Layout, can_read, covers_storage
from opscope.capture.torch.taints import StorageTaint, after_write
from opscope.recording.vocabulary import Cause


class Tracker:
    """Callers hold the session's lock, and have made their ops unobserved."""

    def __init__(self, session: Session, memories: Memories, modules: Modules, events: Events) -> None:
        self.clock = Clock(session.steps)
        self.scaled_step: int | None = None  # the latest whose backward pass was scaled
        self._session, self._memories, self._mark = session, memories, events.mark
        self._follower = follower_for(session, self.clock, values)
        self.harm = self._follower.harm
        self.state = State(session, memories, modules, self.harm)
        self.scaler, self.refusals = Scaler(session, self.harm, events.mark), Refusals(session, self.harm, events.mark)

    def before_op(self, call: Call) -> None:
        operands = op_runs.operands_of(call)
        self.harm.before_op(call.op.traits, operands, call.place, functools.partial(self._mark, call))
        self.refusals.op_begins(call)
        if call.op.base == "amp_foreach_non_finite_check_and_unscale":
            self.scaler.checking(flows_in(operands))

    def produced(self, call: Call, output: Output) -> None:
        """An op wrote `output`, which is non-finite, lies in a tainted storage, or may hide an overflow."""
        call.taints[output.seq] = taint = self._follower.taint_of(op_runs.giving(call, output), 0)
        doubt_births([taint], call.doubt)
        self.store(call, output, taint)

    def after_op(self, call: Call, event: Event, outputs: list[Output]) -> None:
        self.refusals.op_ran(call, event)
        own = [call.taints.get(output.seq) for output in outputs]
        taints = self._follower.after_op(op_runs.whole(call, event, outputs), own)
        for output, taint in zip(outputs, taints, strict=True):
            if taint and (taint.choice or (taint.tests and not output.memory.taint)):
                self._memories.set_taint(output.memory, StorageTaint([], choice=taint.choice, tests=taint.tests))

    def store(self, call: Call, output: Output, taint: Taint | None) -> None:
        self._memories.set_taint(output.memory, after_write(output.memory.taint, output.elements, taint))
        if output.target is not None:
            self.state.written(call, output, taint)

    def allocated(self, output: Output) -> None:
        step = self._session.steps.current
        flow = self._session.lineage.begin(Cause.UNINITIALISED, output.seq, output.site, step, output.summary)
        if self._memories.has_unintended:
            flow.doubt = "it is in memory that no op wrote, and a kernel may have computed it from an earlier one"
        if output.target is None or output.memory.taint is None:  # else it was resized, and only a part is new
            self._memories.set_taint(output.memory, StorageTaint([flow], is_fresh=output.target is None))

    def entered(self, call: Call, output: Output, cause: Cause) -> None:
        """`output` is non-finite, and no recorded op computed it."""
        follower, result, stack = self._follower, op_runs.result_of(output), call.place.run_stack
        if call.op.base.startswith("lift_fresh") and _is_typed_in(call, output):
            cause = Cause.LITERAL
        may_return = cause == Cause.DATA and not private.loads_data(stack)
        is_loaded = may_return and call.op.base == "set"
        if is_loaded and (saved := follower.returns.with_bytes_of(_as_bytes(output.elements.untyped_storage()))):
            taint = follower.carried(Taint((TaintedElements(saved),)), result)
        else:
            taint = follower.entered(result, cause, may_return=may_return and not is_loaded)
        self.store(call, output, taint)

    def copied_bytes(self, source: Operand, output: Output) -> None:
        """A whole storage was copied as bytes, as `deepcopy` does."""
        if source.taint and covers_storage(source.given) and covers_storage(output.elements):
            self._memories.set_taint(output.memory, source.taint.copy())

    def loss(self, call: Call, *, is_scaled: bool) -> None:
        if flows := flows_in(op_runs.operands_of(call)):
            count, taint = max(own.given.numel() for own in call.operands), Taint(tuple(map(TaintedElements, flows)))
            self.harm.loss(taint, count, functools.partial(self._mark, call), is_scaled=is_scaled)

    def gradients(self, call: Call, target: str) -> None:
        self.harm.gradients(flows_in(op_runs.operands_of(call)), functools.partial(self._mark, call), target)

    def read_out(self, call: Call) -> None:
        event = functools.partial(self._mark, call)
        for operand in op_runs.operands_of(call):
            if operand.taint and operand.array is not None:
                self.harm.read_out(operand.taint, operand.array, call.place.stack, event, call.op.type.op)

    def saving(self) -> None:
        """What is loaded later has its history, if it has the same bytes."""
        self.state.sweep()
        self.harm.saving()
        self.state.check_unseen_writes()
        for memory in list(self._memories.tainted.values()):
            flows = [flow for flow in memory.taint.flows if not flow.source.is_deliberate] if memory.taint else []
            if flows and (storage := memory()) is not None and can_read(storage):
                self._follower.returns.remember(min(flows, key=by_blame), _as_bytes(storage))

    def program_ended(self, failure: BaseException | None) -> None:
        self.state.sweep()
        if failure:
            self.refusals.program_failed()
        self.harm.program_ended(failure)
        self.scaler.program_ended()
        self.state.check_unseen_writes()

    def may_be_scaled(self, tensor: Tensor) -> bool:
        """Whether what came from another process may be a gradient that a loss scaler will check."""
        is_by_hand = self.clock.scaling is Scaling.BY_HAND and tensor.dtype == torch.float16
        return self.clock.scaling is Scaling.SCALER or is_by_hand or self.scaled_step == self._session.steps.current


def _is_typed_in(call: Call, output: Output) -> bool:
    """Tells `torch.tensor([0, inf])` from `torch.tensor(rows)`, which are one op to PyTorch."""
    if not output.elements.untyped_storage().resizable():
        return False  # it is a NumPy array's memory
    is_mask = not (output.summary.nan or output.summary.pos_inf)
    return is_mask or literals.is_written_out(call.place.stack, is_nan=bool(output.summary.nan))


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return Layout(torch.uint8, 0, (storage.nbytes(),), (1,)).over(storage)
