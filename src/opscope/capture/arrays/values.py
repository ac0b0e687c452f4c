"""Summaries, statistics and raw bytes of NumPy arrays, including those of the narrow floats that NumPy lacks."""

import functools
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.recording.arrays import decode
from opscope.recording.sketch import sketch
from opscope.recording.summary import FINITE, Summary

Array = NDArray[Any]

xp = np

SMALL_ENOUGH_TO_BUNDLE = 2**12  # in compiled code, to copy so many elements costs less than an op of their own
_SMALL = 2**14
_WIDER = {"float16": np.float32, "bfloat16": np.float64, "float32": np.float64}
_FAST_FLOATS = (np.dtype("float32"), np.dtype("float64"))


@functools.cache
def is_float(dtype: str | None) -> bool:
    """Whether a dtype of this name can hold a NaN."""
    return dtype is not None and dtype.startswith(("float", "bfloat", "complex"))


@functools.cache
def is_number(dtype: str | None) -> bool:
    return is_float(dtype) or dtype in {"bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


def holds_floats(array: Array | None) -> bool:
    return array is not None and (array.dtype in _FAST_FLOATS or is_float(array.dtype.name))


def are_finite(probes: Array) -> bool:
    """Of a call's float32 sums. Once a step, NumPy's code is out of the cache and takes many times as long."""
    return math.isfinite(sum(probes.tolist()))


def holds_numbers(array: Array) -> bool:
    return is_number(array.dtype.name)


def dtype_of(array: Array) -> str:
    return array.dtype.name


def first_true(mask: Array, count: int) -> list[int]:
    return [int(position) for position in np.flatnonzero(mask)[:count]]


def with_ones(array: Array, mask: Array) -> Array:
    return np.where(mask, np.ones((), array.dtype), array)


def widened(array: Array) -> Array | None:
    wider = _WIDER.get(array.dtype.name)
    return None if wider is None else array.astype(wider)


def beside(array: Array, _other: Array) -> Array:
    return array


def as_real(array: Array) -> Array:
    """Native floats that are non-finite where `array` is."""
    if array.dtype in _FAST_FLOATS:
        return array
    if array.dtype.kind == "c":
        is_in_imaginary = np.isnan(array.imag) | (np.isfinite(array.real) & np.isinf(array.imag))
        return np.where(is_in_imaginary, array.imag, array.real)
    return array.astype(np.float32 if holds_floats(array) else np.float64)


def non_finite(array: Array) -> Array:
    return np.asarray(~np.isfinite(as_real(array)))


def summarize(array: Array) -> Summary:
    """The range shows any NaN. Elements are counted only when it finds something wrong."""
    is_native = array.dtype in _FAST_FLOATS
    if not array.size or not (is_native or holds_floats(array)):
        return FINITE
    real = array if is_native else as_real(array)
    if real.size <= _SMALL:  # where these cost a third of min and max
        low, high = real.item(real.argmin()), real.item(real.argmax())
    else:
        low, high = float(np.minimum.reduce(real, None)), float(np.maximum.reduce(real, None))
    if low > -math.inf and high < math.inf:
        return tuple.__new__(Summary, (0, 0, 0, low, high))  # half the cost of calling the class
    counts = [int(np.count_nonzero(mask)) for mask in (np.isnan(real), real == math.inf, real == -math.inf)]
    finite = real[np.isfinite(real)]
    low_and_high = (float(finite.min()), float(finite.max())) if finite.size else (None, None)
    return Summary(counts[0], counts[1], counts[2], *low_and_high)


def raw_bytes(array: Array) -> tuple[str, bytes]:
    """The elements in row-major order and their dtype. Floats that the format lacks are widened exactly."""
    if holds_floats(array) and array.itemsize < 2:
        array = array.astype(np.float32)
    return array.dtype.name, array.tobytes()


def for_user(array: Array | None) -> Array | None:
    """A read-only copy, as the reader would give it."""
    if array is None or not is_number(array.dtype.name):
        return None
    dtype, data = raw_bytes(array)
    return decode(dtype, array.shape, data)


def in_own_memory(value: Any) -> Any:
    """For a look at some later time: by then the program may have unmapped what is behind a NumPy array."""
    base = value
    while isinstance(base, np.ndarray) and base.base is not None:
        base = base.base
    return value if base is value or isinstance(base, np.ndarray) else value.copy()


def statistics(array: Array, summary: Summary, data: bytes | None = None) -> tuple[Summary, dict[str, Any]]:
    """What `--detail stats` adds. The mean and norm are those of the finite elements. `data` is its own bytes."""
    if not is_number(array.dtype.name):
        return summary, {}
    wide = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64).ravel()
    zeros = wide.size - int(np.count_nonzero(wide))
    columns: dict[str, Any] = {"fingerprint": zlib.crc32(data or raw_bytes(array)[1]), "zeros": zeros, "norm": 0.0}
    columns["sketch"] = sketch(array)
    if summary.bad:
        wide = wide[np.isfinite(wide)]
    elif summary.min is None:
        summary = summarize(wide)
    if wide.size:
        with np.errstate(over="ignore", invalid="ignore"):
            columns.update(mean=float(wide.mean()), norm=float(np.linalg.norm(wide)))
    return summary, columns
