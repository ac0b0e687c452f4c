"""An op with its arguments, as an adapter spells it for `opscope repro`. The spelling is that of docs/format.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opscope.recording.vocabulary import Kind, Provenance

Spelling = Any  # JSON

# The frameworks keep only the result of these for the gradient.
_INVERSES: dict[Kind, Callable[[Any], Any]] = {
    Kind.SQRT: lambda result: result * result,
    Kind.RSQRT: lambda result: 1 / (result * result),
    Kind.RECIPROCAL: lambda result: 1 / result,
}


class Unrepeatable(Exception):
    """Completes the sentence "it cannot be run alone, because"."""


@dataclass(eq=False, slots=True)
class Given:
    """A tensor among the arguments. That of a stand-in has only the right shape and dtype."""

    name: str
    array: Any
    provenance: Provenance = Provenance.REAL
    strides: list[int] | None = None
    device: str | None = None


@dataclass(eq=False, slots=True)
class Invocation:
    """`evaluate` gives the result for other arrays, one for each of `tensors`, with no side effect."""

    tensors: list[Given] = field(default_factory=list)
    steps: list[Spelling] = field(default_factory=list)
    result: Spelling = None
    evaluate: Callable[[list[Any]], Any] | None = None
    is_xla: bool = False
    differentiated: list[int] = field(default_factory=list)  # of a forward op, by position among `tensors`
    incoming: Any = None  # the gradient of a forward op's result, if the adapter has it

    def tensor(self, given: Given, *, is_differentiated: bool = False) -> Spelling:
        self.differentiated += [len(self.tensors)] * is_differentiated
        self.tensors.append(given)
        return {"tensor": len(self.tensors) - 1}

    def step(self, op: str, args: list[Spelling], kwargs: dict[str, Spelling]) -> int:
        self.steps.append({"op": op, "args": args, "kwargs": kwargs})
        return len(self.steps) - 1


def result_of(step: int, slot: int | None) -> Spelling:
    """`slot` is None where the op returns a bare tensor."""
    return {"step": step, "slot": slot}


def spelled(value: Any, other: Callable[[Any], Spelling | None]) -> Spelling:
    """`other` spells the framework's own types, and gives None for the rest."""
    if (own := other(value)) is not None:
        return own
    if isinstance(value, list | tuple):
        items = [spelled(item, other) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, complex):
        return {"complex": [spelled(value.real, other), spelled(value.imag, other)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(float(value))}
    if value is None or isinstance(value, int | float | str):
        return value
    raise Unrepeatable(f"one of its arguments is a {type(value).__name__}, which no literal stands for")


def input_from_result(name: str, kind: Kind, result: Any) -> Given:
    """For a forward op whose input has been freed."""
    if kind not in _INVERSES or result is None:
        raise Unrepeatable("the framework did not keep its input")
    return Given(name, _INVERSES[kind](result), Provenance.DERIVED)
