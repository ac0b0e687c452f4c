"""Cuts operands that are too large to keep down to the part that gives the first offending element."""

from dataclasses import replace

import numpy as np

from opscope.capture.rules.invocations import Given
from opscope.capture.rules.runs import Array, ArrayOps, Traits
from opscope.recording.vocabulary import Kind, Provenance

_SMALL_ENOUGH = 2**18  # bytes


def around_first_offender(
    given: list[Given], result: Array, traits: Traits, ops: ArrayOps
) -> tuple[list[Given], Array]:
    """Also that part of the result. Which axes correspond is a guess, which the caller must try."""
    real = ops.as_real(result)
    (first,) = ops.first_true(ops.xp.isnan(real), 1) or ops.first_true(ops.non_finite(real), 1)
    for axis, index in enumerate(map(int, np.unravel_index(first, tuple(result.shape)))):
        if all(own.array.nbytes <= _SMALL_ENOUGH for own in given):
            break
        axes = [_axis_of(at - len(given), own.array.ndim, axis, result.ndim, traits) for at, own in enumerate(given)]
        cut = [
            own_axis is not None and own.array.shape[own_axis] == result.shape[axis] > 1
            for own, own_axis in zip(given, axes, strict=True)
        ]
        if any(cut):
            given = [
                _cut(own, own_axis or 0, index) if is_cut else own
                for own, own_axis, is_cut in zip(given, axes, cut, strict=True)
            ]
            result = _at(result, axis, index)
    return given, result


def _axis_of(from_end: int, rank: int, axis: int, result_rank: int, traits: Traits) -> int | None:
    """The axis of an operand that runs along `axis` of the result. The last operand has a `from_end` of -1."""
    broadcast = axis - (result_rank - rank)
    if traits.type.kind == Kind.MATMUL:
        summed = {-2: rank - 1, -1: rank - 2}.get(from_end)
        return broadcast if 0 <= broadcast != summed else None
    if traits.is_pointwise:
        return broadcast if broadcast >= 0 else None
    return axis if axis < rank - 1 else None  # most other ops work on each row by itself


def _cut(given: Given, axis: int, index: int) -> Given:
    provenance = Provenance.CUT if given.provenance == Provenance.REAL else given.provenance
    return replace(given, array=_at(given.array, axis, index), provenance=provenance, strides=None)


def _at(array: Array, axis: int, index: int) -> Array:
    return array[(*[slice(None)] * axis, slice(index, index + 1))]
