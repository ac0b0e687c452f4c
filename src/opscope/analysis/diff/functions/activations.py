"""GELU in its three forms, and SiLU."""

import math

from opscope.analysis.diff.expressions import Expressions
from opscope.analysis.diff.functions.function import Function, Option
from opscope.recording.vocabulary import Kind

_EXACT, _TANH, _SIGMOID = "exact", "approximated with tanh", "approximated with a sigmoid"
_CUBIC, _SLOPE = 0.044715, 1.702
_CUBIC_FOLDED = _CUBIC * math.sqrt(2 / math.pi)
_MOST_OPS_AFTER = 4


def activation(terms: Expressions, key: int) -> Function | None:
    primitive = terms.primitive(key)
    if primitive == "gelu":
        is_exact = terms.events.attributes(key).get("approximate") in (None, "none", False)
        return _gelu(_EXACT if is_exact else _TANH, key, {key}, key, terms.operands(key))
    if primitive not in ("erf", "erfc", "tanh", "sigmoid") or not (gated := _gated(terms, key)):
        return None
    x, ops = gated
    numbers = [number for op in ops if (number := terms.number(op)) is not None]

    def has(*constants: float) -> bool:
        return any(math.isclose(number, constant, rel_tol=0.01) for number in numbers for constant in constants)

    if primitive == "sigmoid" and not numbers:
        return Function("silu", key, frozenset(ops), max(ops), [x])
    if primitive in ("erf", "erfc"):
        form = _EXACT
    elif has(_CUBIC, _CUBIC_FOLDED):
        form = _TANH
    elif primitive == "sigmoid" and has(_SLOPE):
        form = _SIGMOID
    else:
        return None
    return _gelu(form, key, ops, max(ops), [x])


def _gelu(form: str, key: int, ops: set[int], result: int, operands: list[int]) -> Function:
    return Function("gelu", key, frozenset(ops), result, operands, {"form": Option("GELU", form, key)})


def _gated(terms: Expressions, gate: int) -> tuple[int, set[int]] | None:
    """`x` and the ops of `x * f(x)`, if the op `gate` is a part of such an `f`."""
    last = gate
    for _ in range(_MOST_OPS_AFTER):
        if not (users := terms.users(last)):
            return None
        before, last = last, users[0]
        if others := [source for source in terms.sources(last) if source != before]:
            break
    else:
        return None
    x = others[0]
    if terms.factor(x) is not None and gate not in terms.between(x, last):
        (x,) = terms.sources(x)
    if terms.kind(last) != Kind.MUL or gate not in (ops := terms.between(x, last)):
        return None
    if any(terms.moves_behind(operand)[-1] != x for operand in terms.read_by(ops)):
        return None
    return x, ops | {half for half in terms.users(last)[:1] if terms.factor(half) == 0.5}
