"""The range and the precision of each floating-point dtype."""

from collections.abc import Iterable
from typing import NamedTuple


class Limits(NamedTuple):
    largest: float
    smallest: float  # above zero
    spacing: float  # between 1 and the next number


LIMITS = {
    "float16": Limits(65504.0, 2.0**-24, 2.0**-10),
    "bfloat16": Limits(3.3895313892515355e38, 2.0**-133, 2.0**-7),
    "float32": Limits(3.4028234663852886e38, 2.0**-149, 2.0**-23),
    "float64": Limits(1.7976931348623157e308, 2.0**-1074, 2.0**-52),
    "float8_e4m3fn": Limits(448.0, 2.0**-9, 2.0**-3),
    "float8_e5m2": Limits(57344.0, 2.0**-16, 2.0**-2),
}
LIMITS |= {"complex32": LIMITS["float16"], "complex64": LIMITS["float32"], "complex128": LIMITS["float64"]}


def smallest_normal(dtype: str) -> float:
    """Below it a number loses precision, and much hardware flushes it to zero."""
    return LIMITS[dtype].smallest / LIMITS[dtype].spacing


def narrowest(dtypes: Iterable[str]) -> str | None:
    return min(dtypes, key=lambda dtype: LIMITS[dtype].largest, default=None)
