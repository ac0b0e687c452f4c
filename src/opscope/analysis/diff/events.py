"""The events of two processes as columns: those of run A, then those of run B. An event is its position in them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.catalog import Catalog
from opscope.analysis.diff.sites import SiteFacts, Sites, read_sites
from opscope.analysis.results import Excerpt
from opscope.analysis.wording import op_and_line
from opscope.recording.attributes import attributes_of
from opscope.recording.phrases import place
from opscope.recording.reader import Row
from opscope.recording.records import Site
from opscope.recording.sketch import SKETCH_SIZE
from opscope.recording.vocabulary import Kind

Array = NDArray[Any]

NONE = -1
_BLOCK = 2**16
# A mask is at least this far below zero, and a sure one as far as no score ever is.
MASK, SURE_MASK = -1e4, -1e9

# Null is NONE in a column of whole numbers, and NaN in one of floats.
_VALUES = {
    "shape": "(hash(shape) >> 1)::BIGINT",
    "size": "CASE WHEN len(shape) = 0 THEN 1 ELSE least(coalesce(list_product(shape), -1), 4e18) END::BIGINT",
    "fingerprint": "coalesce(fingerprint, -1)",
    **{name: f"coalesce({name}::FLOAT, 'NaN')" for name in ("nan", "pos_inf", "neg_inf")},
    **{name: f"coalesce({name}, 'NaN')" for name in ("min", "max", "mean", "norm")},
    **{f"sketch{at}": f"coalesce(sketch[{at + 1}], 'NaN')" for at in range(SKETCH_SIZE)},
}
_COLUMNS = {"seq": "seq", "step": "coalesce(step, 0)", "site": "site", "in_loop": "iteration IS NOT NULL", **_VALUES}


class Events:
    """An edge goes from `source[k]` to the later `reader[k]`. Edges are in the order of their readers and arguments."""

    def __init__(self, a: Catalog, b: Catalog, steps: range) -> None:
        self.catalogs, self.sites = (a, b), Sites()
        self._where = [f"{catalog.own} AND step >= {steps.start} AND step < {steps.stop}" for catalog in (a, b)]
        self._attributes: dict[tuple[int, int], dict[int, str]] = {}
        first = self._read(0, 0)
        self.count_a = len(first["seq"])
        second = self._read(1, self.count_a)
        columns = {name: np.concatenate([first.pop(name), second.pop(name)]) for name in list(first)}
        self.source, self.reader = columns["source"], columns["reader"]
        self.seq, self.step, self.site = columns["seq"], columns["step"], columns["site"]
        self.in_loop, self.lacks_input = columns["in_loop"], columns["lacks_input"]
        self.shape, self.size, self.fingerprint = columns["shape"], columns["size"], columns["fingerprint"]
        self.min, self.max, self.mean, self.norm = (columns[name] for name in ("min", "max", "mean", "norm"))
        self.non_finite = [columns[name] for name in ("nan", "pos_inf", "neg_inf")]
        self.sketch = [columns[f"sketch{at}"] for at in range(SKETCH_SIZE)]
        self.count = len(self.seq)
        self._first_edge = np.concatenate([[0], np.cumsum(np.bincount(self.reader, minlength=self.count))])
        self.has_input = np.diff(self._first_edge) > 0
        self.has_reader = np.bincount(self.source, minlength=self.count) > 0
        self.in_b = np.arange(self.count) >= self.count_a
        self.is_read_out = self.are(lambda site: site.kind == Kind.READ and site.dtype is None) & self.has_input
        # A read-out has no result, so it stands for the value that it reads.
        read_outs = np.flatnonzero(self.is_read_out)
        for name in _VALUES:
            columns[name][read_outs] = columns[name][self.first_input(read_outs)]
        self.is_measured = (self.fingerprint != NONE) | ~np.isnan(self.min) | (sum(self.non_finite) > 0)
        self.is_measured &= ~self._are_raw_bytes()
        self.roundoff = self.sites.column(lambda site: site.roundoff, float)[self.site]

    def are(self, test: Callable[[SiteFacts], object]) -> Array:
        return np.take(self.sites.column(lambda site: bool(test(site))), self.site)

    def facts(self, event: int) -> SiteFacts:
        return self.sites[int(self.site[event])]

    def inputs(self, event: int) -> list[int]:
        return list(self.source[self._first_edge[event] : self._first_edge[event + 1]].tolist())

    def first_input(self, events: Array) -> Array:
        """Of events that have one."""
        return np.take(self.source, self._first_edge[events])

    def readers(self, event: int) -> Array:
        order, sources = self._by_source
        return np.take(self.reader, order[np.searchsorted(sources, event) : np.searchsorted(sources, event, "right")])

    def catalog(self, event: int) -> Catalog:
        return self.catalogs[bool(event >= self.count_a)]

    def record(self, event: int) -> Site:
        row = {"site": self.facts(event).id, "step": int(self.step[event]), "seq": int(self.seq[event])}
        return self.catalog(event).site(row)

    def attributes(self, event: int) -> dict[str, Any]:
        seq = int(self.seq[event])
        own = self._own_attributes(int(self.in_b[event]), seq // _BLOCK).get(seq)
        found, item = attributes_of(own or self.facts(event).attributes), self.facts(event).item
        return {
            name: value[item] if item is not None and isinstance(value, list) and item < len(value) else value
            for name, value in found.items()
        }

    def row(self, event: int) -> Row:
        """All its columns, or those of the value that it reads out."""
        shown = self.inputs(event)[0] if self.is_read_out[event] else event
        return self.catalog(event).event(int(self.seq[shown])) or {}

    def dimensions(self, event: int) -> list[int]:
        return list(self.row(event).get("shape") or [])

    def excerpts(self, event: int) -> list[Excerpt]:
        """The user's call, and then the library's line if the op ran inside one."""
        catalog = self.catalog(event)
        return [catalog.excerpt(frame) for frame in catalog.inner_frames(self.facts(event).id)]

    def place(self, event: int) -> str:
        """Such as `clamp, train.py:81`, or `pow, train.py:9 → layers.py:65` for an op inside a library."""
        catalog, site = self.catalog(event), self.facts(event).id
        op, _, line = op_and_line(catalog, site).partition(", ")
        calls = [place(excerpt.frame.file, excerpt.frame.line) for excerpt in self.excerpts(event)[:-1]]
        return f"{op}, {' → '.join([*calls, line])}"

    def spread(self, values: Array, along: Array, *, backwards: bool = False) -> Array:
        """Each event's value, or a larger one that reaches it over the edges that `along` selects."""
        origins, targets = self.source[along], self.reader[along]
        if backwards:
            origins, targets = targets[::-1], origins[::-1]
        if not (values[origins] > values[targets]).any():
            return values
        # The loop is the slow part of a comparison, so it is spared the edges that cannot carry anything.
        is_open = values[targets] < values[origins].max()
        origins, targets = origins[is_open], targets[is_open]
        may_rise = np.bincount(targets, minlength=self.count) > 0
        is_open = may_rise[origins] | (values[origins] > values[targets])
        origins, targets = origins[is_open], targets[is_open]
        spread = values.copy()
        found = spread.data  # Python indexes a memoryview as fast as a list, and an array several times slower
        for origin, target in zip(origins.data, targets.data, strict=True):
            if found[origin] > found[target]:
                found[target] = found[origin]
        return spread

    def largest_input(self, values: Array) -> Array:
        """For each event, the largest of its inputs' values, or 0."""
        largest = np.zeros(self.count, values.dtype)
        np.maximum.at(largest, self.reader, values[self.source])
        return largest

    @cached_property
    def is_masked(self) -> Array:
        """It holds the low numbers of a mask, which drown its other elements."""
        return np.asarray(((self.min <= MASK) | (self.non_finite[2] > 0)) & ~(self.max > -MASK))

    @cached_property
    def in_one_step(self) -> Array:
        """For each edge."""
        return np.asarray(self.step[self.source] == self.step[self.reader])

    @cached_property
    def from_gradient(self) -> Array:
        """It is a gradient, or was computed from one of its step."""
        trains = self.are(lambda site: site.trains)
        goes_on = ~trains & ~self.are(lambda site: site.makes_activation)  # an evaluation follows the update
        return self.spread(trains, goes_on[self.reader] & self.in_one_step)

    @cached_property
    def is_deep(self) -> Array:
        """It is an activation or a float computed from one, as an input, a weight or a table of positions is not."""
        return self.spread(self.are(lambda site: site.makes_activation), (self.roundoff > 0)[self.reader])

    @cached_property
    def is_aside(self) -> Array:
        """It is no part of the model or its training, as a logged statistic is not."""
        central = self.are(
            lambda site: site.trains or site.has_gradient or site.writes or site.makes_activation or site.builds
        )
        central = self.spread(central, ~central[self.source], backwards=True)
        # An evaluation runs the model's lines too, with no gradient to show for it.
        expression = self.sites.labels(lambda site: site.inner_texts)[self.site]
        return ~np.isin(expression, expression[central])

    @cached_property
    def _by_source(self) -> tuple[Array, Array]:
        order = np.argsort(self.source, kind="stable")
        return order, self.source[order]

    def _are_raw_bytes(self) -> Array:
        """A checkpoint's storage, seen as bytes while it is loaded. The tensor that it holds is compared instead."""
        is_bytes = self.are(lambda site: site.dtype == "uint8" and (site.only_moves or site.kind == Kind.INPUT))
        is_storage = is_bytes & self.are(lambda site: site.op == "set_")
        return self.spread(is_storage, (is_bytes | self.is_read_out)[self.reader])

    def _own_attributes(self, side: int, block: int) -> dict[int, str]:
        if (side, block) not in self._attributes:
            within = f"seq >= {block * _BLOCK} AND seq < {(block + 1) * _BLOCK} AND attributes IS NOT NULL"
            rows = self._select(side, "seq, attributes", within)
            self._attributes[side, block] = dict(zip(rows["seq"].tolist(), rows["attributes"], strict=True))
        return self._attributes[side, block]

    def _select(self, side: int, columns: str, where: str = "true") -> dict[str, Any]:
        return self.catalogs[side].reader.columns(f"SELECT {columns} FROM events WHERE {self._where[side]} AND {where}")

    def _read(self, side: int, offset: int) -> dict[str, Array]:
        sites = read_sites(self.catalogs[side])
        columns = self._select(side, ", ".join(f'{sql} AS "{name}"' for name, sql in _COLUMNS.items()))
        site = _positions(np.array([site.id for site in sites], np.int64), columns["site"])
        columns["site"] = site + len(self.sites)
        self.sites += sites
        order = np.argsort(columns["seq"], kind="stable")
        order = order[site[order] != NONE]  # a site is lost with its segment
        if not np.array_equal(order, np.arange(len(site))):
            columns = {name: columns.pop(name)[order] for name in list(columns)}
        edges = self._select(side, "seq, unnest(inputs) AS input")
        order = np.argsort(edges["seq"], kind="stable")
        reader, source = (_positions(columns["seq"], np.asarray(edges[name])[order]) for name in ("seq", "input"))
        columns["lacks_input"] = np.zeros(len(columns["seq"]), bool)
        columns["lacks_input"][reader[(source == NONE) & (reader != NONE)]] = True
        kept = (source != NONE) & (source < reader)  # not the edge by which a compiled loop comes round
        return columns | {"source": source[kept] + offset, "reader": reader[kept] + offset}


def _positions(ordered: Array, wanted: Array) -> Array:
    """Where each of `wanted` is in `ordered`, or NONE."""
    if not len(ordered):
        return np.full(len(wanted), NONE)
    if ordered[-1] - ordered[0] == len(ordered) - 1:
        return np.where((wanted >= ordered[0]) & (wanted <= ordered[-1]), wanted - ordered[0], NONE)
    at = np.searchsorted(ordered, wanted).clip(max=len(ordered) - 1)
    return np.where(ordered[at] == wanted, at, NONE)
