"""Eight numbers for a tensor, such that the distance between two sketches estimates that between the tensors."""

import functools
import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

SKETCH_SIZE = 8
_PERIOD = 4093  # a prime, so that it lines up with no usual axis


def sketch(array: NDArray[Any]) -> list[float]:
    """Projections of the elements, in row-major order, on fixed random directions. Non-finite ones count as zero."""
    flat = array.ravel()
    with np.errstate(all="ignore"):
        flat = flat.astype(np.complex128).view(np.float64) if flat.dtype.kind == "c" else flat.astype(np.float64)
        flat[~np.isfinite(flat)] = 0.0
        if flat.size <= SKETCH_SIZE:
            return [*flat.tolist(), *[0.0] * (SKETCH_SIZE - flat.size)]
        across, down = _weights()
        rows, rest = divmod(flat.size, _PERIOD)
        total = flat[rows * _PERIOD :] @ across[:rest]
        if rows:
            folded = flat[: rows * _PERIOD].reshape(rows, _PERIOD).T @ np.resize(down, (rows, SKETCH_SIZE))
            total += np.einsum("ik,ik->k", folded, across)
    return list(total.tolist())


@functools.cache
def _weights() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """From a hash, which no release of NumPy can change. A row's weights have variance 1, and a column's 1/8."""
    noise = np.frombuffer(hashlib.shake_128(b"opscope").digest(2 * _PERIOD * SKETCH_SIZE), np.uint8)
    across, down = ((noise - 127.5) / np.sqrt((256**2 - 1) / 12)).reshape(2, _PERIOD, SKETCH_SIZE)
    return across / np.sqrt(SKETCH_SIZE), down
