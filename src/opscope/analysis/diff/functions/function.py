"""A function that was recognised among the ops of one run, and how two such differ."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from opscope.analysis.diff.results import Change
from opscope.analysis.wording import attribute


class Option(NamedTuple):
    """It reads as "`subject` is `value`", and `event` is the op that sets it."""

    subject: str
    value: object
    event: int
    is_estimate: bool = False  # it is inferred from the result, so a wrong operand could change it too


@dataclass(frozen=True)
class Function:
    """`ops` are those that it consists of, and `key` is the one that stands for it."""

    name: str
    key: int
    ops: frozenset[int]
    result: int
    operands: list[int]
    options: dict[str, Option] = field(default_factory=dict)


class Difference(NamedTuple):
    name: str
    a: Option
    b: Option

    @property
    def change(self) -> Change:
        return Change(self.name, _rounded(self.a.value), _rounded(self.b.value))

    @property
    def sentence(self) -> str:
        a, b = (attribute(self.name, value) for value in (self.change.a, self.change.b))
        return f"{self.a.subject} is {a} in A{',' * isinstance(self.a.value, str)} and {b} in B."


def differences(a: Function, b: Function, roundoff: float, *, estimates: bool = False) -> list[Difference]:
    """The options that both are known to have, with other values. A number rounded to a dtype is no other number."""
    both = [Difference(name, option, b.options[name]) for name, option in a.options.items() if name in b.options]
    return [
        each
        for each in both
        if (each.a.is_estimate or each.b.is_estimate) == estimates
        and not _is_close(each.a.value, each.b.value, roundoff)
    ]


def _is_close(one: object, other: object, roundoff: float) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=4 * max(roundoff, 2**-24))
    return one == other


def _rounded(value: object) -> object:
    return float(f"{value:.7g}") if isinstance(value, float) else value
