"""A dump's events in order, with the edges between them. It works on columns, since a dump can hold millions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.formats.structure import Graph, Site, Structure
from opscope.formats.tfdbg.measures import Measure
from opscope.formats.tfdbg.wiring import Wiring

Integers = NDArray[np.int64]

# In place of an input's `seq`: a tensor that the dump never saw. -1-s is the site s, which has no such run.
UNSEEN = np.iinfo(np.int64).min


class Execution(NamedTuple):
    """An eager op or a whole call. Its outputs are the events from `seq` on, and a call's traces those from `start`."""

    seq: int
    outputs: int
    start: int
    arguments: list[int]
    tensor_ids: list[int]


class Edges(NamedTuple):
    """The inputs of event `seq` are `sources[offsets[seq] : offsets[seq + 1]]`."""

    offsets: Integers
    sources: Integers
    inferred: NDArray[np.bool_]

    @property
    def consumers(self) -> Integers:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


@dataclass
class Drops:
    """Where records may be missing, other than at the end.

    `calls` holds the `start` of each call that may lack traces, and `tensor_ids` the tensors whose op may be gone.
    """

    calls: set[int] = field(default_factory=set)
    tensor_ids: set[int] = field(default_factory=set)
    has_any: bool = False


@dataclass
class Timeline:
    """Columns by `seq`. The inputs of a trace are among the events from `start` to `end - 1`: those of its call.

    `execution` indexes `executions`: an event's own, or that of a trace's call, or -1 if that was not recorded.
    `fetched` lists the events that a v1 session returned.
    """

    structure: Structure
    measures: list[Measure]
    site: Integers
    measure: Integers
    time: Integers
    step: Integers
    start: Integers
    end: Integers
    is_trace: NDArray[np.bool_]
    execution: Integers
    executions: list[Execution] = field(default_factory=list)
    fetched: list[int] | None = None
    drops: Drops = field(default_factory=Drops)

    def __post_init__(self) -> None:
        sites, self.length = self.structure.sites, len(self.site)
        self.wiring = Wiring(self.structure, {sites[key] for key in np.unique(self.site[self.is_trace]).tolist()})
        self._by_site = np.argsort(self.site, kind="stable")
        self._keys = self.site[self._by_site] * (self.length + 1) + self._by_site
        # Searched in sorted order, which is several times faster.
        own, self.iteration, self.repeats = self._by_site, np.empty_like(self.site), np.empty_like(self.site)
        first = self._position(self.site[own], self.start[own])
        self.iteration[own] = np.arange(self.length) - first
        self.repeats[own] = self._position(self.site[own], self.end[own]) - first
        self.edges = self._link()

    def site_of(self, seq: int) -> Site:
        return self.structure.sites[self.site.item(seq)]

    def measure_of(self, seq: int) -> Measure:
        return self.measures[self.measure.item(seq)]

    def sources_of(self, seq: int) -> list[int]:
        sources: list[int] = self.edges.sources[self.edges.offsets[seq] : self.edges.offsets[seq + 1]].tolist()
        return sources

    def execution_of(self, seq: int) -> Execution | None:
        return self.executions[self.execution[seq]] if self.execution[seq] >= 0 else None

    def callee_of(self, seq: int) -> Graph | None:
        execution = self.execution_of(seq)
        return None if execution is None else self.site_of(execution.seq).node.callee

    def where(self, test: Any) -> NDArray[np.bool_]:
        """For each event, whether its measure passes."""
        return np.fromiter(map(test, self.measures), bool, len(self.measures))[self.measure]

    def _position(self, sites: Integers, seqs: Integers) -> Integers:
        """In all events sorted by site, where the runs of each site from that `seq` on begin."""
        return np.searchsorted(self._keys, sites * (self.length + 1) + seqs)

    def _link(self) -> Edges:
        """The edges within graphs, and after those of each eager event the arguments of its execution."""
        within = self._graph_edges()
        counts = np.array([len(execution.arguments) for execution in self.executions] + [0])
        given = np.array([seq for execution in self.executions for seq in execution.arguments], np.int64)
        eager = np.flatnonzero(~self.is_trace)
        owners, picks = _expand(self.execution[eager], counts)
        consumers = np.concatenate([within[0], eager[owners]])
        order = np.argsort(consumers, kind="stable")
        return Edges(
            np.searchsorted(consumers[order], np.arange(self.length + 1)),
            np.concatenate([within[1], given[picks]])[order],
            np.concatenate([within[2], np.zeros(len(picks), bool)])[order],
        )

    def _graph_edges(self) -> tuple[Integers, Integers, NDArray[np.bool_]]:
        counts = np.zeros(len(self.structure.sites), np.int64)
        inputs = []
        for key in np.unique(self.site).tolist():
            own = self.wiring.inputs(self.structure.sites[key])
            counts[key] = len(own)
            inputs += own

        def column(values: Any, dtype: type = np.int64) -> NDArray[Any]:
            return np.array(list(values), dtype)

        consumers, which = _expand(self.site, counts)
        sources = column(UNSEEN if named is None else -1 - named.id for named, _ in inputs)[which]
        choices = column(len(origins.traced) for _, origins in inputs)
        edges, picks = _expand(which, choices)
        found = self._runs(
            consumers[edges],
            column(site.id for _, origins in inputs for site in origins.traced)[picks],
            choices[which[edges]] == 1,
            column((origins.is_looped for _, origins in inputs), bool)[which[edges]],
            column((origins.is_called for _, origins in inputs), bool)[which[edges]],
        )
        best = np.full(len(consumers), -1)
        if len(edges):
            firsts = np.flatnonzero(np.diff(edges, prepend=-1))
            best[edges[firsts]] = np.maximum.reduceat(found, firsts)
        sources[best >= 0] = best[best >= 0] % self.length

        takes_argument = column((origins.argument is not None for _, origins in inputs), bool)[which]
        unlinked = np.flatnonzero(takes_argument & (best < 0) & (self.execution[consumers] >= 0))
        callees = [
            self.structure.sites[key].node.callee for key in self.site[[e.seq for e in self.executions]].tolist()
        ]
        calls, kinds = self.execution[consumers[unlinked]].tolist(), which[unlinked].tolist()
        for edge, call, kind in zip(unlinked.tolist(), calls, kinds, strict=True):
            origins, arguments = inputs[kind][1], self.executions[call].arguments
            is_own = origins.function is not None and origins.function is callees[call]
            fits = is_own and len(arguments) == len(self.wiring.parameters(origins.function))
            if fits and (argument := arguments[origins.argument]) >= 0:
                sources[edge] = argument
        inferred = column((origins.is_inferred for _, origins in inputs), bool)[which] & (sources >= 0)
        return consumers, sources, inferred

    def _runs(
        self, consumers: Integers, sites: Integers, is_sole: Any, is_looped: Any, is_called: Any
    ) -> NDArray[np.int64]:
        """Which run of each site an event read, or -1. A likelier answer has the number of events added to its `seq`.

        A trace can be written after that of the op that used it, so runs are paired by number where they can be.
        """
        order, found = np.argsort(sites, kind="stable"), np.empty((3, len(sites)), np.int64)
        ordered = consumers[order]
        found[:, order] = [self._position(sites[order], at) for at in (self.start[ordered], self.end[ordered], ordered)]
        first, last, before = found[0], found[1], found[2] - 1
        is_paired = is_sole & ~is_looped & (last - first == self.repeats[consumers])
        is_before = ~is_called & (before >= first)
        is_only = ~is_looped & (last - first == 1)
        positions = np.where(is_paired, first + self.iteration[consumers], np.where(is_before, before, first))
        seqs = self._by_site[np.minimum(positions, self.length - 1)]
        return np.where(is_paired | is_before, seqs + self.length, np.where(is_only, seqs, -1))


def _expand(groups: Integers, sizes: Integers) -> tuple[Integers, Integers]:
    """A row for each member of each listed group: its place in `groups`, and its place among all groups' members."""
    own = sizes[groups]
    owners = np.repeat(np.arange(len(groups)), own)
    return owners, np.arange(len(owners)) + (np.cumsum(sizes)[groups] - np.cumsum(own))[owners]
