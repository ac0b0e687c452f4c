"""What one record says about one tensor, in each debug mode."""

import math
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.formats import limits
from opscope.formats.protos import dtype_name
from opscope.formats.tensor_protos import Malformed, is_readable, shape_of, unpack

_SHAPE_DIMS = 6
_MOST_ELEMENTS = 2**62


class Mode(IntEnum):
    NO_TENSOR = 1
    CURT_HEALTH = 2
    CONCISE_HEALTH = 3
    FULL_HEALTH = 4
    SHAPE = 5
    FULL_TENSOR = 7


class Measure(NamedTuple):
    """None means that the record does not say. `load` reads the values from the dump again."""

    finite: bool | None = None
    nan: int | None = None
    pos_inf: int | None = None
    neg_inf: int | None = None
    elements: int | None = None
    rank: int | None = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    zeros: int | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    is_float: bool = True
    is_initialised: bool = True
    load: Callable[[], NDArray[Any]] | None = None


UNMEASURED = Measure()
NOT_FLOAT = Measure(is_float=False)

_VECTORS: dict[int, struct.Struct] = {
    Mode.CURT_HEALTH: struct.Struct("<2d"),
    Mode.CONCISE_HEALTH: struct.Struct("<5d"),
    Mode.FULL_HEALTH: struct.Struct("<11d"),
    Mode.SHAPE: struct.Struct("<10d"),
}


def of_summary(mode: int, proto: Any) -> Measure:
    """Raises Malformed."""
    if mode not in _VECTORS:
        return UNMEASURED
    if not (content := proto.tensor_content):
        if not proto.double_val:
            return NOT_FLOAT
        content = struct.pack(f"<{len(proto.double_val)}d", *proto.double_val)
    if len(content) != _VECTORS[mode].size:
        raise Malformed
    vector = _VECTORS[mode].unpack(content)
    if mode == Mode.FULL_HEALTH:
        dtype, rank, size, neg_inf, pos_inf, nan, _, zeros, _ = _counts(vector[2:])
        limits.check(rank, limits.RANK, "the rank of a tensor")
        shape = None if rank > 1 else (size,) * rank
        return Measure(
            not (nan or pos_inf or neg_inf), nan, pos_inf, neg_inf, size, rank, dtype_name(dtype), shape, zeros
        )
    if mode == Mode.CONCISE_HEALTH:
        size, neg_inf, pos_inf, nan = _counts(vector[1:])
        return Measure(not (nan or pos_inf or neg_inf), nan, pos_inf, neg_inf, size)
    if mode == Mode.CURT_HEALTH:
        return Measure(False) if vector[1] else Measure(True, 0, 0, 0)
    dtype, rank, size, *dims = _counts(vector[1:])
    limits.check(rank, limits.RANK, "the rank of a tensor")
    return Measure(elements=size, rank=rank, dtype=dtype_name(dtype), shape=_whole_shape(rank, size, dims))


def of_tensor(proto: Any, read_again: Callable[[], Any]) -> Measure:
    """Raises Malformed. `read_again` gives the same proto later, so that no values are held meanwhile."""
    dtype, packed = dtype_name(proto.dtype), unpack(proto)
    if packed is None:
        shape = shape_of(proto.tensor_shape) if dtype else None
        return Measure(
            dtype=dtype,
            shape=shape,
            is_float=dtype not in ("resource", "variant"),
            is_initialised=not is_readable(dtype),
        )

    def load() -> NDArray[Any]:
        again = unpack(read_again())
        if again is None or again.shape != packed_shape:
            raise Malformed
        return again.array()

    values, packed_shape, repeats = packed.values, packed.shape, packed.repeats
    size = len(values) + repeats
    known = Measure(True, 0, 0, 0, size, len(packed_shape), dtype, packed_shape, load=load)
    if dtype == "string" or not size:
        return known

    def count(flags: NDArray[Any]) -> int:
        return int(np.count_nonzero(flags)) + repeats * bool(flags[-1])

    known = known._replace(zeros=count(values == 0))
    finite = values
    if values.dtype.kind in "fc" and not (is_finite := np.isfinite(values)).all():
        nan = count(np.isnan(values))
        neg_inf = count(np.isneginf(values)) if values.dtype.kind == "f" else 0
        known = known._replace(finite=False, nan=nan, neg_inf=neg_inf, pos_inf=count(~is_finite) - nan - neg_inf)
        finite, repeats = values[is_finite], repeats * bool(is_finite[-1])
    if not len(finite) or values.dtype.kind == "c":
        return known
    with np.errstate(over="ignore", invalid="ignore"):
        mean = (float(finite.sum(dtype=np.float64)) + repeats * float(finite[-1])) / (len(finite) + repeats)
    return known._replace(min=float(finite.min()), max=float(finite.max()), mean=mean if math.isfinite(mean) else None)


def of_numeric_summary(vector: Sequence[float]) -> Measure:
    """From v1's DebugNumericSummary. Raises Malformed."""
    if len(vector) < 14:
        raise Malformed
    is_initialised, size, nan, neg_inf, _, zeros, _, pos_inf = _counts(vector[:8])
    dtype, rank = _counts(vector[12:14])
    limits.check(rank, limits.RANK, "the rank of a tensor")
    shape = tuple(_counts(vector[14:])) if len(vector) == 14 + rank else None
    if not is_initialised:
        return Measure(dtype=dtype_name(dtype), shape=shape, is_initialised=False)
    low, high, mean = (value if math.isfinite(value) else None for value in vector[8:11])
    finite = not (nan or pos_inf or neg_inf)
    return Measure(finite, nan, pos_inf, neg_inf, size, rank, dtype_name(dtype), shape, zeros, low, high, mean)


def _counts(values: Sequence[float]) -> list[int]:
    if not 0 <= min(values, default=0) <= sum(values):  # which a NaN fails too
        raise Malformed
    if max(values, default=0) > _MOST_ELEMENTS:
        raise limits.PastLimit(f"a tensor's summary counts {max(values):.3g} elements, past the limit of 2^62")
    return list(map(int, values))


def _whole_shape(rank: int, size: int, dims: list[int]) -> tuple[int, ...] | None:
    """Only the last six lengths are stored. The rest follow from the size if there is one, or if all are 1."""
    if rank <= _SHAPE_DIMS:
        return tuple(dims[:rank])
    if not size or not (stored := math.prod(dims)) or (size != stored and rank > _SHAPE_DIMS + 1):
        return None
    return (*[size // stored] * (rank - _SHAPE_DIMS), *dims)
