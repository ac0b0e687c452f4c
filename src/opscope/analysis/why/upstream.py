"""The recorded tensors before a birth, as a graph to walk back through, with the batch and the state among them."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray

from opscope.analysis.catalog import Catalog, among
from opscope.analysis.dtypes import LIMITS
from opscope.recording.arrays import decode
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind, Phase, primitive_of

_WINDOW = 2048  # events that one query fetches
_COLUMNS = "seq, site, step, inputs, shape, finite, nan, pos_inf, neg_inf, min, max, attributes"
_DEPTH = 24
_MOST_STEPS_BACK = 64  # from a gradient op to its forward op
_CARRYING = (Kind.VIEW, Kind.MOVE, Kind.CAST)
# What the frameworks call a Python number that stands for the first operand, or for the second.
_FIRST, _SECOND = ("input", "x", "x1", "a", "base"), ("other", "y", "x2", "b", "exponent", "scalar", "scalars")
_FILLS = ("value", "fill_value", "x", "s")

Bounds = tuple[float, float]


class Upstream:
    """`births` are the flows whose scenes name the batch and the state."""

    def __init__(self, catalog: Catalog, births: Iterable[int]) -> None:
        self.catalog, self._births = catalog, among("flow", births)
        self._windows: dict[int, dict[int, Tensor]] = {}

    @functools.cached_property
    def members(self) -> dict[int, Row]:
        """By seq. Where a loader's tensor is an argument of the model too, the loader knows more."""
        return {row["seq"]: row for row in self.scene("batches", "batch IS NOT NULL, flow")}

    @functools.cached_property
    def states(self) -> dict[int, Row]:
        return {row["seq"]: row for row in self.scene("states", "flow")}

    @functools.cached_property
    def model_state(self) -> set[int]:
        """The other named tensors are only variables of the script."""
        return {seq for seq, row in self.states.items() if row["role"] != "variable"}

    @functools.cached_property
    def _in_loops(self) -> dict[int, Row]:
        """An event in a compiled loop describes one iteration, which need not be the birth's. These do."""
        rows = self.scene("iterations", "flow DESC")
        return {row["seq"]: row | {"finite": not (row["nan"] or row["pos_inf"] or row["neg_inf"])} for row in rows}

    def scene(self, table: str, order: str) -> list[Row]:
        return (
            self.catalog.select(table, f"{self._births} ORDER BY {order}") if self.catalog.part.has_rows(table) else []
        )

    def tensor(self, seq: int | None) -> "Tensor | None":
        """None if its event was dropped, or was never written."""
        if seq is None:
            return None
        if (window := seq // _WINDOW) not in self._windows:
            where = f"seq BETWEEN {window * _WINDOW} AND {(window + 1) * _WINDOW - 1}"
            events = self.catalog.select("events", where, columns=_COLUMNS)
            self.catalog.load("sites", (event["site"] for event in events))
            self._windows[window] = {
                event["seq"]: Tensor(self, event | self._in_loops.get(event["seq"], {})) for event in events
            }
        return self._windows[window].get(seq)

    def forward_of(self, gradient: "Tensor") -> "Tensor | None":
        """The latest result of the op whose gradient this is a part of."""
        if (site := gradient.site["forward_site"]) is None:
            return None
        (found,) = self.catalog.select(
            "events",
            "site = ? AND seq < ? AND step >= ?",
            site,
            gradient.seq,
            gradient.event["step"] - _MOST_STEPS_BACK,
            columns="max(seq) AS seq",
        )
        return self.tensor(found["seq"])

    def values(self, member: Row) -> NDArray[Any] | None:
        kept = self.catalog.select("tensors", "seq = ? AND data IS NOT NULL", member["seq"])
        return decode(kept[0]["dtype"], kept[0]["shape"], kept[0]["data"]) if kept else None


class Tensor:
    """One event, with its op."""

    def __init__(self, upstream: Upstream, event: Row) -> None:
        self.upstream, self.event = upstream, event
        self.seq: int = event["seq"]
        self.shape: list[int] | None = event["shape"]

    @functools.cached_property
    def site(self) -> Row:
        return self.upstream.catalog.row("sites", self.event["site"])

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        return self.upstream.catalog.attributes(self.event)

    @property
    def kind(self) -> str:
        """JAX copies a Python number to fill, and gives the op at which softmax or a norm fails that one's kind."""
        if self.site["kind"] in _CARRYING and not self.input_seqs and self.number("x") is not None:
            return Kind.FILL
        return self.primitive if self.primitive in (Kind.SUB, Kind.SQRT) else str(self.site["kind"])

    @property
    def dtype(self) -> str:
        return str(self.site["dtype"])

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)

    @property
    def is_gradient(self) -> bool:
        return bool(self.site["phase"] == Phase.BACKWARD)

    @property
    def label(self) -> str:
        """What to call its op."""
        if (forward := self.site["forward_site"]) is None:
            return str(self.site["op"])
        return f"the gradient of {self.upstream.catalog.row('sites', forward)['op']}"

    @functools.cached_property
    def primitive(self) -> str:
        return primitive_of(self.site["kernel"] or self.site["op"])

    @property
    def input_seqs(self) -> list[int]:
        return [seq for seq in self.event["inputs"] or () if seq is not None and seq < self.seq]

    @functools.cached_property
    def inputs(self) -> list["Tensor"]:
        return [found for seq in self.input_seqs[:1024] if (found := self.upstream.tensor(seq))]

    @property
    def carries(self) -> bool:
        """Whether it only moves elements, or changes their type."""
        return self.kind in _CARRYING and not self.is_from_last_iteration

    @functools.cached_property
    def is_from_last_iteration(self) -> bool:
        """Whether a compiled loop has carried it round, so that its input only gives what it began as."""
        if not self.event.get("iteration") or self.kind != Kind.VIEW or not self.inputs:
            return False
        start = self.inputs[0]
        return start.event.get("iteration") is None and (bool(self.next_value) or start.bounds != self.range)

    @property
    def next_value(self) -> "Tensor | None":
        """The op further on in the loop's body that gives what is carried round."""
        later = [seq for seq in self.event["inputs"] or () if seq is not None and seq > self.seq]
        return self.upstream.tensor(later[0]) if later else None

    @functools.cached_property
    def sources(self) -> list["Tensor"]:
        """The inputs that give its values, without those that only say which or how: indices, masks and shapes."""
        if self.kind == Kind.CAST:
            return self.inputs
        if self.dtype in LIMITS:
            return [own for own in self.inputs if own.dtype in LIMITS or own.site["dtype"] is None]
        alike = [own for own in self.inputs if own.dtype == self.dtype]
        is_joining = any(word in self.primitive for word in ("cat", "stack", "pack", "assembled"))
        return alike if is_joining or not self.carries else alike[:1]

    @property
    def range(self) -> Bounds | None:
        """Of its finite elements, if it was measured."""
        low, high = self.event["min"], self.event["max"]
        return None if low is None or high is None else (low, high)

    @functools.cached_property
    def bounds(self) -> Bounds | None:
        """Its range, or else one that encloses it."""
        found, pending = list[Bounds](), [self]
        for _ in range(64 * _DEPTH):
            if not pending:
                return (min(low for low, _ in found), max(high for _, high in found)) if found else None
            own = pending.pop()
            if known := own.range or (None if own.fill is None else (own.fill, own.fill)):
                found.append(known)
            elif own.carries and own.sources:
                pending += own.sources
            elif own.dtype == "bool":
                found.append((0.0, 1.0))
            else:
                break
        return None

    @property
    def magnitude(self) -> float:
        return max(map(abs, self.bounds or (0.0,)))

    @property
    def peak(self) -> float:
        """Its element of the largest magnitude."""
        return max(self.bounds or (0.0,), key=abs)

    @property
    def fill(self) -> float | None:
        """The number that it is filled with, if its op takes none from a tensor."""
        if self.kind != Kind.FILL:
            return None
        if self.range and self.range[0] == self.range[1]:
            return self.range[0]
        return 0.0 if "zero" in self.primitive else 1.0 if "ones" in self.primitive else self.number(*_FILLS)

    @property
    def constant(self) -> float | None:
        """Its one value, if it is no more than a number of the program's."""
        *_, root = path = list(self.carried_from())
        if any(own.seq in self.upstream.model_state for own in path):
            return None
        if root.kind == Kind.INPUT and root.shape == [] and root.range:
            return root.range[0]
        return root.fill if root.size == 1 or root.site["kind"] != Kind.FILL else None

    @property
    def root(self) -> "Tensor":
        """What it is only a view or a copy of."""
        return [*self.carried_from()][-1]

    def carried_from(self) -> Iterator["Tensor"]:
        own = self
        for _ in range(_DEPTH):
            yield own
            if not (own.carries and len(own.sources) == 1):
                return
            own = own.sources[0]

    def number(self, *names: str) -> float | None:
        """The first of these arguments that the op was given as a Python number."""
        for given in (self.attributes[name] for name in names if name in self.attributes):
            slot = self.site["slot"] or 0
            given = (
                given[slot] if isinstance(given, list) and len(given) > slot and "foreach" in self.site["op"] else given
            )
            if isinstance(given, int | float) or given in ("Infinity", "-Infinity"):
                return float(given)
        return None

    @functools.cached_property
    def operands(self) -> list["Tensor | float"]:
        """Of arithmetic, in their order. A constant is its number."""
        tensors = [own if (constant := own.constant) is None else constant for own in self.inputs]
        found = [own for own in (self.number(*_FIRST), *tensors, self.number(*_SECOND)) if own is not None]
        return found[::-1] if self.primitive == "rsub" else found
