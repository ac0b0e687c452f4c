"""Follows dataflow and control edges, a level of the tree at a time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from opscope.analysis.catalog import among
from opscope.analysis.inspection.events import load_events
from opscope.analysis.inspection.index import Process
from opscope.analysis.inspection.results import Branch, Event, Tree

# Edges are stored at their consumer, so each level of outputs is a scan. Below the first, it looks this far ahead.
_LOOKAHEAD = 500_000
_ROOT = -(2**63)


class _Edge(NamedTuple):
    seq: int
    control: bool


Edges = dict[int, list[_Edge]]


def tree(
    process: Process,
    roots: list[Event],
    direction: Literal["inputs", "outputs"],
    depth: int,
    control: bool,
    limit: int | None,
) -> Tree:
    """Breadth first, so that a limit on the rows keeps the nearest. Each event is expanded once."""
    children: defaultdict[int, list[Branch]] = defaultdict(list)
    seen = {root.seq for root in roots}
    level, rows, is_cut, horizon = roots, 0, False, None
    for distance in range(1, depth + 1):
        if not level or is_cut:
            break
        if direction == "inputs":
            edges = {event.seq: [_Edge(seq, False) for seq in event.inputs] for event in level}
        else:
            end = None if distance == 1 else max(event.seq for event in level) + _LOOKAHEAD
            ran = [event for event in level if event.seq >= 0]
            edges = _consumers(process, ran, end, None if limit is None else limit + 1) if ran else {}
            horizon = horizon or end
        for seq, edge in _graph_edges(process, level, direction, control):
            edges.setdefault(seq, []).append(edge)
        inferred = _inferred(process, edges, direction)
        pairs = [(_ROOT if distance == 1 else event.seq, edge) for event in level for edge in edges.get(event.seq, ())]
        pairs = list(dict.fromkeys(pairs))
        if limit is not None and rows + len(pairs) > limit:
            pairs, is_cut = pairs[: limit - rows], True
        rows += len(pairs)
        events, level = load_events(process, (edge.seq for _, edge in pairs)), []
        for parent, (seq, is_control) in pairs:
            event = events.get(seq)
            name = event.name if event else None
            is_inferred = any((own, seq) in inferred for own in ([parent] if distance > 1 else edges))
            children[parent].append(Branch(distance, seq, name, event, is_control, seq in seen, is_inferred))
            if event and seq not in seen:
                level.append(event)
            seen.add(seq)
    is_deeper = not is_cut and any(direction == "outputs" or event.inputs for event in level)
    return Tree(roots[0], direction, list(_depth_first(children)), is_cut, is_deeper, _step_at(process, horizon))


def _consumers(process: Process, level: list[Event], end: int | None, limit: int | None) -> Edges:
    seqs = [event.seq for event in level]
    # Within a call of a compiled graph, a consumer may come before its producer.
    window = f"seq >= {min(event.seq if event.call is None else event.call for event in level)}"
    window += "" if end is None else f" AND seq <= {end}"
    uses = f"SELECT seq, unnest(inputs) AS input FROM events WHERE {process.own} AND {window}"
    sql = f"SELECT DISTINCT seq, input FROM ({uses}) WHERE {among('input', seqs)} ORDER BY seq"
    edges: Edges = {}
    for row in process.reader.query(sql + ("" if limit is None else f" LIMIT {limit * len(seqs)}")):
        edges.setdefault(row["input"], []).append(_Edge(row["seq"], False))
    return edges


def _inferred(process: Process, edges: Edges, direction: str) -> set[tuple[int, int]]:
    if not process.has_rows("inferred_edges"):
        return set()
    near, far = ("seq", "input") if direction == "inputs" else ("input", "seq")
    return {(row[near], row[far]) for row in process.select("inferred_edges", among(near, edges))}


def _graph_edges(process: Process, level: list[Event], direction: str, control: bool) -> Iterator[tuple[int, _Edge]]:
    if process.part.is_foreign:
        process.load("events", (event.seq for event in level))
        for event in level:
            yield from (
                (event.seq, _Edge(*edge)) for edge in process.outline.further_edges(event.seq, direction, control)
            )
    elif control:
        yield from _control_edges(process, level, direction)


def _control_edges(process: Process, level: list[Event], direction: str) -> Iterator[tuple[int, _Edge]]:
    if not (calls := {event.call for event in level if event.call is not None}):
        return
    for call in process.select("calls", among("seq", calls), columns="seq, graph, arguments"):
        arguments = dict(enumerate(call["arguments"] or ()))
        where = f"graph = {call['graph']} AND len(control_inputs) > 0 ORDER BY position"
        for node in process.select("nodes", where, columns="position, control_inputs"):
            after = call["seq"] + node["position"]
            for position in node["control_inputs"]:
                before = call["seq"] + position if position >= 0 else arguments.get(-1 - position)
                if before is not None:
                    yield (after, _Edge(before, True)) if direction == "inputs" else (before, _Edge(after, True))


def _depth_first(children: dict[int, list[Branch]]) -> Iterator[Branch]:
    pending = children.get(_ROOT, [])[::-1]
    while pending:
        yield (branch := pending.pop())
        if not branch.repeated:
            pending += children.get(branch.seq, [])[::-1]


def _step_at(process: Process, seq: int | None) -> int | None:
    """The step in which a search stopped, if the recording goes on after it."""
    rows = [] if seq is None else process.select("events", f"seq > {seq} ORDER BY seq LIMIT 1", columns="step")
    return rows[0]["step"] if rows else None
