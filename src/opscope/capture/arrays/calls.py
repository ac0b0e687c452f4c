"""Records a compiled graph once, and then each call of it as one row."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from opscope.capture.arrays.events import Events
from opscope.capture.arrays.values import Array, summarize
from opscope.capture.observers import Seen
from opscope.capture.session import Session
from opscope.capture.sites import Site
from opscope.recording.summary import FINITE, UNMEASURED, Summary

Shape = tuple[int, ...] | None


class Node(NamedTuple):
    """One output of one op. Inputs are positions, and -1-k is the call's argument k."""

    site: Site
    inputs: Sequence[int]
    control_inputs: Sequence[int]
    shape: Shape


class Graph:
    """A function with everything that it calls, flattened. The outputs of one op are consecutive."""

    def __init__(self, session: Session, name: str, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.id = next(session.graph_ids)
        self.all_finite: list[bool | None] = [None if node.site.dtype is None else True for node in nodes]
        self.is_first_output = [node.site.name.endswith(":0") or node.site.dtype is None for node in nodes]
        self.op_count = sum(self.is_first_output)
        session.writer.add("graphs", id=self.id, name=name, parent=None)
        for position, (site, inputs, control_inputs, shape) in enumerate(nodes):
            row = {"inputs": list(inputs), "control_inputs": list(control_inputs), "shape": shape}
            session.writer.add("nodes", graph=self.id, position=position, site=site.id, **row)


class Call:
    """One call, from `Call(...)` to `write()`. Callers hold the session's lock throughout.

    `finite` and `ran` are lists by position, which may be shared with other calls. A `ran` of None means all.
    """

    def __init__(
        self,
        session: Session,
        events: Events,
        graph: Graph,
        arguments: Sequence[int | None],
        finite: list[bool | None],
        ran: list[bool] | None = None,
        shapes: list[Shape] | None = None,
    ) -> None:
        self.seq, self.step = session.writer.reserve(len(graph.nodes)), session.steps.current
        self.finite, self.ran, self.shapes = finite, ran, shapes
        self._session, self._events, self._graph, self._arguments = session, events, graph, arguments
        self._time, events.in_loops = session.now(), {}
        self._measured: dict[int, dict[str, Any]] = {}
        self._shown: dict[int, list[Seen]] = {}

    @property
    def visited(self) -> Iterable[int]:
        return self._measured.keys() | self._shown.keys()

    def measure(self, position: int, array: Array | None, summary: Summary, iteration: int | None = None) -> None:
        """Note exact figures. In a loop, those of the first bad iteration stay."""
        if iteration is not None:
            self._events.in_loops[self.seq + position] = iteration, summary
        known = self._measured.get(position)
        if position not in self._shown and (known is None or (summary.bad and known["finite"])):
            summary, columns = self._events.measured(self._graph.nodes[position].site, array, summary)
            finite = None if summary.nan is None else not summary.bad
            shape = None if array is None else array.shape
            self._measured[position] = summary._asdict() | columns
            self._measured[position] |= {"finite": finite, "iteration": iteration, "shapes": shape}

    def watched(
        self, position: int, array: Array | None, iteration: int | None = None, *, is_uninitialised: bool = False
    ) -> None:
        """A value that was asked for. Where a watched op runs again in a loop, each run is an event of its own."""
        node, events = self._graph.nodes[position], self._events
        summary, shape = (UNMEASURED, None) if array is None else (summarize(array), array.shape)
        if not node.site.wants:
            self.measure(position, array, summary, iteration)
        elif position in self._shown:
            edges = tuple(seq for seq in map(self._seq_of, node.inputs) if seq is not None)
            seen = self._shown[position]
            events.add(node.site, edges, shape, array, summary, seen, call=self.seq, iteration=iteration)
        else:
            self._measured.pop(position, None)
            self.measure(position, array, summary, iteration)
            summary = Summary(*(self._measured[position][name] for name in Summary._fields))
            seq, seen = self.seq + position, self._shown.setdefault(position, [])
            where = node.site, seq, self.step, shape
            events.held_rows.do_with(lambda own: events.show(*where, own, summary, seen, is_uninitialised), array)

    def write(self, duration: int | None = None) -> None:
        """Guard mode knows too little of a call that was not replayed to give it a row."""
        session, graph = self._session, self._graph
        session.op_count += sum(itertools.compress(graph.is_first_output, self.ran)) if self.ran else graph.op_count
        if self._measured or not session.options.guards:
            self._events.held_rows.do(self._write, duration)

    def _write(self, duration: int | None) -> None:
        session, graph, size = self._session, self._graph, len(self._graph.nodes)
        columns: dict[str, Any] = {"finite": self.finite, "ran": self.ran, "shapes": self.shapes}
        for name in {name for figures in self._measured.values() for name in figures}:
            cells = columns[name] = list(columns.get(name) or [None] * size)
            for position, figures in self._measured.items():
                cells[position] = figures.get(name)
        where = {"seq": self.seq, "graph": graph.id, "step": self.step, "time": self._time, "duration": duration}
        session.writer.add("calls", **where, arguments=self._arguments, **columns)
        if session.observers:
            self._tell(columns["finite"], columns["shapes"])

    def _seq_of(self, position: int) -> int | None:
        return self.seq + position if position >= 0 else self._arguments[-1 - position]

    def _tell(self, finite: list[bool | None], shapes: list[Shape] | None) -> None:
        """Observers hear of each op once, and once more for each further value that was watched."""
        seen: list[Seen] = []
        repeats: list[Seen] = []
        for position, node in enumerate(self._graph.nodes):
            if self.ran and not self.ran[position]:
                continue
            if self._graph.is_first_output[position]:
                self._tell_op(seen, repeats)
                seen, repeats = [], []
            if shown := self._shown.get(position):
                seen, repeats = [*seen, shown[0]], [*repeats, *shown[1:]]
                continue
            figures = self._measured.get(position)
            summary = FINITE if finite[position] else UNMEASURED
            summary = Summary(*(figures[name] for name in Summary._fields)) if figures else summary
            shape = (shapes and shapes[position]) or node.shape
            seen.append(
                self._events.unseen(node.site, self.seq + position, self.step, shape, summary, finite[position])
            )
        self._tell_op(seen, repeats)

    def _tell_op(self, seen: list[Seen], repeats: list[Seen]) -> None:
        for outputs in (seen, *([repeat] for repeat in repeats)):
            self._events.tell_now(outputs)
