"""Decodes the full values that a recording keeps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.recording.errors import OpscopeError

_NUMPY_DTYPES = {
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
}


def decode(dtype: str, shape: Sequence[int], data: bytes) -> NDArray[Any]:
    """The array that a row of `tensors` or `operands` holds. bfloat16, which NumPy lacks, is widened exactly."""
    try:
        if dtype == "bfloat16":
            return widened(np.frombuffer(data, "<u2")).reshape(shape)
        if dtype in _NUMPY_DTYPES:
            return np.frombuffer(data, np.dtype(dtype).newbyteorder("<")).reshape(shape)
    except (ValueError, TypeError):  # the second, for a row with no data
        raise OpscopeError(f"a kept value does not fit its shape {list(shape)} and dtype {dtype}") from None
    raise OpscopeError(f"a kept value has the unknown dtype {dtype}")


def widened(bfloat16_bits: NDArray[Any]) -> NDArray[np.float32]:
    return (bfloat16_bits.astype(np.uint32) << 16).view(np.float32)
