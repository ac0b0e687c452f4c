"""Follows the examples of a batch through a pass: which elements of each value belong to which example."""

import math
from collections import Counter
from typing import NamedTuple

from opscope.analysis.axes import REDUCING, REORDERING, RESHAPES, TRANSPOSES, axis_after, dimensions_of
from opscope.analysis.training.passes import Pass
from opscope.analysis.training.values import BROADCASTS, Value, in_order
from opscope.recording.vocabulary import Kind

_MOST_LENGTHS = 3
_TILING = ("repeat", "tile", "cat", "concat", "concatenate")
_SELECTING = ("select", "slice", "stridedslice", "unbind", "unpack")

Shape = tuple[int, ...]


class Placement(NamedTuple):
    """In row-major order, element i belongs to example `i // stride % length`. With no stride, the examples are mixed.

    In the op `reshape` the examples lost an axis of their own. With `has_impostor`, it made another of their length.
    """

    stride: int | None
    reshape: Value | None = None
    has_impostor: bool = False
    is_guess: bool = False  # their axis was chosen among two of its length, or was lost and taken up again by that


def batch_lengths(one: Pass) -> list[int]:
    """The likeliest first."""
    data = (value for value in one.cone if one.is_data(value) and value.shape and value.shape[0] > 1)
    read = (value for value in data if any(user in one.from_weights for user in value.users))
    return [
        length
        for length, _ in Counter((value.shape or ())[0] for value in in_order(read)[::-1]).most_common(_MOST_LENGTHS)
    ]


class Placements:
    def __init__(self, one: Pass, length: int) -> None:
        self.length, self._pass = length, one
        self.of: dict[Value, Placement] = {}
        self._reduced: set[Value] = set()
        for value in in_order(one.cone):
            inputs = one.inputs_of(value)
            if found := self._joined(value, [self.through(value, at) for at in range(len(inputs))]) or self._seed(
                value
            ):
                self.of[value] = found

    def axis(self, value: Value) -> tuple[int, int] | None:
        """The axis that holds the examples, and how many indices along it each has in a row."""
        stride = self.of[value].stride if value in self.of else None
        return None if stride is None or value.shape is None else _axis_of(stride, self.length, value.shape)

    def own_axis(self, value: Value) -> int | None:
        found = self.axis(value)
        return found[0] if found and (value.shape or ())[found[0]] == self.length else None

    def through(self, value: Value, at: int) -> Placement | None:
        """Where the examples of one input lie in the result."""
        given, after = value.inputs[at], value.shape
        if (was := self.of.get(given)) is None or (before := given.shape) is None or not after or not math.prod(after):
            return None
        if was.stride is None:
            return was if any(not length % self.length for length in after) else None
        if math.prod(before) == math.prod(after) and self._keeps_order(value, before, after):
            return self._reshaped(value, was, before, after)
        if (found := self.axis(given)) is None:
            works_on_rows = value.kind == Kind.MATMUL and before[:-1] == after[:-1] and not was.stride % before[-1]
            return was._replace(stride=was.stride // before[-1] * after[-1]) if works_on_rows else _mixed(value, was)
        axis, inner = found
        if (moved := self._moved(value, at, axis, before, after)) is not None:
            return was._replace(stride=inner * math.prod(after[moved + 1 :]))
        if value.kind in (*REDUCING, Kind.MATMUL) or value.primitive in _SELECTING:
            self._reduced.add(value)
            return _mixed(value, was)
        return None

    def _keeps_order(self, value: Value, before: Shape, after: Shape) -> bool:
        if value.primitive in RESHAPES or value.primitive in BROADCASTS:
            return True
        return before == after and (
            value.is_pointwise or (value.kind == Kind.VIEW and value.primitive not in TRANSPOSES)
        )

    def _reshaped(self, value: Value, was: Placement, before: Shape, after: Shape) -> Placement:
        old, new = _axes(before), _axes(after)
        if (was.stride, self.length) in new:
            return was._replace(reshape=None, has_impostor=False)
        if old == new or was.has_impostor:
            return was
        return was._replace(reshape=value, has_impostor=any(length == self.length for _, length in new))

    def _moved(self, value: Value, at: int, axis: int, before: Shape, after: Shape) -> int | None:
        if (
            value.is_pointwise
            and after[-len(before) :][axis : axis + 1] == (before[axis],)
            and len(after) >= len(before)
        ):
            return axis + len(after) - len(before)
        if value.is_pointwise and after[: len(before)] == before:
            return axis  # a function such as `one_hot`, which goes by its last op
        if value.op.is_recurrent:  # its sequence keeps the axes, and its last state ends in the batch's and its own
            if not value.op.slot and len(before) == len(after) == 3:
                return axis
            return len(after) - 2 if (at, axis) == (0, 1) and after[-2:-1] == (self.length,) else None
        if value.primitive in _TILING and len(before) == len(after):
            return None if after[axis] % before[axis] else axis
        moved = axis_after(value, at, axis, before, after, dimensions_of(value, len(before)))
        if moved is None or not 0 <= moved < len(after) or after[moved] != before[axis]:
            return None
        is_ambiguous = max(before.count(before[axis]), after.count(before[axis])) > 1
        is_told = (
            value.primitive in (*TRANSPOSES, *BROADCASTS, "stack", "pack") or "dimension_numbers" in value.attributes
        )
        return moved if not is_ambiguous or is_told or (moved == axis and value.primitive != "einsum") else None

    def _joined(self, value: Value, placements: list[Placement | None]) -> Placement | None:
        """An input that is broadcast, such as a bias, has no say against one that is not. Nor has noise."""
        known = [(own, given) for own, given in zip(placements, value.inputs, strict=False) if own]
        known = [pair for pair in known if not (pair[1].is_drawn and pair[1].op.is_float)] or known
        whole = [own for own, given in known if (given.shape or ())[:1] == (value.shape or ())[:1]]
        alike = whole or [own for own, _ in known]
        if len({own.stride for own in alike}) <= 1 or value.kind == Kind.MATMUL:
            return (
                min(alike, key=lambda own: (own.reshape is None, own.is_guess))
                if value.is_pointwise and alike
                else next(iter(alike), None)
            )
        astray = next((own for own in alike if own.has_impostor), None)
        return astray._replace(stride=None) if astray and value.is_pointwise else None

    def _seed(self, value: Value) -> Placement | None:
        shape, one = value.shape or (), self._pass
        if value.primitive in BROADCASTS and not value.inputs:  # filled with a number, as JAX does that
            return None
        is_reduced = value in self._reduced or (
            one.inputs_of(value) and all(own in self._reduced for own in value.inputs)
        )
        if is_reduced:
            self._reduced.add(value)
        leading = shape[: 2 if len(shape) > 2 or not value.op.is_float else 1]
        if not is_reduced and one.is_data(value) and not one.inputs_of(value) and shape[:2] == (self.length,) * 2:
            return Placement(math.prod(shape[1:]), is_guess=True)  # by custom the examples come first
        if is_reduced or leading.count(self.length) != 1 or not (one.is_data(value) or value.is_activation):
            return None
        if shape[:2].count(self.length) > 1 and (len(shape) > 2 or not one.is_data(value)):
            return None
        is_picked = any(word in value.primitive for word in REORDERING)
        if value.is_activation and is_picked:
            return None
        return Placement(math.prod(shape[leading.index(self.length) + 1 :]), is_guess=not one.is_data(value))


def _mixed(value: Value, was: Placement) -> Placement | None:
    is_picked = any(word in value.primitive for word in REORDERING)
    return was._replace(stride=None) if was.has_impostor and not is_picked else None


def _axes(shape: Shape) -> set[tuple[int, int]]:
    """The stride and the length of each."""
    return {(math.prod(shape[axis + 1 :]), length) for axis, length in enumerate(shape) if length > 1}


def _axis_of(stride: int, length: int, shape: Shape) -> tuple[int, int] | None:
    for axis in range(len(shape)):
        tail = math.prod(shape[axis + 1 :])
        if tail and stride and not stride % tail and not tail * shape[axis] % (stride * length):
            return axis, stride // tail
    return None
