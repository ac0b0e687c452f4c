"""The sum that shows whether an array is finite, in compiled code or on the device of an eager result."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opscope.capture.jax import private

_SCALE = 2.0**-40  # or a mask of the lowest finite number would make its sum overflow
_SMALL = 2**13


def sum_of(value: Any) -> Any:
    """Not a minimum or a maximum, since XLA's can drop a NaN."""
    if jnp.iscomplexobj(value):
        return sum_of(lax.real(value)) + sum_of(lax.imag(value))
    wide = _widened(value)
    is_matrix = wide.size > _SMALL and 1 < wide.shape[-1] < wide.size
    if is_matrix and private.platform() == "cpu" and jax.typeof(wide).sharding.mesh.empty:
        # There XLA would store the scaled elements before it summed them. A product with a vector takes one pass.
        wide = jnp.matmul(wide, jnp.full(wide.shape[-1], _SCALE, wide.dtype), precision=lax.Precision.HIGHEST)
    elif wide.size > 1:
        wide = _scaled(wide)
    return lax.convert_element_type(lax.reduce_sum(wide, range(wide.ndim)), np.float32)


def sums_of(bundle: Sequence[Any]) -> Any:
    """As `sum_of`, for small real arrays of one type, in one reduction."""
    rows = _widened(lax.concatenate([lax.reshape(value, (1, value.size)) for value in bundle], 0))
    return lax.convert_element_type(lax.reduce_sum(_scaled(rows) if rows.shape[1] > 1 else rows, [1]), np.float32)


def sum_of_squares(arrays: Sequence[Any]) -> Any:
    """Small arrays share a reduction, but not with several devices, where joining them could move them."""

    def total(wide: Any) -> Any:
        if private.platform() == "cpu" and jax.device_count() == 1:
            return jnp.vdot(wide, wide, precision=lax.Precision.HIGHEST)  # which stores no squares
        return lax.reduce_sum(wide * wide, range(wide.ndim))

    most = _SMALL if jax.device_count() == 1 else 0
    small = [lax.convert_element_type(array, np.float32).ravel() for array in arrays if 0 < array.size <= most]
    pieces = [_widened(array) for array in arrays if array.size > most] + ([jnp.concatenate(small)] if small else [])
    return sum((lax.convert_element_type(total(piece), np.float32) for piece in pieces), np.float32(0))


def _widened(value: Any) -> Any:
    return lax.convert_element_type(value, np.float64 if value.dtype == np.float64 else np.float32)


def _scaled(wide: Any) -> Any:
    """XLA may fold the scale into a factor of the value, which without the choice would hide their overflow."""
    return lax.select(lax.is_finite(wide), wide * wide.dtype.type(_SCALE), wide)


class DeviceSums:
    def __init__(self) -> None:
        self._sum = jax.jit(sum_of)

    def has_accelerator(self) -> bool:
        return private.platform() != "cpu"

    def start(self, array: Any) -> Any:
        """Not of an array that spans several processes, whose sum would be a collective."""
        if type(array) is not private.ArrayImpl or not array.is_fully_addressable:
            return None
        with jax.core.eval_context():
            total = self._sum(array)
        total.copy_to_host_async()
        return total

    def fetch(self, sums: Sequence[Any]) -> Sequence[float]:
        return [float(total) for total in jax.device_get(sums)]
