"""Follows non-finite elements through one op: which of the result's came from which taint source, and which are new."""

import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opscope.capture.lineage import Flow, apportion, by_blame
from opscope.capture.stacks import CALLERS, names_constant
from opscope.capture.torch.calls import Call, Operand, Output
from opscope.capture.torch.memory import Taint, covers_storage, is_unwritten
from opscope.capture.torch.ops import Role
from opscope.capture.torch.values import as_real, can_be_non_finite, in_memory_order, non_finite, summarize
from opscope.recording.vocabulary import Cause, Kind, Phase

_MOST_RERUNS = 6


class Share(NamedTuple):
    """Some of a result's non-finite elements (`mask`, or all of them). With a `cause` they begin a new taint source."""

    parent: Flow | None
    cause: Cause | None
    mask: Tensor | None = None
    others: tuple[Flow, ...] = ()


class _Source(NamedTuple):
    """The elements of one taint source in one operand."""

    flow: Flow
    operand: Operand
    values: Tensor
    mask: Tensor


def labels_of(taint: Taint, tensor: Tensor) -> Tensor | None:
    """The labels that lie under a view, unless it reads the storage as a dtype of another size."""
    labels = taint.labels
    if labels is None or labels.numel() * tensor.element_size() != tensor.untyped_storage().nbytes():
        return None
    return labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def sources_in(taint: Taint, layout: Tensor, values: Tensor) -> Iterator[tuple[Flow, Tensor]]:
    """Each taint source that really is in a view, with its elements. `values` is the view `layout`, or a copy of it."""
    if not taint.flows or not can_be_non_finite(values):
        return
    bad = non_finite(values)
    labels = labels_of(taint, layout)
    if labels is None:
        if bad.any():
            yield min(taint.flows, key=by_blame), bad
        return
    for label, flow in enumerate(taint.flows):
        if (mask := bad & (labels == label)).any():
            yield flow, mask


def flows_in(operand: Operand) -> list[Flow]:
    """The taint sources in an operand, the likeliest culprit first."""
    taint, values = operand.taint, operand.before
    if taint is None or values is None:
        return []
    if taint.is_fresh and not is_unwritten(taint) and not operand.is_copy and covers_storage(values):
        return sorted(taint.flows, key=by_blame)
    return sorted((flow for flow, _ in sources_in(taint, _layout(operand, values), values)), key=by_blame)


def _layout(operand: Operand, values: Tensor) -> Tensor:
    return operand.given if operand.is_copy and operand.given.layout is torch.strided else values


def share_out(call: Call, output: Output) -> list[Share]:
    """Account for every non-finite element of `output`."""
    op, scalar = call.op, call.non_finite_scalar(output.index)
    tainted = [(operand, operand.taint) for operand in output.inputs if operand.taint]
    flows = sorted((flow for _, taint in tainted for flow in taint.flows), key=by_blame)
    if op.copies and flows and all(operand.given.dtype == output.elements.dtype for operand, _ in tainted):
        # The common case in a healthy program, such as one mask on top of another, needs no look at the elements.
        keys = {flow.source.key for flow in flows} | ({Cause.LITERAL} if scalar is not None else set())
        if len(keys) == 1 and all(taint.is_fresh or len(tainted) == 1 for _, taint in tainted):
            return [Share(None, Cause.LITERAL, None, (flows[0],)) if scalar is not None else Share(flows[0], None)]
    if scalar is None and len(tainted) == len(flows) == 1 and _adds_mask(call, output, *tainted[0]):
        return [Share(flows[0], None)]
    groups = _inputs_by_source(call, tainted)
    if not groups:
        return _newborn(call, output, scalar, None)

    suspects = [group[0].flow for group in groups]
    claims, unexplained = apportion(non_finite(output.elements), suspects, _reaches(call, output, groups, scalar))
    shares = [share for at, mask, others in claims for share in _inherited(call, output, groups[at], mask, others)]
    if unexplained.any():
        if op.copies or op.is_pointwise:
            shares += _newborn(call, output, scalar, unexplained)
        else:  # it took several taint sources together
            shares += _inherited(call, output, groups[0], unexplained, tuple(suspects[1:]))
    return shares


def _adds_mask(call: Call, output: Output, operand: Operand, taint: Taint) -> bool:
    """Each infinity of a mask gives one in the sum. So where the counts agree, the sum has no others."""
    flow, values, is_sum = taint.flows[0], operand.before, call.op.base == "add" and call.is_regular
    if not is_sum or values is None or call.place.phase != Phase.FORWARD or output.summary.nan:
        return False
    mask = in_memory_order(values)
    is_whole = taint.is_fresh and flow.source.cause == Cause.LITERAL and mask.is_contiguous() and covers_storage(mask)
    return is_whole and output.summary.bad * mask.numel() == flow.summary.bad * output.elements.numel()


def _inputs_by_source(call: Call, tainted: list[tuple[Operand, Taint]]) -> list[list[_Source]]:
    sources = []
    for operand, taint in tainted:
        if (values := operand.before) is None:
            continue
        if is_unwritten(taint) and not call.op.copies and _holds_huge_numbers(values):
            # Whatever was left in it is the cause, even a finite number.
            sources.append(_Source(taint.flows[0], operand, values, torch.ones_like(values, dtype=torch.bool)))
        else:
            found = sources_in(taint, _layout(operand, values), values)
            sources += [_Source(flow, operand, values, mask) for flow, mask in found]
    groups: dict[Hashable, list[_Source]] = {}
    for source in sorted(sources, key=lambda source: by_blame(source.flow)):
        groups.setdefault(source.flow.source.key, []).append(source)
    return list(groups.values())


def _holds_huge_numbers(values: Tensor) -> bool:
    summary = summarize(values)
    return summary.min is not None and max(-summary.min, summary.max or 0) > torch.finfo(values.dtype).max ** 0.5


def _reaches(call: Call, output: Output, groups: list[list[_Source]], scalar: float | None) -> list[Tensor | None]:
    """For each taint source, the elements of the result that it makes non-finite by itself. None stands for any."""
    result = output.elements
    if call.op.is_pointwise and call.is_regular:
        return [_union([source.mask for source in group], result) for group in groups]
    is_alone = len(groups) == 1 and (scalar is None or not call.op.copies)
    if is_alone or not (call.op.is_repeatable and call.is_regular) or groups[0][0].flow.is_scaled:
        return [None] * len(groups)
    return [_rerun(call, output, groups, group) if at < _MOST_RERUNS else None for at, group in enumerate(groups)]


def _union(masks: list[Tensor], result: Tensor) -> Tensor | None:
    union = torch.zeros((), dtype=torch.bool, device=result.device)
    for mask in masks:
        if mask.dim() > result.dim():
            return None
        union = union | mask.to(result.device)
    return union


def _rerun(call: Call, output: Output, groups: list[list[_Source]], kept: list[_Source]) -> Tensor | None:
    """Run the op again on copies in which only the taint source `kept` is non-finite."""
    stand_ins: dict[Operand, Tensor] = {}
    for operand in call.operands:
        if operand.role is not Role.READ:
            values = operand.before
            stand_ins[operand] = torch.ones_like(operand.given) if values is None else values.clone()
    for source in (source for group in groups if group is not kept for source in group):
        stand_ins[source.operand] = stand_ins.get(source.operand, source.values).masked_fill(source.mask, 1)

    def tamed(value: Any) -> Any:
        is_literal = call.op.copies and isinstance(value, float) and not math.isfinite(value)
        return 1.0 if is_literal else list(value) if isinstance(value, list) else value

    arguments = {at: tamed(value) for at, value in enumerate(call.args)}
    arguments |= {call.op.positions[name]: tamed(value) for name, value in call.kwargs.items()}
    for operand, stand_in in stand_ins.items():
        if operand.index is None:
            arguments[operand.position] = stand_in
        else:
            arguments[operand.position][operand.index] = stand_in
    try:
        results = call.op.func(
            *(arguments[at] for at in range(len(call.args))),
            **{name: arguments[call.op.positions[name]] for name in call.kwargs},
        )
    except RuntimeError:
        return None  # the op refuses the altered input, so the taint sources cannot be told apart
    if output.target is not None:
        results = stand_ins[output.target]
    elif not isinstance(results, Tensor):
        results = results[output.index]
    return non_finite(results) if results.shape == output.elements.shape else None


def _newborn(call: Call, output: Output, scalar: float | None, mask: Tensor | None) -> list[Share]:
    op = call.op
    if op.is_collective or any(operand.elements is None for operand in output.inputs):
        return [Share(None, Cause.OUTSIDE, mask)]
    if scalar is None or not (op.copies or op.is_pointwise):
        return [Share(None, Cause.COMPUTED, mask)]
    if op.copies:
        return [Share(None, Cause.LITERAL if _was_asked_for(call, scalar) else Cause.COMPUTED, mask)]
    is_computed = scalar > 0 and not names_constant(call.place.stack, is_nan=False)
    if math.isnan(scalar) or is_computed or call.place.phase == Phase.OPTIMIZER:
        return [Share(None, Cause.SCALAR, mask)]
    # Multiplying or adding an infinite constant builds a mask, except where it gives NaN.
    if not output.summary.nan:
        return [Share(None, Cause.LITERAL, mask)]
    mask = non_finite(output.elements) if mask is None else mask
    return _split(Share(None, Cause.LITERAL, mask), mask, as_real(output.elements).isnan(), Cause.COMPUTED)


def _was_asked_for(call: Call, constant: float) -> bool:
    """False for a constant that is PyTorch's own way to say "undefined", inside a composite op or a gradient."""
    if call.place.forward is not None:
        return False
    frame = next((frame for frame in reversed(call.place.stack.frames) if frame.file.owner in CALLERS), None)
    if not math.isnan(constant) or frame is None or not frame.text:
        return True
    return call.op.base != "scalar_tensor" or any(word in frame.text.lower() for word in ("nan", "where", "tensor"))


def _inherited(call: Call, output: Output, group: list[_Source], mask: Tensor, others: tuple[Flow, ...]) -> list[Share]:
    """What becomes of a taint source in this op. Only a deliberate one can change."""
    op, flow, result = call.op, group[0].flow, output.elements
    carried, cause = Share(flow, None, mask, others), flow.source.cause
    if op.copies or not flow.source.may_be_deliberate:
        return [carried]
    if cause == Cause.UNINITIALISED:
        return [carried._replace(cause=Cause.USED)]
    if call.place.phase == Phase.BACKWARD:
        return [carried._replace(cause=Cause.GRADIENT)]
    is_nan_scalar = all(source.values.numel() == 1 and source.flow.summary.nan for source in group)
    if is_nan_scalar and op.is_pointwise and (cause == Cause.LITERAL or result.numel() > 1):
        return [carried._replace(cause=Cause.SCALAR)]
    in_place = group if op.is_pointwise else [source for source in group if _broadcasts_to(source.values, result)]
    reach = _union([source.mask for source in in_place], result) if in_place and call.is_regular else None
    if reach is not None and (op.is_pointwise or not (mask & ~reach).any()):
        if not output.summary.nan:
            return [carried]
        was_nan = _union([as_real(source.values).isnan() for source in in_place], result)
        assert was_nan is not None
        return _split(carried, mask, as_real(result).isnan() & ~was_nan, Cause.CONVERTED)
    if op.base in ("index_add", "scatter_add") and not output.summary.nan:
        return [carried]
    if not output.summary.nan and (op.kind in (Kind.EXTREMUM, Kind.LOGSUMEXP) or _reduces_whole_slices(group, output)):
        return [carried if cause in (Cause.REDUCED, Cause.RECEIVED) else carried._replace(cause=Cause.REDUCED)]
    return [carried._replace(cause=Cause.SPREAD)]


def _broadcasts_to(values: Tensor, result: Tensor) -> bool:
    pairs = zip(reversed(values.shape), reversed(result.shape), strict=False)
    return values.dim() <= result.dim() and all(own in (1, wanted) for own, wanted in pairs)


def _reduces_whole_slices(group: list[_Source], output: Output) -> bool:
    """As in the mean of logits that all mask one class: some results are finite, and no finite input was spoiled."""
    source, size = group[0], output.elements.numel()
    is_sum = output.site.place.type.kind in (Kind.SUM, Kind.MEAN) and output.summary.bad < size
    return is_sum and int(torch.count_nonzero(source.mask)) * size == output.summary.bad * source.values.numel()


def _split(share: Share, mask: Tensor, changed: Tensor, cause: Cause) -> list[Share]:
    parts = [(share._replace(cause=cause), mask & changed), (share, mask & ~changed)]
    return [part._replace(mask=part_mask) for part, part_mask in parts if part_mask.any()]
