"""How far apart two results are, from their fingerprints, sketches and ranges."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opscope.analysis.diff.events import NONE, Array, Events
from opscope.recording.errors import OpscopeError

_BATCH = 2**14  # few enough for the temporaries to stay in the cache


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise OpscopeError(f"{name} must be a finite number from 0 up, not {value!r}")


class Distance(NamedTuple):
    """`error` is relative. It is infinite where the sizes, or the counts of NaN and Inf, differ."""

    is_known: Array
    agrees: Array
    error: Array


def distance(events: Events, a: Array, b: Array, tolerance: Tolerance | None) -> Distance:
    """Between the events `a[k]` and `b[k]`. Only the order of the elements counts, not the shape that they have."""
    has_fingerprints = (events.fingerprint[a] != NONE) & (events.fingerprint[b] != NONE)
    is_known = events.is_measured[a] & events.is_measured[b]
    agrees = has_fingerprints & (events.fingerprint[a] == events.fingerprint[b]) & (events.size[a] == events.size[b])
    error = np.zeros(len(a))
    rest = np.flatnonzero(is_known & ~agrees)
    for batch in np.array_split(rest, len(rest) // _BATCH + 1):
        error[batch], is_close = _measure(events, a[batch], b[batch], tolerance or Tolerance(0, 0))
        agrees[batch] = is_close if tolerance else is_close & ~has_fingerprints[batch]
    return Distance(is_known, agrees, error)


@np.errstate(all="ignore")
def may_agree(events: Events, a: Array, b: Array, tolerance: Tolerance | None) -> Array:
    """A quick test that rules out most pairs of unrelated tensors."""
    if tolerance is None:
        return np.ones(len(a), bool)
    norm_a, norm_b = events.norm[a], events.norm[b]
    allowed = tolerance.atol * np.sqrt(events.size[a].clip(0)) + tolerance.rtol * np.maximum(norm_a, norm_b)
    return np.asarray(abs(events.sketch[1][a] - events.sketch[1][b]) <= allowed)


@np.errstate(all="ignore")
def _measure(events: Events, a: Array, b: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """The whole tensor is judged by its norm, and its extremes on their own, since one element is lost in a norm."""
    size, norm = events.size[a], np.maximum(events.norm[a], events.norm[b])
    apart = np.sqrt(sum(np.square(column[a] - column[b]) for column in events.sketch))
    apart = np.fmax(apart, abs(events.norm[a] - events.norm[b]))
    ends = [column[side] for column in (events.min, events.max) for side in (a, b)]
    ends_apart, largest = np.maximum(abs(ends[0] - ends[1]), abs(ends[2] - ends[3])), np.max(np.abs(ends), axis=0)
    error = np.nan_to_num(np.fmax(apart / norm, ends_apart / largest))
    is_far = apart > tolerance.atol * np.sqrt(size) + tolerance.rtol * norm
    is_far |= ends_apart > tolerance.atol + tolerance.rtol * largest
    is_unlike = (size != events.size[b]) & (size != NONE) & (events.size[b] != NONE)
    for counts in events.non_finite:
        is_unlike |= abs(counts[a] - counts[b]) > 0
    return np.where(is_unlike, np.inf, error), ~(is_far | is_unlike)
