"""A function that was recognised among the ops of one run, and how two such differ."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from opscope.analysis.diff.results import Change
from opscope.analysis.wording import attribute

MODE_HINT = "One run is in training mode here and the other is not: look for a missing eval() or training=False."
_SINGLE = 2**-21  # a few roundings in float32, in which a framework may keep any constant


class Option(NamedTuple):
    """It reads as "`subject` is `value`", and `event` is the op that sets it."""

    subject: str
    value: object
    event: int
    is_estimate: bool = False  # it is inferred from the result, so a wrong operand could change it too
    slack: float = 0.0  # of a number that is measured
    hint: str | None = None


@dataclass(frozen=True)
class Function:
    """`ops` are those that it consists of, and `key` is the one that stands for it."""

    name: str
    key: int
    ops: frozenset[int]
    result: int
    operands: list[int]
    options: dict[str, Option] = field(default_factory=dict)

    @property
    def is_product(self) -> bool:
        return self.name in ("matmul", "convolution")


class Difference(NamedTuple):
    name: str
    a: Option
    b: Option

    def is_real(self, roundoff: float) -> bool:
        """A number that was rounded to a dtype is no other number."""
        if isinstance(self.a.value, float) and isinstance(self.b.value, float):
            return not math.isclose(self.a.value, self.b.value, rel_tol=max(2 * roundoff, _SINGLE, self.a.slack))
        return self.a.value != self.b.value

    @property
    def change(self) -> Change:
        return Change(self.name, _rounded(self.a.value), _rounded(self.b.value))

    @property
    def sentence(self) -> str:
        a, b = (attribute(self.name, value) for value in (self.change.a, self.change.b))
        return f"{self.a.subject} is {a} in A{',' * isinstance(self.a.value, str)} and {b} in B."


def _rounded(value: object) -> object:
    return float(f"{value:.7g}") if isinstance(value, float) else value
