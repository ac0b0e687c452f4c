"""Tells data that a fix has repaired from other data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_TOLERANCE = 1e-3


def are_same(saved: NDArray[Any], today: NDArray[Any]) -> bool:
    return saved.shape == today.shape and bool(np.array_equal(saved, today, equal_nan=True))


def are_mostly_same(saved: NDArray[Any], today: NDArray[Any]) -> bool:
    """In half of the elements that tell: the commonest value, such as padding, would agree by chance."""
    if saved.shape != today.shape:
        return False
    finite = np.isfinite(saved)
    distinct, counts = np.unique(saved[finite], return_counts=True)
    if len(distinct) < 2:
        return True
    telling = finite & (saved != distinct[counts.argmax()])
    with np.errstate(all="ignore"):
        tolerance = _TOLERANCE if saved.dtype.kind in "fc" else 0
        return bool(np.isclose(today[telling], saved[telling], rtol=tolerance, atol=0).mean() >= 0.5)
