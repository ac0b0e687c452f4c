"""Links a variable's reads to its writes. A dump holds no value for a write, and no edge from it."""

from functools import cached_property

import numpy as np

from opscope.formats.structure import Graph, Node, Site
from opscope.formats.tfdbg import abilities
from opscope.formats.tfdbg.flows import Flow
from opscope.formats.tfdbg.timeline import Timeline


class Variables:
    """A variable goes by the id of its handle, or in a session by its node's name. None is one that cannot be told."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._holds: dict[object, Flow] = {}
        self._graph_writes: dict[Site, list[Node]] = {}
        self._writing: set[Graph] = set()
        for graph in timeline.structure.graphs:
            for node in filter(abilities.writes_variable, graph.defined):
                self._writing.add(graph)
                for origins in (timeline.wiring.origins(given, False) for given in node.inputs[1:]):
                    # Past an inferred link the write may be in a branch that was not taken.
                    for site in [] if origins.is_inferred else origins.traced:
                        self._graph_writes.setdefault(site, []).append(node)
        writers = [
            site.id for site in timeline.structure.sites if not site.node.graph and abilities.writes_variable(site.node)
        ]
        self._eager_writes = np.flatnonzero(np.isin(timeline.site, writers)).tolist()
        self._written: dict[int, list[int]] = {}
        for seq in self._eager_writes:
            for source in timeline.sources_of(seq)[1:]:
                self._written.setdefault(source, []).append(seq)

    def write(self, flow: Flow) -> list[tuple[int, Site]]:
        """Note the variables that a non-finite event goes into. The result is each write's event and site."""
        timeline, found = self._timeline, []
        for seq in self._written.get(flow.seq, ()):
            self._holds[self._eager_key(seq)] = flow
            found.append((seq, timeline.site_of(seq)))
        for node in self._graph_writes.get(flow.site, ()):
            self._holds[self._graph_key(node, flow.seq)] = flow
            # Which ops of a session's graph ran is known only in a v1 dump.
            if node.graph and (node.graph.parent or timeline.fetched is not None):
                found.append((flow.seq, timeline.structure.first_site(node)))
        return found

    def held(self, seq: int) -> Flow | None:
        """The non-finite value that is known to be in the variable that this event read."""
        key = self._key(seq)
        if key is None and len({flow.birth.site for flow in self._holds.values()}) == 1:
            return next(iter(self._holds.values()))
        return self._holds.get(key) or self._holds.get(None)

    def note_read(self, flow: Flow) -> None:
        if (key := self._key(flow.seq)) is not None:
            self._holds.setdefault(key, flow)

    def is_initial(self, seq: int) -> bool:
        """Whether the variable was created within the dump, and nothing can have changed it since."""
        timeline, key = self._timeline, self._key(seq)
        if key is None:
            return timeline.is_trace[seq] and timeline.step[seq] == 0 and not timeline.drops.has_any
        changes = self._changes.get(key, [])
        return bool(changes) and not timeline.drops.has_any and all(at >= seq for at in changes[1:2])

    @cached_property
    def _changes(self) -> dict[object, list[int]]:
        """For each variable that was created in the dump: its first write, then each event that may have changed it."""
        timeline, changes = self._timeline, dict[object, list[int]]()
        eager_writes, may_write = set(self._eager_writes), bool(self._writing)
        for execution in timeline.executions:
            if execution.seq in eager_writes and execution.arguments and execution.arguments[0] >= 0:
                changes.setdefault(execution.tensor_ids[0], []).append(execution.seq)
            elif may_write and execution.start < execution.seq:
                for key in changes.keys() & set(execution.tensor_ids):
                    changes[key].append(execution.seq)
        return changes

    def _key(self, seq: int) -> object:
        node = self._timeline.site_of(seq).node
        return self._graph_key(node, seq) if node.graph else self._eager_key(seq)

    def _eager_key(self, seq: int) -> object:
        execution = self._timeline.execution_of(seq)
        return execution.tensor_ids[0] if execution and execution.tensor_ids else None

    def _graph_key(self, node: Node, seq: int) -> object:
        timeline = self._timeline
        if not node.inputs:
            return node.name
        origins, execution = timeline.wiring.origins(node.inputs[0], False), timeline.execution_of(seq)
        function = origins.function
        given = execution.tensor_ids if execution and function and function is timeline.callee_of(seq) else []
        if given and origins.argument is not None and len(given) == len(timeline.wiring.parameters(function)):
            return given[origins.argument]
        handles = [site.node for site in (*origins.traced, *origins.ends)]
        return handles[0].name if len(handles) == 1 and handles[0].op.startswith("Var") else None
