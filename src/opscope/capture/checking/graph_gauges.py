"""Chooses the values that a compiled graph must hand out for the gauges, and reads them after a call."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from opscope.capture.checking.gauges import Array, Gauges, gauge_for
from opscope.capture.sites import Site
from opscope.recording.vocabulary import LOW_PRECISION, Gauge, Kind, Phase

_LARGEST_DIVISOR = 2**16
_MOST_OPS_FROM_STATE = 4


class Node(Protocol):
    @property
    def site(self) -> Site: ...
    @property
    def inputs(self) -> Sequence[int]: ...
    @property
    def shape(self) -> tuple[int, ...] | None: ...


class _Gauged(NamedTuple):
    gauge: Gauge
    position: int
    sources: list[int]  # the positions of the array and the others, as `Gauges.read` takes them


class GraphGauges:
    def __init__(self, gauges: Gauges, nodes: Sequence[Node], can_hand_out: Callable[[int], bool]) -> None:
        self._gauges, self._nodes = gauges, nodes
        self._gauged = [
            own
            for position in range(len(nodes))
            for own in self._gauges_of(position)
            if can_hand_out(position) and all(map(can_hand_out, own.sources))
        ]
        self.needed = frozenset(source for own in self._gauged for source in own.sources)
        # Of the others, the first rows are enough.
        self.needed_whole = frozenset(
            own.sources[0] for own in self._gauged if own.gauge in (Gauge.DIVISOR, Gauge.INPUT)
        )

    def read(self, first_seq: int, fetch: Callable[[int], Array | None]) -> None:
        """`fetch` gives the value at a position, or None if its branch was not taken."""
        for gauge, position, sources in self._gauged:
            node = self._nodes[position]
            if self._gauges.is_due(node.site, gauge, node.shape) and (array := fetch(sources[0])) is not None:
                numbers = [value for _, value in node.site.attributes if type(value) in (int, float)]
                others = [own for own in map(fetch, sources[1:]) if own is not None]
                self._gauges.read(gauge, first_seq + position, node.site, array, [*others, *numbers])

    def _gauges_of(self, position: int) -> Iterator[_Gauged]:
        node, nodes = self._nodes[position], self._nodes
        place, dtype, inputs = node.site.place, node.site.dtype or "", self._inputs(position)
        keys = [at for at in inputs if (nodes[at].site.dtype or "").startswith("key")]
        gauge, kind = gauge_for(place, node.site.dtype, takes_key=bool(keys)), place.type.kind
        if gauge is Gauge.DRAW:
            yield _Gauged(gauge, position, keys[:1] or [position])
        elif gauge is Gauge.FLAT:
            yield _Gauged(gauge, position, [position, *(at for at in inputs if nodes[at].shape == ())])
        elif gauge is Gauge.ROUNDING and (terms := self._increments(position)) is not None:
            yield _Gauged(gauge, position, [position, *terms])
        elif kind is Kind.CAST and dtype in LOW_PRECISION and place.phase is not Phase.BACKWARD:
            # State in low precision that is widened, added to and rounded again.
            sums = [at for at in inputs if nodes[at].site.place.type.kind in (Kind.ADD, Kind.SUB)]
            if sums and (terms := self._increments(sums[0], dtype)):
                yield _Gauged(Gauge.ROUNDING, position, [position, *terms])
        elif kind is Kind.INPUT and "float" in dtype:
            yield _Gauged(Gauge.INPUT, position, [position])
        elif place.phase is Phase.FORWARD and "float" in dtype and "softmax" not in place.type.op:
            divides_a_literal = kind is Kind.DIV and "x" in dict(node.site.attributes)
            is_inverse = divides_a_literal or kind in (Kind.RSQRT, Kind.RECIPROCAL)
            divisors = inputs if is_inverse else inputs[1:] if kind is Kind.DIV else []
            for at in divisors[:1]:
                if nodes[at].inputs and math.prod(nodes[at].shape or ()) <= _LARGEST_DIVISOR:
                    yield _Gauged(Gauge.DIVISOR, position, [at])

    def _inputs(self, position: int) -> list[int]:
        return [at for at in self._nodes[position].inputs if 0 <= at < position]

    def _increments(self, position: int, dtype: str | None = None) -> list[int] | None:
        """The other terms of a sum, if one is an argument of the call in low precision, and so may be state."""
        node, inputs = self._nodes[position], self._inputs(position)
        if node.site.place.type.kernel.startswith("Assign"):
            return inputs[-1:]
        states = [at for at in inputs if self._is_argument(at, node.shape, dtype or node.site.dtype)]
        return [at for at in inputs if at != states[0]] if states else None

    def _is_argument(self, position: int, shape: tuple[int, ...] | None, dtype: str | None) -> bool:
        """Perhaps cast, or scaled as an average is."""
        for _ in range(_MOST_OPS_FROM_STATE):
            node = self._nodes[position]
            if node.shape != shape or node.site.place.type.kind not in (Kind.VIEW, Kind.CAST, Kind.MUL):
                return False
            if any(at < 0 for at in node.inputs) or node.site.place.type.kernel == "carry":
                return node.site.dtype == dtype
            if not (alike := [at for at in self._inputs(position) if self._nodes[at].shape == shape]):
                return False
            position = alike[-1]
        return False
