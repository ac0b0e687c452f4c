"""The graphs, ops and outputs in one of TensorFlow's files, and the tables that describe them."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any

import pyarrow as pa

from opscope.formats import limits
from opscope.formats.stacks import NO_STACK, Stacks
from opscope.formats.tensorflow_ops import kind_of
from opscope.recording.phrases import file_name
from opscope.recording.segments import arrow_schema
from opscope.recording.vocabulary import Kind, Phase

UNKNOWN_OP = "unknown"

_BRANCH_OR_BODY = re.compile(r"(true|false|body|cond|branch\d+)_\d+(_grad_\d+)?$")
_GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients(_\d+)?)/")
_UPDATES = re.compile(r"(Resource)?(Sparse)?Apply[A-Z]")
_FEEDS = re.compile(r"IteratorGetNext|MultiDeviceIteratorGetNext|QueueDequeue")


@dataclass(eq=False)
class Graph:
    """`nodes` also holds ops that were only mentioned; `defined` lists the others in order of creation.

    `born`, here and in a node, orders the creation records, and is 0 without one.
    """

    id: int
    name: str | None = None
    parent: "Graph | None" = None
    nodes: dict[str, "Node"] = field(default_factory=dict)
    defined: list["Node"] = field(default_factory=list)
    born: int = 0

    @property
    def is_branch_or_body(self) -> bool:
        return self.parent is not None and bool(_BRANCH_OR_BODY.search(self.name or ""))

    @property
    def function(self) -> "Graph":
        """The function that a branch or a loop body is part of."""
        return self.parent.function if self.parent and self.is_branch_or_body else self

    @property
    def feeds_data(self) -> bool:
        """Whether it belongs to a `tf.data` pipeline, which runs beside the program."""
        return (self.name or "").startswith("Dataset_") or (self.parent is not None and self.parent.feeds_data)


@dataclass(eq=False)
class Node:
    """An op of a graph, or with no graph an eager op at one stack. A call of a function has its `callee`."""

    graph: Graph | None
    name: str
    op: str = UNKNOWN_OP
    inputs: list["Site"] = field(default_factory=list)
    controls: list["Node"] = field(default_factory=list)
    stack: int = NO_STACK
    device: str | None = None
    attributes: dict[str, Any] | None = None
    sites: dict[Any, "Site"] = field(default_factory=dict)
    callee: Graph | None = None
    born: int = 0
    mentioned: int = 0

    @cached_property
    def kind(self) -> Kind:
        is_capture = self.op == "Placeholder" and self.graph is not None and self.graph.is_branch_or_body
        return Kind.VIEW if is_capture else kind_of(self.op)


@dataclass(eq=False)
class Site:
    """One output of a node, or the node itself if it has none. A gradient op may be credited to its `forward` op."""

    id: int
    node: Node
    slot: int | None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    device: str | None = None
    forward: "Site | None" = None


class Structure:
    def __init__(self) -> None:
        self.stacks = Stacks()
        self.graphs: list[Graph] = []
        self.sites: list[Site] = []
        self._clock = 0

    def graph(self, name: str | None = None) -> Graph:
        self.graphs.append(Graph(len(self.graphs), name))
        return self.graphs[-1]

    def announce(self, graph: Graph, name: str | None, parent: Graph | None) -> None:
        """Its creation record has come, perhaps after traces that name it."""
        graph.name, graph.parent, graph.born = name, parent, self._tick()

    def node(self, graph: Graph, name: str) -> Node:
        if name not in graph.nodes:
            graph.nodes[name] = Node(graph, name, mentioned=self._tick())
        return graph.nodes[name]

    def define(self, graph: Graph, name: str, op: str, outputs: int) -> Node:
        limits.check(outputs, limits.OUTPUTS, "the number of outputs of an op")
        node = self.node(graph, name)
        if not node.born:
            graph.defined.append(node)
        node.op, node.born = op, self._tick()
        vars(node).pop("kind", None)  # it may have been asked for while the op was unknown
        for slot in range(outputs):
            self.site(node, slot)
        return node

    def site(self, node: Node, slot: int | None, variant: object = None) -> Site:
        """`variant` tells apart the outputs that an eager op gave in several dtypes or on several devices."""
        key = slot if variant is None else (slot, variant)
        if key not in node.sites:
            limits.check(abs(slot or 0), limits.OUTPUTS, "the number of an op's output")
            node.sites[key] = Site(len(self.sites), node, slot)
            self.sites.append(node.sites[key])
        return node.sites[key]

    def first_site(self, node: Node) -> Site:
        return next(iter(node.sites.values()), None) or self.site(node, None)

    def credited(self, site: Site, forward: Site) -> Site:
        copy = self.site(site.node, site.slot, forward)
        copy.dtype, copy.device, copy.forward = site.dtype, site.device, forward
        return copy

    def phase(self, node: Node) -> Phase:
        if _FEEDS.match(node.op) or (node.graph and node.graph.feeds_data):
            return Phase.INPUT
        if _UPDATES.match(node.op):
            return Phase.OPTIMIZER
        in_gradient = _GRADIENT_SCOPE.search(node.name) if node.graph else "__backward_" in node.op
        otherwise = Phase.INPUT if node.op == "OptionalGetValue" else Phase.FORWARD
        return self.stacks.stacks[node.stack].phase or (Phase.BACKWARD if in_gradient else otherwise)

    def name(self, node: Node) -> str:
        """An eager op goes by its function or file, and its line, as in a recording."""
        if node.graph or (place := self.stacks.place(node.stack)) is None:
            return node.name
        path, frame = place
        scope = PureWindowsPath(path).stem if frame.function.startswith("<") else frame.function
        return f"{scope}@{frame.line}/{node.name}"

    def described(self, node: Node) -> str:
        """Such as `Log, train.py:30`."""
        label = node.name if node.op == UNKNOWN_OP else node.op
        if place := self.stacks.place(node.stack):
            return f"{label}, {file_name(place[0])}:{place[1].line}"
        return label if node.name == label else f"{label} {node.name}"

    def tables(self) -> dict[str, pa.Table]:
        nodes = [row for graph in self.graphs for row in self._node_rows(graph)]
        rows = self.stacks.rows() | {"nodes": nodes, "sites": map(self._site_row, self.sites)}
        rows["graphs"] = [
            {"id": graph.id, "name": graph.name, "parent": graph.parent and graph.parent.id} for graph in self.graphs
        ]
        return {name: table_of(name, own) for name, own in rows.items()}

    def _node_rows(self, graph: Graph) -> Iterable[dict[str, Any]]:
        nodes = [*graph.defined, *(node for node in graph.nodes.values() if not node.born)]
        firsts = {node: self.first_site(node) for node in nodes}
        sites = [site for node in nodes for site in node.sites.values() if site.forward is None]
        positions = {site: at for at, site in enumerate(sites)}
        for at, site in enumerate(sites):
            yield {
                "graph": graph.id,
                "position": at,
                "site": site.id,
                "shape": site.shape,
                "inputs": [positions[given] for given in site.node.inputs],
                "control_inputs": [positions[firsts[before]] for before in site.node.controls],
            }

    def _site_row(self, site: Site) -> dict[str, Any]:
        node, name = site.node, self.name(site.node)
        return {
            "id": site.id,
            "name": name if site.slot is None else f"{name}:{site.slot}",
            "slot": site.slot,
            "op": node.op,
            "kernel": node.op,
            "kind": node.kind,
            "phase": self.phase(node),
            "dtype": site.dtype,
            "device": site.device or node.device,
            "module": node.graph and (node.graph.function.name or None),
            "stack": site.forward.node.stack if site.forward else node.stack,
            "run_stack": node.stack,
            "forward_site": site.forward and site.forward.id,
            "attributes": json.dumps(node.attributes) if node.attributes else None,
        }

    def _tick(self) -> int:
        self._clock += 1
        return self._clock


def table_of(name: str, rows: Iterable[dict[str, Any]]) -> pa.Table:
    return pa.Table.from_pylist(list(rows), arrow_schema(name))
