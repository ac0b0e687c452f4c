"""Reads the ops around an event as arithmetic, in words that are the same for every framework."""

import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from opscope.analysis.diff.events import MASK, Array, Events
from opscope.recording.vocabulary import Kind

_MOST_VISITED = 200
_FIRST_OPERAND, _SECOND_OPERAND = ("x", "x1", "input", "self"), ("y", "x2", "other", "exponent", "scalar", "min")
_AXES = ("dim", "axes", "axis", "dimension", "reduction_indices")
_DECORATION = re.compile(r"^(native|safe|reduce|mkldnn|cudnn)_|v\d$|_")
_SYNONYMS = {
    "swish": "silu", "logistic": "sigmoid", "realdiv": "div", "truedivide": "div", "multiply": "mul", "biasadd": "add",
    "subtract": "sub", "power": "pow", "integerpow": "pow", "amax": "max", "amin": "min", "absolute": "abs",
    "maskedfill": "where", "select": "where", "selectn": "where", "varmean": "var", "stdmean": "std",
    "linalgvectornorm": "norm",
}  # fmt: skip


def _canonical(name: str) -> str:
    name = _DECORATION.sub("", name.lower())
    return _SYNONYMS.get(name, name)


class Expressions:
    """A *number* is a tensor with one value throughout that owes nothing to the data. The others are *operands*."""

    def __init__(self, events: Events) -> None:
        self.events = events

    def name(self, event: int) -> str:
        """Of the function that the program called."""
        return _canonical(self.events.facts(event).family)

    def primitive(self, event: int) -> str:
        """Of the op itself. JAX names each op for the function that it is a part of."""
        return _canonical(self.events.facts(event).kernel) if self.events.facts(event).is_part else self.name(event)

    def kind(self, event: int) -> str:
        kind = self.events.facts(event).kind
        if kind in (Kind.SOFTMAX, Kind.NORM, Kind.VARIANCE) and self.primitive(event) in (Kind.SUB, Kind.SQRT):
            return self.primitive(event)  # JAX gives one part the kind of its whole function
        return kind

    def operands(self, event: int) -> list[int]:
        inputs = dict.fromkeys(self.events.inputs(event))
        return [source for source in inputs if self.events.roundoff[source] and not self._is_number[source]]

    def sources(self, event: int) -> list[int]:
        return [self.moves_behind(operand)[-1] for operand in self.operands(event)]

    def moves_behind(self, event: int) -> list[int]:
        """It, and what it shows, back to the op that computed those elements."""
        chain = [event]
        while len(chain) < _MOST_VISITED and self.events.facts(chain[-1]).only_moves:
            if len(operands := self.operands(chain[-1])) != 1:
                break
            chain += operands
        return chain

    def users(self, event: int) -> list[int]:
        """The ops of its pass that compute a float from it, or from a view of it."""
        events, found, waiting = self.events, set[int](), [event]
        trains = events.facts(event).trains
        for shown in waiting:
            for reader in dict.fromkeys(events.readers(shown)[:_MOST_VISITED].tolist()):
                facts = events.facts(reader)
                if facts.trains != trains or not facts.roundoff or (facts.slot and not facts.only_moves):
                    continue
                if not facts.only_moves:
                    found.add(reader)
                elif len(waiting) < _MOST_VISITED:
                    waiting.append(reader)
        return sorted(found)

    def between(self, first: int, last: int) -> set[int]:
        """The ops that lead from `first` to `last`, with `last` if there are any."""
        behind, waiting = set[int](), [last]
        while waiting and len(behind) < _MOST_VISITED:
            if (event := waiting.pop()) > first and event not in behind:
                behind.add(event)
                waiting += self.events.inputs(event)
        found = {first}
        for event in sorted(behind):
            if not found.isdisjoint(self.events.inputs(event)):
                found.add(event)
        return found - {first}

    def read_by(self, ops: Iterable[int]) -> list[int]:
        """The operands that come into these ops from outside."""
        ops = sorted(ops)
        computing = [op for op in ops if not self.events.facts(op).only_moves] or ops
        inside = set(computing)
        found = {self.moves_behind(own)[-1]: own for op in computing for own in self.operands(op)}
        return [operand for source, operand in found.items() if source not in inside]

    def number(self, event: int, *, second: bool = False) -> float | None:
        """The one that it was given, as an argument or a tensor. With `second`, not one that stands first."""
        attributes = self.events.attributes(event)
        for name in _SECOND_OPERAND if second else _SECOND_OPERAND + _FIRST_OPERAND:
            if isinstance(value := attributes.get(name), int | float):
                return float(value)
        inputs = self.events.inputs(event)[second:]
        return next((float(self.events.min[source]) for source in inputs if self._is_number[source]), None)

    def factor(self, event: int) -> float | None:
        """What it multiplies its one operand by."""
        kind = self.kind(event)
        if kind not in (Kind.MUL, Kind.DIV) or len(self.operands(event)) != 1:
            return None
        number = self.number(event, second=kind == Kind.DIV)
        return None if not number else number if kind == Kind.MUL else 1 / number

    def addend(self, event: int) -> float | None:
        """What it adds to its one operand."""
        return self.number(event) if self.kind(event) == Kind.ADD and len(self.operands(event)) == 1 else None

    def axes(self, event: int) -> list[int] | None:
        """Those that it works along, counted from the end."""
        events = self.events
        given = [value for name, value in events.attributes(event).items() if name in _AXES]
        constants = [source for source in events.inputs(event)[1:] if events.facts(source).op == "Const"]
        given += [events.attributes(source).get("value") for source in constants if not events.roundoff[source]]
        if not (given and (operands := self.operands(event))):
            return None
        axes, rank = given[0] if isinstance(given[0], list) else given[:1], len(events.dimensions(operands[0]))
        return sorted(axis % rank - rank for axis in axes) if rank and all(type(at) is int for at in axes) else None

    @cached_property
    def _is_number(self) -> Array:
        events = self.events
        is_float = events.roundoff > 0
        varies = (events.min < events.max) | (events.is_masked & (events.max > MASK))  # a mask of 0 and -inf
        from_data = events.spread(is_float & varies, is_float[events.reader])
        return np.asarray(~from_data & ~varies)
