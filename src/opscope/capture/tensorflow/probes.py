"""Reads a call's vector of probes: which bodies ran, the shapes that can vary, and which sums are bad."""

import functools
import itertools
import math

import numpy as np

from opscope.capture.arrays.calls import Shape
from opscope.capture.arrays.values import Array
from opscope.capture.tensorflow.covering_probes import stays_finite
from opscope.capture.tensorflow.plan import Plan, Value, Variable, last_writes

_MOST_REMEMBERED = 256
_MOST_HEALTHS = 8


class Probes:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._bodies = plan, list(plan.top.walk())
        self._counters = [body.cells.start for body in self._bodies]
        self._pass_counters = [body.cells.start for body in plan.passes]
        self._sized = [value for value in plan.values if value.size_cell is not None]
        self._sizes = np.array([value.size_cell for value in self._sized], int)
        self.summed = [value for value in plan.values if value.cell is not None]
        self._ran = functools.lru_cache(_MOST_REMEMBERED)(self._find_ran)
        self._last_writes = functools.lru_cache(_MOST_REMEMBERED)(self._find_last_writes)
        self._shapes = functools.lru_cache(_MOST_REMEMBERED)(self._find_shapes)
        self._health = functools.lru_cache(_MOST_HEALTHS)(self._find_health)

    def ran(self, probes: Array) -> list[bool] | None:
        return self._ran(self._path(probes))

    def last_writes(self, probes: Array) -> dict[Variable, Value]:
        """The last write to each variable, among the branches that were taken."""
        return self._last_writes(self._path(probes))

    def shapes(self, probes: Array) -> list[Shape] | None:
        return self._shapes(probes[self._sizes].tobytes()) if self._sized else None

    def passes(self, probes: Array) -> int:
        return max(1, int(sum(map(probes.item, self._pass_counters))))

    def skipped_gradient(self, probes: Array) -> bool:
        return bool(self._pass_counters) and not any(map(probes.item, self._pass_counters))

    def op_count(self, probes: Array) -> int:
        """How many ops a replay would run."""
        return sum(len(body.ops) * (1 if body.reports else int(probes[body.cells.start])) for body in self._bodies)

    def bad(self, probes: Array) -> list[Value]:
        is_bad = ~np.isfinite(probes)
        return [value for value in self.summed if is_bad[value.cell]]

    def health(self, probes: Array) -> list[bool | None]:
        """By position, without a replay. A finite sum proves its elements finite, and a bad one proves nothing."""
        return self._health(np.isfinite(probes).tobytes())

    def _path(self, probes: Array) -> bytes:
        """Which bodies ran."""
        return bytes(map(bool, map(probes.item, self._counters)))

    def _find_health(self, is_finite: bytes) -> list[bool | None]:
        health = list(self._plan.graph.all_finite)
        for value in (value for value in self._plan.values if value.is_float):
            cell = (value.covering_probe or value).cell
            health[value.position] = health[value.position] and ((cell is not None and is_finite[cell] > 0) or None)
        for op in (op for body in self._bodies for op in body.ops if stays_finite(op)):
            if all(given and health[given.position] for given in op.inputs):
                for value in op.outputs:
                    health[value.position] = self._plan.graph.all_finite[value.position]
        return health

    def _find_ran(self, counters: bytes) -> list[bool] | None:
        if all(counters):
            return None
        ran = [True] * len(self._plan.values)
        for body in (body for body, has_run in zip(self._bodies, counters, strict=True) if not has_run):
            conditions = (own for op in body.ops for inner in op.bodies if inner.is_condition for own in inner.walk())
            for position in (position for own in (body, *conditions) for position in own.positions):
                ran[position] = False
        return ran

    def _find_last_writes(self, counters: bytes) -> dict[Variable, Value]:
        return last_writes(itertools.compress(self._bodies, counters))

    def _find_shapes(self, sizes: bytes) -> list[Shape]:
        shapes: list[Shape] = [None] * len(self._plan.values)
        for value, size in zip(self._sized, np.frombuffer(sizes, np.float32).tolist(), strict=True):
            length = round(size / math.prod(filter(None, value.shape or ())))
            shapes[value.position] = tuple(own or length for own in value.shape or ())
        return shapes
