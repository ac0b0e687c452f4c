"""Finds an overflow that vanishes in arithmetic, as in `x / inf`, and yet changes the result.

From the op that overflows, its elements are carried along as they would be in a wider dtype.
"""

from typing import NamedTuple

from opscope.capture.lineage import Flow
from opscope.capture.rules.elements import rerun
from opscope.capture.rules.runs import Array, ArrayOps, OpRun, flows_in
from opscope.recording.vocabulary import Kind

# The machine epsilon and the least normal number. What a dtype could not have held anyway is no change.
_PRECISION = {"float16": (2**-10, 2**-14), "bfloat16": (2**-7, 2**-126), "float32": (2**-23, 2**-126)}


class Overflow(NamedTuple):
    wide: Array | None = None  # the result in a wider dtype, if it has overflowed
    vanished: Flow | None = None  # the overflow that changed its finite elements


def follow(run: OpRun, slot: int, ops: ArrayOps, *, is_birth: bool) -> Overflow:
    """`is_birth` says that the op made some of the result's non-finite elements itself."""
    result, tainted = run.results[slot], [each for each in run.operands if each.taint and each.taint.wide is not None]
    array, has_inf = result.array, bool(result.summary.pos_inf or result.summary.neg_inf)
    if not (tainted or (is_birth and has_inf)) or run.traits.masks or not run.lines_up:
        return Overflow()
    if array is None or ops.dtype_of(array) not in _PRECISION or any(flow.is_scaled for flow in flows_in(tainted)):
        return Overflow()
    as_it_was = [_widened(operand.array, ops) for operand in run.operands]
    as_it_might_be = [
        operand.taint.wide if operand.taint and operand in tainted else own
        for operand, own in zip(run.operands, as_it_was, strict=True)
    ]
    if (wide := _evaluate(run, slot, as_it_might_be, ops)) is None:
        return Overflow()
    is_sound, is_bad = ~ops.non_finite(wide), ops.non_finite(array)
    overflowed = ops.xp.isinf(ops.as_real(array)) & is_sound
    carried = ops.xp.where(overflowed, wide, ops.widened(array)) if overflowed.any() else None
    # Against the same op in the same dtype, so that no difference of rounding counts.
    actual = _evaluate(run, slot, as_it_was, ops) if tainted and (is_sound & ~is_bad).any() else None
    if actual is None:
        return Overflow(carried)
    (epsilon, least), compared = _PRECISION[ops.dtype_of(array)], is_sound & ~is_bad & ~ops.non_finite(actual)
    change, largest = (float(ops.xp.where(compared, abs(values), 0).max()) for values in (wide - actual, wide))
    has_changed = change > max(epsilon * largest, least)
    return Overflow(carried, next(iter(flows_in(tainted)), None) if has_changed else None)


def _widened(array: Array | None, ops: ArrayOps) -> Array | None:
    wide = ops.widened(array) if ops.holds_floats(array) else None
    return array if wide is None else wide


def _evaluate(run: OpRun, slot: int, arrays: list[Array | None], ops: ArrayOps) -> Array | None:
    result: Array = run.results[slot].array
    if run.traits.type.kind == Kind.CAST:  # which would only overflow again
        floats: list[Array] = [own for own in arrays if ops.holds_floats(own)]
        return next((own for own in floats if own.shape == result.shape), None)
    return rerun(run, slot, arrays, ops)
