"""A recording's graph in tfdbg2's terms: ops with unique names, whose inputs name a slot of another."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from opscope.formats import limits
from opscope.formats.tfdbg.export_files import DumpFiles
from opscope.recording.reader import Row


@dataclass
class Op:
    """`inputs` are positions in the recording's graph."""

    name: str
    type: str
    inputs: list[int]
    slots: list[int] = field(default_factory=list)
    stack: int | None = None
    device: str | None = None
    tensor_ids: list[int] = field(default_factory=list)


class ExportedGraph:
    """`tensors` holds the op and the slot at each position, and `results` the positions that a call returns."""

    def __init__(self, row: Row, nodes: list[Row], sites: dict[int, Row], results: list[int]) -> None:
        self.id, self.name = f"graph-{row['id']}", row["name"]
        self.op_type = f"__inference_{row['name'] or 'graph'}_{row['id']}"
        self.tensors: dict[int, tuple[Op, int]] = {}
        self._ops: dict[str, Op] = {}
        self._repeats: dict[str, Iterator[int]] = {}
        arguments = {at for node in nodes for at in node["inputs"] or () if -limits.OUTPUTS < at < 0}
        for position in range(-1, min(arguments, default=0) - 1, -1):
            self.tensors[position] = self._add(Op(f"argument_{-1 - position}", "Placeholder", [], [0])), 0
        latest: dict[str, Op] = {}
        for node in nodes:
            site = sites[node["site"]]
            name, slot = node_name(site), site["slot"]
            if name not in latest or slot is None or slot in latest[name].slots:
                latest[name] = self._add(Op(name, site["op"], node["inputs"] or [], [], site["stack"], site["device"]))
            if slot is not None:
                latest[name].slots.append(slot)
                self.tensors[node["position"]] = latest[name], slot
        self.results = [position for position in results if position in self.tensors]
        for position in self.results:
            self._add(Op("Identity", "Identity", [position], [0]))
        # A call's own stack is not recorded, so it shows that of the first op.
        self.stack = next((op.stack for op in self._ops.values() if op.stack is not None), None)

    def write(self, files: DumpFiles, outer: str | None, tensor_ids: Iterator[int]) -> None:
        files.write("graphs", debugged_graph={"graph_id": self.id, "graph_name": self.name, "outer_context_id": outer})
        for op in self._ops.values():
            op.tensor_ids = list(itertools.islice(tensor_ids, max(op.slots, default=-1) + 1))
            inputs = [self.tensors[at] for at in op.inputs if at in self.tensors]
            made = {
                "op_type": op.type,
                "op_name": op.name,
                "graph_id": self.id,
                "graph_name": self.name,
                "input_names": [f"{given.name}:{slot}" for given, slot in inputs],
                "num_outputs": len(op.tensor_ids),
                "output_tensor_ids": op.tensor_ids,
                "code_location": files.location(op.stack),
            }
            files.write("graphs", graph_op_creation=made)

    def _add(self, op: Op) -> Op:
        op.name = stem = op.name.replace(":", "_")
        while op.name in self._ops:
            op.name = f"{stem}_{next(self._repeats.setdefault(stem, itertools.count(1)))}"
        self._ops[op.name] = op
        return op


def node_name(site: Row) -> str:
    return str(site["name"]).removesuffix(f":{site['slot']}")
