"""Decides where each non-finite event got its value: from an input, from itself, or from somewhere unseen."""

import bisect
from collections.abc import Iterator

import numpy as np

from opscope.formats.structure import Site
from opscope.formats.tfdbg import abilities
from opscope.formats.tfdbg.blind_spots import Blindness, BlindSpot, blind_spots
from opscope.formats.tfdbg.flows import Flow, turn
from opscope.formats.tfdbg.timeline import Timeline
from opscope.formats.tfdbg.variables import Variables
from opscope.recording.vocabulary import Cause, Kind

# How many non-finite events before and after one are tried as its unseen source.
_BEFORE, _AFTER = 200, 30
_DEEPEST = 100


class Ancestry:
    def __init__(self, timeline: Timeline, bad: list[int], variables: Variables) -> None:
        self._timeline, self._bad, self._variables = timeline, bad, variables
        self._is_bad = set(bad)
        edges, consumers = timeline.edges, timeline.edges.consumers
        linked = np.flatnonzero(np.isin(edges.sources, bad) & np.isin(consumers, bad))
        # A call's output is given its arguments too, and IdentityN all its inputs, but each stems from just one.
        only = np.array([_only_input(site) for site in timeline.structure.sites])[timeline.site[consumers[linked]]]
        linked = linked[(only < 0) | (only == linked - edges.offsets[consumers[linked]])]
        self._linked = consumers[linked].tolist()
        self._links = list(zip(edges.sources[linked].tolist(), edges.inferred[linked].tolist(), strict=True))
        self._flows: dict[int, Flow] = {}
        self._open: set[int] = set()
        sources = timeline.edges.sources
        self._is_consumed = np.bincount(sources[sources >= 0], minlength=timeline.length) > 0

    def flows(self) -> Iterator[Flow]:
        """In order of `seq`. Most events merely carry on one value, which takes no deciding."""
        timeline, flows, links, linked = self._timeline, self._flows, self._links, np.array(self._linked, np.int64)
        firsts = np.searchsorted(linked, self._bad)
        is_simple = np.searchsorted(linked, self._bad, "right") - firsts == 1
        sites = map(timeline.structure.sites.__getitem__, timeline.site[self._bad].tolist())
        measures = map(timeline.measures.__getitem__, timeline.measure[self._bad].tolist())
        sole_links = np.where(is_simple, firsts, -1).tolist()
        for seq, link, site, measure in zip(self._bad, sole_links, sites, measures, strict=True):
            parent = flows.get(links[link][0]) if link >= 0 and seq not in flows else None
            if parent and not parent.is_deliberate and measure.nan != 0 and site.node.kind != Kind.WHERE:
                flows[seq] = Flow(seq, site, measure, parent, None, links[link][1])
                yield flows[seq]
            else:
                yield self._flow(seq)

    def _flow(self, seq: int) -> Flow:
        if seq not in self._flows:
            self._open.add(seq)
            self._flows[seq] = self._decide(seq)
            self._open.remove(seq)
        return self._flows[seq]

    def _decide(self, seq: int) -> Flow:
        timeline = self._timeline
        site, measure = timeline.site_of(seq), timeline.measure_of(seq)
        if len(self._open) > _DEEPEST:
            return self._unexplained(seq, "whose inputs were traced too far out of order to follow")
        if abilities.reads_variable(site.node):
            return self._read(seq)
        given = [
            (self._flow(source), inferred) for source, inferred in self._bad_inputs(seq) if source not in self._open
        ]
        if given := [pair for pair in given if abilities.could_give(pair[0].measure, measure)]:
            return self._from_inputs(seq, given)
        if abilities.brings_data(site.node):
            return self._from_pipeline(seq)
        spots = blind_spots(timeline, seq)
        return self._from_suspects(seq, spots) or self._born(seq, spots)

    def _bad_inputs(self, seq: int) -> list[tuple[int, bool]]:
        return self._links[bisect.bisect_left(self._linked, seq) : bisect.bisect(self._linked, seq)]

    def _from_inputs(self, seq: int, given: list[tuple[Flow, bool]]) -> Flow:
        node, measure = self._timeline.site_of(seq).node, self._timeline.measure_of(seq)
        chooses = not abilities.computes(node)

        def rank(flow: Flow) -> tuple[bool, ...]:
            is_same = chooses and abilities.same_counts(flow.measure, measure)
            return (
                abilities.is_alike(flow.measure, measure),
                not flow.is_deliberate,
                is_same,
                not flow.birth.is_absorbed,
            )

        parent, inferred = max(given, key=lambda pair: rank(pair[0]))
        flow = self._child(seq, parent, inferred)
        others = [other for other, _ in given if other.birth.site is not parent.birth.site]
        flow.others = [other.birth for other in others]
        rivals = [other for other in others if rank(other) == rank(parent)]
        if node.kind != Kind.WHERE or parent.is_deliberate:
            return flow
        if rivals:
            flow.doubt = self._either(f"{self._described(seq)} chose between", parent, rivals[0])
        elif hidden := [spot for spot in blind_spots(self._timeline, seq) if spot.blindness > Blindness.OUTSIDE]:
            flow.doubt = f"{self._described(seq)} may have taken it from {hidden[0].name}, of which there is no record"
        return flow

    def _child(self, seq: int, parent: Flow, inferred: bool) -> Flow:
        timeline = self._timeline
        site, measure = timeline.site_of(seq), timeline.measure_of(seq)
        cause = (
            turn(site, measure, parent.measure, timeline.structure.phase(site.node)) if parent.is_deliberate else None
        )
        if cause == Cause.OUTSIDE:
            why = "and CURT_HEALTH does not show whether that op made more of the constant that it was given"
            return self._unexplained(seq, why, "it passed through")
        if cause == Cause.CONVERTED and site.node.kind == Kind.ADD and (spots := blind_spots(timeline, seq)):
            return self._from_suspects(seq, spots, parent) or self._born(seq, spots)
        return Flow(seq, site, measure, parent, cause, inferred)

    def _read(self, seq: int) -> Flow:
        site, measure, held = self._timeline.site_of(seq), self._timeline.measure_of(seq), self._variables.held(seq)
        if held and abilities.could_give(held.measure, measure) and abilities.is_alike(held.measure, measure):
            return Flow(seq, site, measure, held, inferred=True)
        if measure.nan == 0 and self._variables.is_initial(seq):
            flow = Flow(seq, site, measure, cause=Cause.LITERAL)
        elif self._timeline.drops.has_any:
            flow = self._unexplained(seq, "and the write to that variable is among the records that were dropped")
        else:
            flow = self._unexplained(seq, "and the dump does not hold the value that was written to that variable")
        self._variables.note_read(flow)
        return flow

    def _from_pipeline(self, seq: int) -> Flow:
        """Data is reported where it enters, unless a function of the `tf.data` pipeline is seen to give such values."""
        timeline = self._timeline
        site, measure, at = timeline.site_of(seq), timeline.measure_of(seq), bisect.bisect_left(self._bad, seq)
        for other in reversed(self._bad[max(at - _BEFORE, 0) : at]):
            graph = timeline.site_of(other).node.graph
            if graph and graph.feeds_data and graph is not site.node.graph and other not in self._open:
                results = (timeline.wiring.origins(result, False).traced for result in timeline.wiring.results(graph))
                source = self._flow(other)
                is_result = any(source.site in sites for sites in results)
                if is_result and not source.is_idle_data and abilities.is_alike(source.measure, measure):
                    return Flow(seq, site, measure, source, inferred=True)
        return Flow(seq, site, measure, cause=Cause.DATA)

    def _from_suspects(self, seq: int, spots: list[BlindSpot], besides: Flow | None = None) -> Flow | None:
        """Where a link is missing, a non-finite value of the same call may have come that way."""
        node, measure = self._timeline.site_of(seq).node, self._timeline.measure_of(seq)
        is_prone, computes = abilities.is_prone(node, measure), abilities.computes(node)

        def is_stray(flow: Flow) -> bool:
            return not self._is_consumed[flow.seq]

        def rank(flow: Flow) -> tuple[bool, ...]:
            is_same = not computes and abilities.same_counts(flow.measure, measure)
            is_alike = abilities.is_alike(flow.measure, measure)
            return is_alike, is_same, is_stray(flow), not flow.is_deliberate, not flow.birth.is_absorbed

        def is_likely(flow: Flow) -> bool:
            if flow is besides or not abilities.could_give(flow.measure, measure):
                return False
            is_live = not flow.is_deliberate and not flow.birth.is_absorbed
            if is_prone:
                return is_live and abilities.is_alike(flow.measure, measure)
            return is_live or is_stray(flow) or not computes

        suspects = [flow for other in self._suspects(seq, spots) if is_likely(flow := self._flow(other))]
        if not suspects:
            return None
        parent = max(suspects, key=rank)
        flow = (
            self._child(seq, parent, True)
            if besides is None
            else Flow(seq, self._timeline.site_of(seq), measure, parent, inferred=True)
        )
        rivals = [
            other for other in suspects if rank(other) == rank(parent) and other.birth.site is not parent.birth.site
        ]
        if rivals and not parent.is_deliberate:
            flow.doubt = self._either(f"the dump does not link {self._described(seq)} to either of", parent, rivals[0])
        elif is_prone and not is_stray(parent):
            flow.doubt = (
                f"{self._described(seq)} either made it or was handed it from {self._described(parent.birth.seq)}, "
                f"and the dump holds no edges between functions"
            )
        return flow

    def _suspects(self, seq: int, spots: list[BlindSpot]) -> list[int]:
        """The nearest first."""
        timeline = self._timeline
        reaches = [timeline.wiring.reach(spot.site) for spot in spots if spot.site]
        if not reaches:
            return []
        at = bisect.bisect_left(self._bad, seq)
        first = max(bisect.bisect_left(self._bad, timeline.start[seq]), at - _BEFORE)
        end = min(bisect.bisect_left(self._bad, timeline.end[seq]), at + _AFTER)
        graph, is_open = timeline.site_of(seq).node.graph, None in reaches

        def could_reach(other: int) -> bool:
            site = timeline.site_of(other)
            if other in self._open or not timeline.is_trace[other]:
                return False
            if any(site in reach for reach in reaches if reach):
                return True
            # A function is not handed its own values, and a pipeline's come only through an iterator.
            own = site.node.graph
            return is_open and bool(own and not own.feeds_data) and (own is not graph or not self._is_consumed[other])

        found = [other for other in reversed(self._bad[first:at]) if could_reach(other)]
        if is_open and (execution := timeline.execution_of(seq)):
            found += [given for given in execution.arguments if given in self._is_bad]
        return found or [other for other in self._bad[at + 1 : end] if could_reach(other) and self._stands_alone(other)]

    def _stands_alone(self, seq: int) -> bool:
        """Whether a later event certainly has a source of its own, and so cannot stem from the one being decided."""
        seen, pending = {seq}, [seq]
        while pending and len(seen) < _DEEPEST:
            if (at := pending.pop()) in self._open:
                return False
            if at not in self._flows:
                sources = [source for source, _ in self._bad_inputs(at)]
                node = self._timeline.site_of(at).node
                is_linked = sources or not any(spot.site for spot in blind_spots(self._timeline, at))
                if not is_linked or abilities.reads_variable(node):
                    return False
                pending += [source for source in sources if source not in seen]
                seen.update(sources)
        return not pending

    def _born(self, seq: int, spots: list[BlindSpot]) -> Flow:
        timeline = self._timeline
        site, measure = timeline.site_of(seq), timeline.measure_of(seq)
        kind, is_inf = site.node.kind, measure.nan == 0
        worst = max(spots, key=lambda spot: spot.blindness, default=None)
        blindness = worst.blindness if worst else Blindness.GUESSED
        if kind == Kind.CAST and blindness == Blindness.UNRECORDED and is_inf:  # most likely from an integer
            blindness = Blindness.OUTSIDE
        if worst and blindness == Blindness.DROPPED:
            return self._unexplained(seq, f"and the op that made {worst.name} may be among the dropped records")
        # An infinity that an unseen operand puts in place, or a -inf that it adds, is a mask.
        masks = kind == Kind.WHERE or (kind in (Kind.ADD, Kind.SUB) and not measure.pos_inf)
        is_constant = kind == Kind.FILL and blindness <= Blindness.OUTSIDE
        if is_constant or (masks and is_inf and blindness == Blindness.OUTSIDE):
            return Flow(seq, site, measure, cause=Cause.LITERAL)
        if blindness == Blindness.LOST and site.node.callee:
            why = "and the traces of that call are missing"
            if "__backward_" in site.node.op:
                why = "the gradient of a function, inside which TensorFlow's debugger records nothing"
            return self._unexplained(seq, why, "it was first seen leaving")
        if worst and blindness == Blindness.LOST:
            return self._unexplained(seq, f"and the record of {worst.name} is missing")
        if worst and blindness == Blindness.UNRECORDED:
            return self._unexplained(seq, f"and the dump did not measure {worst.name}")
        if not abilities.computes(site.node):
            return self._unexplained(seq, "which only passes values on, and the dump does not show from where")
        if not worst or blindness == Blindness.GUESSED:
            return Flow(seq, site, measure, cause=Cause.COMPUTED)
        unseen = " and ".join(dict.fromkeys(spot.name for spot in spots if spot.blindness == worst.blindness))
        if not is_inf and not abilities.is_prone(site.node, measure):
            return self._unexplained(seq, f"and most likely came in with {unseen}, which the dump does not hold")
        caveat = f"The dump does not hold {unseen} of {site.node.op}, so this takes it to have been finite."
        return Flow(seq, site, measure, cause=Cause.COMPUTED, caveat=caveat)

    def _unexplained(self, seq: int, why: str, lead: str = "it was first seen in") -> Flow:
        doubt = f"{lead} {self._described(seq)} at step {self._timeline.step[seq]}, {why}"
        return Flow(seq, self._timeline.site_of(seq), self._timeline.measure_of(seq), cause=Cause.OUTSIDE, doubt=doubt)

    def _either(self, lead: str, one: Flow, other: Flow) -> str:
        births = " and ".join(self._described(flow.birth.seq) for flow in (one, other))
        return f"{lead} two non-finite values, from {births}"

    def _described(self, seq: int) -> str:
        return self._timeline.structure.described(self._timeline.site_of(seq).node)


def _only_input(site: Site) -> int:
    return 0 if site.node.callee else (site.slot or 0) if site.node.op == "IdentityN" else -1
