"""Follows non-finite elements through one op: which of the result's came from which taint source, and which are new."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from opscope.capture.arrays.values import Array, as_real, holds_floats, non_finite
from opscope.capture.failures import pass_on_signal
from opscope.capture.lineage import Flow, apportion, by_blame
from opscope.capture.rules.runs import Operand, OpRun, Result, TaintedElements
from opscope.recording.vocabulary import Cause, Kind, Phase

_MOST_RERUNS = 6


class Share(NamedTuple):
    """Some of a result's non-finite elements. With a `cause` they begin a new taint source."""

    parent: Flow | None
    cause: Cause | None
    mask: Array
    others: tuple[Flow, ...] = ()


class _Source(NamedTuple):
    """The elements of one taint source in one operand. A container has no mask."""

    flow: Flow
    operand: Operand
    mask: Array | None


def share_out(run: OpRun, slot: int) -> list[Share]:
    """Account for every non-finite element of one result."""
    result = run.results[slot]
    assert result.array is not None
    unexplained, groups = non_finite(result.array), _inputs_by_source(run, result)
    if not groups:
        return [Share(None, Cause.COMPUTED, unexplained)]
    suspects = [group[0].flow for group in groups]
    claims, unexplained = apportion(unexplained, suspects, _reaches(run, slot, groups))
    shares = [share for at, mask, others in claims for share in _inherited(run, result, groups[at], mask, others)]
    if unexplained.any():
        if run.traits.copies or run.traits.is_pointwise:
            shares.append(Share(None, Cause.COMPUTED, unexplained))
        else:  # it took several taint sources together
            shares += _inherited(run, result, groups[0], unexplained, tuple(suspects[1:]))
    return shares


def elements_of(held: TaintedElements, array: Array) -> Array:
    return non_finite(array) if held.mask is None or held.mask.shape != array.shape else held.mask


def _inputs_by_source(run: OpRun, result: Result) -> list[list[_Source]]:
    sources = []
    for operand in run.operands:
        taint_sources = operand.taint.parts if operand.taint else ()
        if operand.array is None:
            sources += [_Source(held.flow, operand, None) for held in _likely_contents(taint_sources, result)]
        else:
            sources += [_Source(held.flow, operand, elements_of(held, operand.array)) for held in taint_sources]
    groups: dict[Hashable, list[_Source]] = {}
    for source in sorted(sources, key=lambda source: by_blame(source.flow)):
        groups.setdefault(source.flow.source.key, []).append(source)
    return list(groups.values())


def _likely_contents(taint_sources: tuple[TaintedElements, ...], result: Result) -> list[TaintedElements]:
    """Which of a container's parts came out of it: those of the same kind of value, and then of a like shape."""
    assert result.array is not None
    shape, kinds = result.array.shape, result.summary[:3]
    alike = [held for held in taint_sources if any(map(all, zip(held.flow.summary[:3], kinds, strict=True)))]
    fitting = [held for held in alike if held.shape and held.shape[1:] in (shape, shape[1:])]
    return fitting or alike or list(taint_sources)


def _reaches(run: OpRun, slot: int, groups: list[list[_Source]]) -> list[Array | None]:
    """For each taint source, the elements of the result that it makes non-finite by itself. None stands for any."""
    result = run.results[slot].array
    assert result is not None
    if run.traits.is_pointwise and not run.traits.masks:
        return [_union([source.mask for source in group], result) for group in groups]
    if len(groups) == 1 or groups[0][0].flow.is_scaled:
        return [None] * len(groups)
    return [_rerun(run, slot, groups, group) if at < _MOST_RERUNS else None for at, group in enumerate(groups)]


def _union(masks: list[Array | None], result: Array) -> Array | None:
    union = np.zeros((), bool)
    for mask in masks:
        if mask is None or not _broadcasts_to(mask, result):
            return None
        union = union | mask
    return union


def _rerun(run: OpRun, slot: int, groups: list[list[_Source]], kept: list[_Source]) -> Array | None:
    """Run the op again on copies in which only the taint source `kept` is non-finite."""
    if run.rerun is None:
        return None
    arrays = {operand: operand.array for operand in run.operands}
    for source in (source for group in groups if group is not kept for source in group):
        array = arrays[source.operand]
        if array is None or source.mask is None:
            return None
        arrays[source.operand] = np.where(source.mask, np.ones((), array.dtype), array)
    try:
        again, result = run.rerun([arrays[operand] for operand in run.operands])[slot], run.results[slot].array
    except Exception as error:
        pass_on_signal(error)
        return None  # the op refuses the altered input, so the taint sources cannot be told apart
    is_comparable = again is not None and result is not None and again.shape == result.shape and holds_floats(again)
    return non_finite(again) if again is not None and is_comparable else None


def _inherited(run: OpRun, result: Result, group: list[_Source], mask: Array, others: tuple[Flow, ...]) -> list[Share]:
    """What becomes of a taint source in this op. Only a deliberate one can change."""
    traits, flow, array, kind = run.traits, group[0].flow, result.array, run.traits.type.kind
    assert array is not None
    carried, cause = Share(flow, None, mask, others), flow.source.cause
    given = [(source.operand.array, source.mask) for source in group if source.operand.array is not None]
    if traits.copies or not flow.source.may_be_deliberate or not given:
        return [carried]
    if cause == Cause.UNINITIALISED:
        return [carried._replace(cause=Cause.USED)]
    if result.site.place.phase == Phase.BACKWARD:
        return [carried._replace(cause=Cause.GRADIENT)]
    is_nan_scalar = flow.summary.nan and all(values.size == 1 for values, _ in given)
    if is_nan_scalar and traits.is_pointwise and (cause == Cause.LITERAL or array.size > 1):
        return [carried._replace(cause=Cause.SCALAR)]
    in_place = [(values, held) for values, held in given if _broadcasts_to(values, array)]
    reach = _union([held for _, held in in_place], array) if in_place else None
    if reach is not None and (traits.is_pointwise or not (mask & ~reach).any()):
        if not result.summary.nan:
            return [carried]
        was_nan = _union([np.asarray(np.isnan(as_real(values))) for values, _ in in_place], array)
        assert was_nan is not None
        changed = np.isnan(as_real(array)) & ~was_nan
        parts = [carried._replace(cause=Cause.CONVERTED, mask=mask & changed), carried._replace(mask=mask & ~changed)]
        return [part for part in parts if part.mask.any()]
    if not result.summary.nan and kind == Kind.ADD:  # a scatter that adds each element into one place
        return [carried]
    if not result.summary.nan and (kind in (Kind.EXTREMUM, Kind.LOGSUMEXP) or _reduces_whole_slices(group, result)):
        return [carried if cause == Cause.REDUCED else carried._replace(cause=Cause.REDUCED)]
    return [carried._replace(cause=Cause.SPREAD)]


def _broadcasts_to(values: Array, result: Array) -> bool:
    pairs = zip(reversed(values.shape), reversed(result.shape), strict=False)
    return values.ndim <= result.ndim and all(own in (1, wanted) for own, wanted in pairs)


def _reduces_whole_slices(group: list[_Source], result: Result) -> bool:
    """As in the mean of logits that all mask one class: some results are finite, and no finite input was spoiled."""
    mask, array = group[0].mask, result.array
    if mask is None or array is None or result.site.place.type.kind not in (Kind.SUM, Kind.MEAN):
        return False
    return result.summary.bad < array.size and int(mask.sum()) * array.size == result.summary.bad * mask.size
