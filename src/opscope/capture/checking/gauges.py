"""Measures the few ops whose elements a check has to know about. Each measurement is a row of `readings`."""

import math
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.capture.schedule import Schedule
from opscope.capture.session import Session
from opscope.capture.sites import Place, Site
from opscope.recording.vocabulary import LOW_PRECISION, Gauge, Kind, Phase, is_draw, primitive_of

Array = NDArray[Any]

_FUSED_UPDATES = ("fusedadam", "fusedadamw", "fusedsgd")
_OWN_BOUNDS = {"relu": (0.0,), "relu6": (0.0, 6.0)}
# Beyond these, the slope is under a hundredth of its greatest.
_STEEP_RANGES = {"tanh": (-0.995, 0.995), "sigmoid": (0.0025, 0.9975), "logistic": (0.0025, 0.9975)}
_MANTISSA_AND_LEAST_EXPONENT = {"bfloat16": (7, -126), "float16": (10, -14)}
_MOST_ELEMENTS, _FEWEST_ROWS = 2**16, 8
_RUNS_IN_A_ROW = 256  # a cycle of draws, or a total that is begun again in each epoch, shows only in those
_LEAST_BITS = 24  # a smaller draw may repeat by chance
_HISTORY, _SHORTEST_HISTORY, _FAR = 16, 4, 10


def gauge_for(place: Place, dtype: str | None, *, takes_key: bool = False) -> Gauge | None:
    """By what the op is."""
    kind, primitive = place.type.kind, primitive_of(place.type.kernel)
    if dtype is None or place.phase is Phase.BACKWARD:
        return None
    if is_draw(primitive, kind, dtype, takes_key=takes_key):
        return Gauge.DRAW
    if dtype in LOW_PRECISION and (kind in (Kind.ADD, Kind.SUB, Kind.ADDCDIV) or primitive in _FUSED_UPDATES):
        return Gauge.ROUNDING
    is_bounded = primitive in _STEEP_RANGES or (kind is Kind.CLAMP and primitive not in ("abs", "neg"))
    return Gauge.FLAT if is_bounded and place.phase is Phase.FORWARD and "float" in dtype else None


def head(array: Any, most: int = _MOST_ELEMENTS) -> Any:
    """The first rows of a large array of any framework, which stand for it."""
    shape = tuple(array.shape)
    if math.prod(shape) <= most:
        return array
    return array[: max(_FEWEST_ROWS, most // math.prod(shape[1:]))]


class Gauges:
    """Callers hold the session's lock."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._schedules: dict[Site, Schedule] = {}
        self._histories: dict[tuple[Site, Gauge], deque[float]] = {}

    def is_due(self, site: Site, gauge: Gauge, shape: Sequence[int] | None) -> bool:
        """Counts one run of the op."""
        if gauge in (Gauge.DIVISOR, Gauge.INPUT):
            return True
        if site not in self._schedules:
            is_cheap = gauge is Gauge.DRAW or (shape is not None and math.prod(shape) == 1)
            self._schedules[site] = Schedule(_RUNS_IN_A_ROW) if is_cheap else Schedule()
        return self._schedules[site].is_due()

    def skips(self, site: Site) -> bool:
        """Counts a run of the op, unless that is due."""
        return site in self._schedules and self._schedules[site].skips()

    def read(self, gauge: Gauge, seq: int, site: Site, array: Array, others: Sequence[Array | float] = ()) -> None:
        """`array` is the op's result, or its key or divisor. The `others` are its bounds, or the terms that it adds."""
        with np.errstate(all="ignore"):
            match gauge:
                case Gauge.FLAT:
                    figures = _flat(primitive_of(site.place.type.kernel), array, others)
                case Gauge.ROUNDING:
                    figures = _lost_increments(site.dtype or "", array, others)
                case Gauge.DRAW:
                    figures = _fingerprint(array)
                case _:
                    figures = self._outlier(site, gauge, array)
        if figures:
            step = self._session.steps.current
            self._session.writer.add("readings", gauge=gauge, seq=seq, site=site.id, step=step, **figures)

    def _outlier(self, site: Site, gauge: Gauge, array: Array) -> dict[str, Any] | None:
        if not array.size:
            return None
        sizes, is_divisor = np.abs(array), gauge is Gauge.DIVISOR
        at = int(sizes.argmin() if is_divisor else sizes.argmax())
        size, history = float(sizes.flat[at]), self._histories.setdefault((site, gauge), deque(maxlen=_HISTORY))
        usual = (min if is_divisor else max)(history) if len(history) >= _SHORTEST_HISTORY else math.nan
        if not (size * _FAR < usual if is_divisor else size > _FAR * usual > 0):
            history.append(size)
            return None
        history.popleft()  # or a lasting change would be news for good
        element = [int(index) for index in np.unravel_index(at, array.shape)]
        return {"value": float(array.flat[at]), "usual": usual, "element": element}


def _flat(primitive: str, result: Array, bounds: Sequence[Array | float]) -> dict[str, Any] | None:
    if result.size < 2:  # a single number at its bound, such as a temperature, is meant to stay there
        return None
    result = head(result).astype(np.float32)
    if primitive in _STEEP_RANGES:
        low, high = _STEEP_RANGES[primitive]
        is_flat = (result < low) | (result > high)
    else:
        numbers = _OWN_BOUNDS.get(primitive) or [np.float32(np.ravel(own)[0]) for own in bounds if np.size(own) == 1]
        is_flat = np.isin(result, np.array(numbers, np.float32))
    # A unit is a feature or a channel, which lies along the last axis or else the second.
    axes = {result.ndim - 1, min(1, result.ndim - 1)}
    by_unit = (is_flat.all(tuple(other for other in range(result.ndim) if other != axis)) for axis in axes)
    units = max(by_unit, key=np.mean)
    return {"hits": int(is_flat.sum()), "size": result.size, "flat_units": int(units.sum()), "units": units.size}


def _lost_increments(dtype: str, result: Array, terms: Sequence[Array | float]) -> dict[str, Any] | None:
    """The least of the terms is the increment. It is lost if it is at most half of the gap between two numbers."""
    total = np.abs(head(result).astype(np.float64))
    sizes = [np.abs(head(np.asarray(own)).astype(np.float64)) for own in terms]
    if not total.size or not (fitting := [own for own in sizes if own.shape == total.shape or own.size == 1]):
        return None
    increment = np.broadcast_to(min(fitting, key=np.mean).squeeze(), total.squeeze().shape).reshape(total.shape)
    mantissa, least_exponent = _MANTISSA_AND_LEAST_EXPONENT[dtype]
    gap = np.exp2(np.maximum(np.floor(np.log2(total)), least_exponent) - mantissa)
    is_given = (increment > 0) & np.isfinite(total)
    if not is_given.any():
        return None
    figures = {"value": float(np.median(increment[is_given])), "usual": float(np.median(gap[is_given]))}
    return {"hits": int((is_given & (increment <= gap / 2)).sum()), "size": int(is_given.sum()), **figures}


def _fingerprint(drawn: Array) -> dict[str, Any] | None:
    first = drawn.ravel()[:_MOST_ELEMENTS]
    distinct, counts = np.unique(first, return_counts=True)
    bits = -(counts * np.log2(counts / first.size)).sum()
    is_rich = (distinct.astype(np.float64) % 1 != 0).any() or drawn.dtype == np.uint32 or bits >= _LEAST_BITS
    return {"fingerprint": zlib.crc32(first.tobytes()), "size": drawn.size} if is_rich else None
