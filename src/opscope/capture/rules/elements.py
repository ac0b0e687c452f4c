"""Follows non-finite elements through one op: which of the result's came from which taint source, and which are new."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from opscope.capture.failures import pass_on_signal
from opscope.capture.lineage import Flow, by_blame
from opscope.capture.rules import literals
from opscope.capture.rules.runs import Array, ArrayOps, Operand, OpRun, Taint, TaintedElements, size
from opscope.recording.vocabulary import Cause, Kind, Phase

_MOST_RERUNS = 6
_MOST_OTHERS = 4


class Share(NamedTuple):
    """Some of a result's non-finite elements (`mask`, or all of them). With a `cause` they begin a new taint source."""

    parent: Flow | None
    cause: Cause | None
    mask: Array | None = None
    others: tuple[Flow, ...] = ()


class _Input(NamedTuple):
    """The elements of one taint source in one operand. A container has no mask."""

    flow: Flow
    operand: Operand
    mask: Array | None


def rerun(run: OpRun, slot: int, arrays: list[Array | None], ops: ArrayOps) -> Array | None:
    """One result of the op on other arrays. None if the op refuses them."""
    try:
        again, result = run.rerun(arrays)[slot] if run.rerun else None, run.results[slot].array
    except Exception as error:
        pass_on_signal(error)
        return None
    is_comparable = again is not None and result is not None and again.shape == result.shape
    return again if is_comparable and ops.holds_floats(again) else None


class Attribution:
    """Of one non-finite result."""

    def __init__(self, run: OpRun, slot: int, ops: ArrayOps) -> None:
        self._run, self._slot, self._ops, self._traits = run, slot, ops, run.traits
        self._array: Array = run.results[slot].array
        self._summary, self._place = run.results[slot].summary, run.results[slot].site.place
        self._number = run.non_finite_number

    def shares(self) -> list[Share]:
        """They account for every non-finite element."""
        if share := self._without_a_look():
            return [share]
        if not (groups := self._inputs_by_source()):
            return self._newborn(None)
        suspects, reaches = [group[0].flow for group in groups], self._reaches(groups)
        shares, unexplained = [], self._ops.non_finite(self._array)
        # Each element goes to the first source that reaches it. The others that reach some of its elements are noted.
        for group, reach in zip(groups, reaches, strict=True):
            if (mask := unexplained if reach is None else unexplained & reach).any():
                rivals = ((flow, own) for flow, own in zip(suspects, reaches, strict=True) if flow is not group[0].flow)
                others = [flow for flow, own in rivals if own is None or (own & mask).any()]
                shares += self._inherited(group, mask, tuple(others[:_MOST_OTHERS]))
                unexplained = unexplained & ~mask
        if not unexplained.any():
            return shares
        if self._traits.copies or self._traits.is_pointwise:
            return shares + self._newborn(unexplained)
        return shares + self._inherited(groups[0], unexplained, tuple(suspects[1:]))  # it took several together

    def _without_a_look(self) -> Share | None:
        """What a healthy program does with its masks in every step: it copies them, stacks them, and adds them."""
        tainted: list[tuple[Array, Taint]]
        tainted = [(own.array, own.taint) for own in self._run.operands if own.taint and own.taint.possible_flows]
        flows = sorted((flow for _, taint in tainted for flow in taint.possible_flows), key=by_blame)
        if not flows or any(array is None for array, _ in tainted):
            return None
        if self._traits.copies and all(array.dtype == self._array.dtype for array, _ in tainted):
            keys = {flow.source.key for flow in flows} | (set() if self._number is None else {Cause.LITERAL})
            if len(keys) == 1 and all(taint.is_certain or len(tainted) == 1 for _, taint in tainted):
                return Share(flows[0], None) if self._number is None else Share(None, Cause.LITERAL, None, (flows[0],))
        is_sum = self._traits.type.kind == Kind.ADD and self._traits.is_pointwise and self._run.lines_up
        is_mask = len(flows) == 1 and flows[0].source.cause == Cause.LITERAL and self._number is None
        if is_sum and is_mask and self._place.phase == Phase.FORWARD and not self._summary.nan:
            # Each infinity of a mask gives one in the sum. So where the counts agree, the sum has no others.
            bad, among = tainted[0][1].density() or (0, 1)
            return Share(flows[0], None) if self._summary.bad * among == bad * size(self._array) else None
        return None

    def _inputs_by_source(self) -> list[list[_Input]]:
        groups: dict[Hashable, list[_Input]] = {}
        for found in sorted(self._inputs(), key=lambda found: by_blame(found.flow)):
            groups.setdefault(found.flow.source.key, []).append(found)
        return list(groups.values())

    def _inputs(self) -> Iterator[_Input]:
        for operand in self._run.operands:
            if operand.taint and operand.array is not None:
                parts = operand.taint.elements(operand.array, self._ops)
                yield from (_Input(part.flow, operand, part.mask) for part in parts)
            elif operand.taint:
                yield from (_Input(part.flow, operand, None) for part in self._likely_contents(operand.taint.parts))

    def _likely_contents(self, parts: tuple[TaintedElements, ...]) -> list[TaintedElements]:
        """Which of a container's parts came out of it: those of the same kind of value, and then of a like shape."""
        shape, kinds = self._array.shape, self._summary[:3]
        alike = [part for part in parts if any(map(all, zip(part.flow.summary[:3], kinds, strict=True)))]
        fitting = [part for part in alike if part.shape and part.shape[1:] in (shape, shape[1:])]
        return fitting or alike or list(parts)

    def _reaches(self, groups: list[list[_Input]]) -> list[Array | None]:
        """For each source, the elements of the result that it makes non-finite by itself. None stands for any."""
        traits, lines_up = self._traits, self._run.lines_up
        if traits.is_pointwise and not traits.masks and lines_up:
            return [self._union([found.mask for found in group]) for group in groups]
        is_alone = len(groups) == 1 and (self._number is None or not traits.copies)
        if is_alone or not lines_up or groups[0][0].flow.is_scaled:
            return [None] * len(groups)
        return [self._alone(groups, group) if at < _MOST_RERUNS else None for at, group in enumerate(groups)]

    def _union(self, masks: list[Array | None]) -> Array | None:
        union = None
        for mask in masks:
            if mask is None or not _broadcasts_to(mask, self._array):
                return None
            mask = self._ops.beside(mask, self._array)
            union = mask if union is None else union | mask
        return union

    def _alone(self, groups: list[list[_Input]], kept: list[_Input]) -> Array | None:
        """Run the op again on copies in which only the source `kept` is non-finite."""
        arrays = {operand: operand.array for operand in self._run.operands}
        for found in (found for group in groups if group is not kept for found in group):
            if found.mask is None:
                return None
            arrays[found.operand] = self._ops.with_ones(arrays[found.operand], found.mask)
        again = rerun(self._run, self._slot, list(arrays.values()), self._ops)
        return None if again is None else self._ops.non_finite(again)

    def _newborn(self, mask: Array | None) -> list[Share]:
        traits, number, place = self._traits, self._number, self._place
        if self._run.has_unseen_inputs:
            return [Share(None, Cause.OUTSIDE, mask)]
        if number is None or not (traits.copies or traits.is_pointwise):
            return [Share(None, Cause.COMPUTED, mask)]
        if traits.copies:
            # A framework says "undefined" with a constant of its own, in a gradient or inside another function.
            is_tensor_of_number = traits.type.kind == Kind.FILL and not self._array.shape and math.isnan(number)
            is_own = place.forward is not None or (is_tensor_of_number and not literals.was_given_nan(place.stack))
            return [Share(None, Cause.COMPUTED if is_own else Cause.LITERAL, mask)]
        is_computed = number > 0 and not literals.is_written_out(place.stack, is_nan=False)
        if math.isnan(number) or is_computed or place.phase == Phase.OPTIMIZER:
            return [Share(None, Cause.SCALAR, mask)]
        # Multiplying or adding an infinite constant builds a mask, except where it gives NaN.
        if not self._summary.nan:
            return [Share(None, Cause.LITERAL, mask)]
        mask = self._ops.non_finite(self._array) if mask is None else mask
        return _split(Share(None, Cause.LITERAL, mask), self._is_nan(self._array), Cause.COMPUTED)

    def _inherited(self, group: list[_Input], mask: Array, others: tuple[Flow, ...]) -> list[Share]:
        """What becomes of a source in this op. Only a deliberate one can change."""
        traits, flow, array, kind = self._traits, group[0].flow, self._array, self._traits.type.kind
        carried, cause, has_nan = Share(flow, None, mask, others), flow.source.cause, self._summary.nan
        given = [(found.operand.array, found.mask) for found in group if found.operand.array is not None]
        if traits.copies or not flow.source.may_be_deliberate or not given:
            return [carried]
        if cause == Cause.UNINITIALISED:
            return [carried._replace(cause=Cause.USED)]
        if self._place.phase == Phase.BACKWARD:
            return [carried._replace(cause=Cause.GRADIENT)]
        is_nan_scalar = flow.summary.nan and all(size(values) == 1 for values, _ in given)
        if is_nan_scalar and traits.is_pointwise and (cause == Cause.LITERAL or size(array) > 1):
            return [carried._replace(cause=Cause.SCALAR)]
        in_place = [(values, own) for values, own in given if _broadcasts_to(values, array) and self._run.lines_up]
        reach = self._union([own for _, own in in_place])
        if reach is not None and (traits.is_pointwise or not (mask & ~reach).any()):
            if not has_nan:
                return [carried]
            was_nan: Array = self._union([self._is_nan(values) for values, _ in in_place])
            return _split(carried, self._is_nan(array) & ~was_nan, Cause.CONVERTED)
        if not has_nan and (kind == Kind.ADD or traits.scatters):
            return [carried]
        if not has_nan and (kind in (Kind.EXTREMUM, Kind.LOGSUMEXP) or self._reduces_whole_slices(group[0].mask)):
            return [carried if cause in (Cause.REDUCED, Cause.RECEIVED) else carried._replace(cause=Cause.REDUCED)]
        return [carried._replace(cause=Cause.SPREAD)]

    def _reduces_whole_slices(self, mask: Array | None) -> bool:
        """As in the mean of logits that all mask one class: some results are finite, and no finite input was spoilt."""
        bad, count = self._summary.bad, size(self._array)
        if mask is None or self._place.type.kind not in (Kind.SUM, Kind.MEAN) or bad == count:
            return False
        return int(self._ops.xp.count_nonzero(mask)) * count == bad * size(mask)

    def _is_nan(self, array: Array) -> Array:
        return self._ops.xp.isnan(self._ops.as_real(array))


def _broadcasts_to(values: Array, result: Array) -> bool:
    pairs = zip(reversed(values.shape), reversed(result.shape), strict=False)
    return values.ndim <= result.ndim and all(own in (1, wanted) for own, wanted in pairs)


def _split(share: Share, changed: Array, cause: Cause) -> list[Share]:
    parts = [share._replace(cause=cause, mask=share.mask & changed), share._replace(mask=share.mask & ~changed)]
    return [part for part in parts if part.mask is not None and part.mask.any()]
