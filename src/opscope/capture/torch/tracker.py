"""Keeps, for each storage, the taint sources of non-finite elements in it. Healthy ops never come here."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from opscope.capture.allowance import allowance
from opscope.capture.lineage import Flow, by_blame
from opscope.capture.session import Session
from opscope.capture.stacks import Stack, is_constructing, names_constant
from opscope.capture.torch import evidence, private
from opscope.capture.torch.calls import Call, Operand, Output
from opscope.capture.torch.elements import Share, labels_of, share_out
from opscope.capture.torch.expectations import is_expected, region_of_data
from opscope.capture.torch.memory import Memories, Region, Taint, covers_storage
from opscope.capture.torch.returns import Returns
from opscope.capture.torch.values import as_real, can_be_non_finite, summarize
from opscope.recording.summary import Summary
from opscope.recording.vocabulary import Cause, Phase

_TURNS = (Cause.CONVERTED, Cause.SPREAD, Cause.GRADIENT, Cause.SCALAR)
_NEEDS_NO_EVIDENCE = (Cause.LITERAL, Cause.ALLOWED)


class Tracker:
    def __init__(self, session: Session, memories: Memories) -> None:
        self.is_scaling = False  # ops now compute a scaled loss or its gradients
        self.is_scaling_by_hand = False  # or perhaps they do: the loss was multiplied by a constant
        self.scaled_step: int | None = None  # the latest whose backward pass was scaled
        self._session, self._memories = session, memories
        self.returns = Returns()

    def produced(self, call: Call, output: Output) -> list[Flow]:
        """An op wrote `output`, which is non-finite or lies in a tainted storage."""
        shares = share_out(call, output) if output.summary.bad else []
        flows = [self._flow(call, output, share, is_only=len(shares) == 1) for share in shares]
        self.store(output, flows, [share.mask for share in shares])
        return flows

    def allocated(self, output: Output) -> None:
        step = self._session.steps.current
        flow = self._session.lineage.begin(Cause.UNINITIALISED, output.seq, output.site, step, output.summary)
        if output.target is None:
            self._memories.set_taint(output.memory, Taint([flow]))
        elif output.memory.taint is None:  # resized, so only part of it may be new
            self._memories.set_taint(output.memory, Taint([flow], is_fresh=False))

    def entered(self, call: Call, output: Output, cause: Cause) -> None:
        """`output` is non-finite, and no recorded op computed it."""
        if call.op.base.startswith("lift_fresh") and _is_typed_in(call.place.stack, output):
            cause = Cause.LITERAL
        self.store(output, [self._flow(call, output, Share(None, cause), is_only=True)], [None])

    def copied_bytes(self, source: Operand, output: Output) -> None:
        """A whole storage was copied as bytes, as `deepcopy` does."""
        if (taint := source.taint) and covers_storage(source.given) and covers_storage(output.elements):
            labels = None if taint.labels is None else taint.labels.clone()
            self._memories.set_taint(output.memory, dataclasses.replace(taint, flows=taint.flows[:], labels=labels))

    def may_be_scaled(self, tensor: Tensor) -> bool:
        """Whether what came from another process may be a gradient that a loss scaler will check."""
        is_by_hand = self.is_scaling_by_hand and tensor.dtype == torch.float16
        return self.is_scaling or is_by_hand or self.scaled_step == self._session.steps.current

    def _flow(self, call: Call, output: Output, share: Share, *, is_only: bool) -> Flow:
        session, (parent, cause, mask, others) = self._session, share
        summary = output.summary if is_only or mask is None else summary_within(output.elements, mask)
        where = output.seq, output.site, session.steps.current, summary
        returning = self._returning(call, output, cause) if parent is None else None
        region = self._region(parent, output) if parent else None
        if cause in _TURNS and parent and parent.source.cause == Cause.DATA and not is_expected(parent.source, region):
            cause = Cause.USED
        if cause is None or returning:
            source = returning or parent
            assert source is not None
            flow = session.lineage.carry(source, *where)
            flow.inferred = returning is not None and call.op.base != "set"
        else:
            cause = Cause.ALLOWED if allowance.depth else cause
            flow = session.lineage.begin(cause, *where, None if allowance.depth else parent)
            flow.source.is_initial = not session.steps.has_begun or is_constructing(call.place.stack)
            if cause not in _NEEDS_NO_EVIDENCE:
                session.lineage.attach(flow, evidence.gather(call, output, mask, session.lineage))
        flow.others = tuple(other.birth for other in others)
        flow.region = region
        if call.place.phase == Phase.BACKWARD or parent is None:
            overflowed_half = cause == Cause.COMPUTED and output.elements.dtype == torch.float16
            flow.is_scaled |= self.is_scaling or (self.is_scaling_by_hand and overflowed_half)
        return flow

    def _region(self, parent: Flow, output: Output) -> Region | None:
        holders = (operand for operand in output.inputs if operand.taint and parent in operand.taint.flows)
        return next((region_of_data(parent, operand) for operand in holders), None)

    def _returning(self, call: Call, output: Output, cause: Cause | None) -> Flow | None:
        step = self._session.steps.current
        if cause == Cause.SCALAR:
            return self.returns.as_number(step)
        if cause != Cause.DATA or private.loads_data(call.place.run_stack):
            return None
        return self.returns.loaded(output) if call.op.base == "set" else self.returns.as_array(output, step)

    def store(self, output: Output, flows: list[Flow], masks: Sequence[Tensor | None]) -> None:
        memory, tensor = output.memory, output.elements
        old = None if covers_storage(tensor) else memory.taint
        if not flows:
            self._memories.set_taint(memory, old and _after_finite_write(old, tensor))
            return
        taint = Taint(old.flows[:], old.labels, False, old.bytes_written) if old else Taint([])
        taint.is_fresh = old is None
        keys = [flow.source.key for flow in taint.flows]
        for flow in sorted(flows, key=by_blame, reverse=True):
            if flow.source.key in keys:
                taint.flows[keys.index(flow.source.key)] = flow
            else:
                keys.append(flow.source.key)
                taint.flows.append(flow)
        if len(keys) > 1:
            if taint.labels is None:
                size = tensor.untyped_storage().nbytes() // tensor.element_size()
                with torch.inference_mode(False):  # or nothing could update them after that mode ends
                    taint.labels = torch.zeros(size, dtype=torch.int16, device=tensor.device)
            if (labels := labels_of(taint, tensor)) is not None:
                for flow, mask in zip(flows, masks, strict=True):
                    label = keys.index(flow.source.key)
                    labels.fill_(label) if mask is None else labels.masked_fill_(mask, label)
        self._memories.set_taint(memory, taint)


def _is_typed_in(stack: Stack, output: Output) -> bool:
    """Tells `torch.tensor([0, inf])` from `torch.tensor(rows)`, which are one op to PyTorch."""
    tensor, summary = output.elements, output.summary
    if not tensor.untyped_storage().resizable():
        return False  # it is a NumPy array's memory
    if not summary.nan and not summary.pos_inf:
        return True
    return names_constant(stack, is_nan=bool(summary.nan))


def _after_finite_write(taint: Taint, piece: Tensor) -> Taint | None:
    """Once as much as the whole storage has been written piece by piece, look whether anything bad is left."""
    taint.is_fresh = False
    taint.bytes_written += piece.nbytes
    storage = piece.untyped_storage()
    if taint.bytes_written < storage.nbytes() or not can_be_non_finite(piece):
        return taint
    taint.bytes_written = 0
    return taint if summarize(piece.as_strided([storage.nbytes() // piece.element_size()], [1], 0)).bad else None


def summary_within(tensor: Tensor, mask: Tensor) -> Summary:
    return summarize(as_real(tensor).masked_fill(~mask, 0))._replace(min=None, max=None)
