"""The arguments that each kind of op is not defined for."""

import math
from collections.abc import Callable
from typing import NamedTuple

from opscope.analysis.why.birth import Birth, Value
from opscope.analysis.why.causes.leads import Clues, Offence
from opscope.recording.vocabulary import Kind

ABOVE_ZERO = "Keep the argument above zero, for example with clamp_min(eps)."
SAFE_DIVISOR = "Keep the divisor away from zero: add a small epsilon, or clamp it."
INSIDE_ONE = "Clamp the argument to [-1 + eps, 1 - eps]."


class _Domain(NamedTuple):
    """Arguments that one kind of op is not defined for."""

    kinds: tuple[Kind, ...]
    argument: int
    is_outside: Callable[[float], bool]
    gives_nan: bool | None  # tells the cases apart when the argument was overwritten
    name: str
    remedy: str


_DOMAINS = [
    _Domain((Kind.LOG,), 0, lambda x: x == 0, False, "log of zero", ABOVE_ZERO),
    _Domain((Kind.LOG,), 0, lambda x: x < 0, True, "log of a negative number", ABOVE_ZERO),
    _Domain((Kind.XLOGY,), 1, lambda x: x <= 0, None, "log of a number that is not positive", ABOVE_ZERO),
    _Domain((Kind.LOG1P,), 0, lambda x: x <= -1, None, "log1p of -1 or less", "Keep the argument above -1."),
    _Domain((Kind.SQRT, Kind.RSQRT), 0, lambda x: x < 0, True, "sqrt of a negative number", ABOVE_ZERO),
    _Domain((Kind.RSQRT,), 0, lambda x: x == 0, False, "division by the sqrt of zero", ABOVE_ZERO),
    _Domain((Kind.ACOS,), 0, lambda x: abs(x) > 1, True, "{op} outside its domain [-1, 1]", INSIDE_ONE),
    _Domain((Kind.ATANH,), 0, lambda x: abs(x) >= 1, None, "{op} outside its domain (-1, 1)", INSIDE_ONE),
    _Domain((Kind.ACOSH,), 0, lambda x: x < 1, True, "{op} of less than 1", "Clamp the argument to at least 1 + eps."),
    _Domain((Kind.LOGIT,), 0, lambda x: not 0 < x < 1, None, "{op} outside (0, 1)", "Clamp it to [eps, 1 - eps]."),
    _Domain((Kind.GAMMA,), 0, lambda x: x <= 0 and not x % 1, None, "{op} at a pole", ABOVE_ZERO),
    _Domain((Kind.RECIPROCAL,), 0, lambda x: x == 0, False, "division by zero", SAFE_DIVISOR),
    _Domain((Kind.DIV, Kind.REMAINDER, Kind.ADDCDIV), -1, lambda x: x == 0, None, "division by zero", SAFE_DIVISOR),
]  # fmt: skip


class Outside(NamedTuple):
    name: str
    remedy: str
    given: Value
    clues: Clues


def outside_domain(birth: Birth) -> Outside | None:
    for domain in _DOMAINS:
        if birth.kind in domain.kinds and (given := birth.input(domain.argument)) is not None:
            if given.first is not None:
                fits = domain.is_outside(given.first)
            else:
                fits = domain.argument == 0 and domain.gives_nan in (None, bool(birth.flow["nan"]))
            if fits:
                is_undefined = birth.kind == Kind.DIV and birth.value is not None and math.isnan(birth.value)
                name = domain.name.format(op=birth.op) + " (0 / 0)" * is_undefined
                return Outside(name, domain.remedy, given, _clues(birth, given, domain))
    return _power(birth)


def _clues(birth: Birth, given: Value, domain: _Domain) -> Clues:
    if given.first is None:
        return (
            []
            if domain.gives_nan is None
            else birth.follow(given, Offence.NEGATIVE if domain.gives_nan else Offence.ZERO)
        )
    if given.first == 0:
        return birth.follow(given, Offence.ZERO)
    is_any_negative = given.first < 0 and domain.is_outside(-0.5)
    return birth.follow(given, Offence.NEGATIVE) if is_any_negative else birth.follow(given, Offence.VALUE, given.first)


def _power(birth: Birth) -> Outside | None:
    base, exponent = birth.input(0), birth.input(1)
    if birth.kind != Kind.POW or not base or not exponent or base.first is None or exponent.first is None:
        return None
    if base.first < 0 and exponent.first % 1:
        name, remedy = (
            "pow of a negative base to a fractional power",
            "Keep the base at zero or above, for example with clamp_min(eps).",
        )
        return Outside(name, remedy, base, birth.follow(base, Offence.NEGATIVE))
    if base.first == 0 and exponent.first < 0:
        remedy = "Keep the base above zero with clamp_min(eps)."
        return Outside("pow of zero to a negative power", remedy, base, birth.follow(base, Offence.ZERO))
    return None
