"""Writes one process of a recording as a tfdbg2 dump, for TensorFlow's reader and TensorBoard's Debugger V2 page."""

import itertools
import math
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from opscope.formats import protos
from opscope.formats.opening import V2_PREFIX
from opscope.formats.tfdbg.export_files import DumpFiles
from opscope.formats.tfdbg.export_graphs import ExportedGraph, node_name
from opscope.formats.tfdbg.measures import Mode
from opscope.formats.tfdbg.v2_records import STREAMS
from opscope.recording.access import create, mode_for
from opscope.recording.attributes import attributes_of
from opscope.recording.errors import OpscopeError, file_errors
from opscope.recording.parts import Part
from opscope.recording.reader import Reader, Row

_BATCH = 100_000
_ROOT = "root"
_FLOAT64 = protos.DTYPES.index("float64")
_COLUMNS = "seq, site, step, time, inputs, shape, finite, nan, pos_inf, neg_inf, attributes, call"
# Tensor ids for an argument that no recorded op made, and for a result in a branch that did not run.
_UNKNOWN_ARGUMENT = -1
_UNRUN_RESULT: Row = {"seq": -2, "site": None, "finite": None}


@dataclass(frozen=True)
class Exported:
    """What was written."""

    path: str
    executions: int
    traces: int
    attempt: int
    rank: int


def export(reader: Reader, part: Part, folder: Path, steps: range | None) -> Exported:
    started = part.facts.get("started") or time.time()
    with file_errors("write", folder):
        folder.mkdir(mode_for(folder, reader.originals), parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise OpscopeError(f"{folder} is not empty; export into a new folder")
        with ExitStack() as stack:
            prefix = folder / f"{V2_PREFIX}{int(started)}.opscope"
            names = (*STREAMS, "metadata")
            mode = mode_for(prefix, reader.originals)
            files = {name: stack.enter_context(create(f"{prefix}.{name}", mode, "xb")) for name in names}
            exporter = _Exporter(reader, part, files, started)
            exporter.write_events("true" if steps is None else f"step >= {steps.start} AND step < {steps.stop}")
    counts = exporter.files.counts
    return Exported(str(folder), counts["execution"], counts["graph_execution_traces"], part.attempt, part.rank)


class _Exporter:
    def __init__(self, reader: Reader, part: Part, files: dict[str, BinaryIO], started: float) -> None:
        self._reader, self._part = reader, part
        self._own = f"attempt = {part.attempt} AND rank = {part.rank}"
        self._sites = {row["id"]: row for row in self._rows("sites")}
        self._graphs: dict[int, ExportedGraph] = {}
        self._places: dict[int, tuple[ExportedGraph, int]] = {}  # by site, for a dump, whose traces have no calls
        self.files = DumpFiles(files, self._rows, started)
        self.files.describe(part.facts)
        self._write_graphs()

    def write_events(self, within: str) -> None:
        calls = {row["seq"]: row for row in self._rows("calls", within, "seq, graph, arguments")}
        for call, events in itertools.groupby(self._events(within), lambda event: event["call"]):
            if call in calls and calls[call]["graph"] in self._graphs:
                self._write_call(calls[call], events)
            elif call is not None and self._part.is_foreign:
                for event in events:
                    self._write_trace(*self._places[event["site"]], event)
            else:
                for outputs in self._by_op(events):
                    self._write_op(outputs)

    def _rows(self, table: str, where: str = "true", columns: str = "*") -> list[Row]:
        return self._reader.query(f"SELECT {columns} FROM {table} WHERE {self._own} AND {where}")

    def _events(self, within: str) -> Iterator[Row]:
        for block in self._rows("events", f"{within} ORDER BY 1", f"DISTINCT seq // {_BATCH} * {_BATCH} AS start"):
            start = block["start"]
            batch = f"{within} AND seq >= {start} AND seq < {start + _BATCH} ORDER BY seq"
            yield from (event for event in self._rows("events", batch, _COLUMNS) if event["site"] in self._sites)

    def _by_op(self, events: Iterable[Row]) -> Iterator[list[Row]]:
        """The outputs of one op are consecutive, share a time, and have rising slots."""
        outputs: list[Row] = []
        for event in events:
            if outputs:
                before, site = self._sites[outputs[-1]["site"]], self._sites[event["site"]]
                is_same = outputs[-1]["time"] == event["time"] and node_name(before) == node_name(site)
                if not is_same or (site["slot"] or 0) <= (before["slot"] or 0):
                    yield outputs
                    outputs = []
            outputs.append(event)
        yield from [outputs] if outputs else ()

    def _write_graphs(self) -> None:
        nodes, results = defaultdict(list), defaultdict(list)
        for node in self._rows("nodes", "true ORDER BY position"):
            if node["site"] in self._sites:
                nodes[node["graph"]].append(node)
        for row in self._results():
            results[row["graph"]].append(row["position"])
        rows, tensor_ids = self._rows("graphs", "true ORDER BY id"), itertools.count(1)
        root = _ROOT if rows and not self._part.is_foreign else None
        if root:
            self.files.write("graphs", debugged_graph={"graph_id": root})
        for row in rows:
            graph = ExportedGraph(row, nodes[row["id"]], self._sites, results[row["id"]])
            # TensorFlow's reader needs a graph's outer graph to come first.
            graph.write(self.files, outer.id if (outer := self._graphs.get(row["parent"])) else root, tensor_ids)
            self._graphs[row["id"]] = graph
            self._places |= {node["site"]: (graph, node["position"]) for node in nodes[row["id"]]}

    def _results(self) -> list[Row]:
        """A recording does not list what a graph returns, but shows which of its tensors were used outside it."""
        if not self._part.has_rows("calls"):
            return []
        return self._reader.query(f"""
            SELECT DISTINCT c.graph, used.seq - c.seq AS position FROM (
                SELECT unnest(inputs) AS seq FROM events WHERE {self._own} AND call IS NULL
                UNION SELECT unnest(arguments) FROM calls WHERE {self._own}
                UNION SELECT seq FROM harms WHERE {self._own}
            ) used ASOF JOIN (FROM calls WHERE {self._own}) c ON used.seq >= c.seq ORDER BY ALL""")

    def _write_call(self, call: Row, events: Iterable[Row]) -> None:
        graph = self._graphs[call["graph"]]
        by_position = {event["seq"] - call["seq"]: event for event in events}
        for position, event in by_position.items():
            self._write_trace(graph, position, event)
        self.files.advance(event)
        outputs = [by_position.get(position, _UNRUN_RESULT) for position in graph.results]
        arguments = [_UNKNOWN_ARGUMENT if seq is None else seq for seq in call["arguments"] or ()]
        self._write_execution({"op_type": graph.op_type, "graph_id": graph.id}, graph.stack, arguments, outputs)

    def _write_trace(self, graph: ExportedGraph, position: int, event: Row) -> None:
        if position not in graph.tensors:
            return
        (op, slot), mode = graph.tensors[position], _mode([event])
        trace = {
            "tfdbg_context_id": graph.id,
            "op_name": op.name,
            "output_slot": slot,
            "tensor_debug_mode": mode,
            "tensor_proto": _summary(mode, op.tensor_ids[slot], event),
            "device_name": op.device,
        }
        self.files.advance(event)
        self.files.write("graph_execution_traces", graph_execution_trace=trace)

    def _write_op(self, events: list[Row]) -> None:
        site, inputs = self._sites[events[0]["site"]], events[0]["inputs"] or []
        further = dict.fromkeys(seq for event in events[1:] for seq in event["inputs"] or ())
        inputs = inputs + sorted(further.keys() - inputs)
        self.files.advance(events[0])
        self._write_execution({"op_type": site["op"]}, site["stack"], inputs, [] if site["slot"] is None else events)

    def _write_execution(self, what: Row, stack: int | None, inputs: list[int], outputs: list[Row]) -> None:
        mode = _mode(outputs)
        devices = [self._sites.get(event["site"], {}).get("device") for event in outputs]
        execution = what | {
            "num_outputs": len(outputs),
            "input_tensor_ids": inputs,
            "output_tensor_ids": [event["seq"] for event in outputs],
            "output_tensor_device_ids": list(map(self.files.device, devices)),
            "tensor_debug_mode": mode,
            "tensor_protos": [] if mode == Mode.NO_TENSOR else [_summary(mode, -1, event) for event in outputs],
            "code_location": self.files.location(stack),
        }
        self.files.write("execution", execution=execution)


def _elements(event: Row) -> int | None:
    if event["shape"] is None:
        size = attributes_of(event["attributes"]).get("elements")  # as a dump gives it
        return size if isinstance(size, int) else None
    return math.prod(event["shape"]) if all(length is not None and length >= 0 for length in event["shape"]) else None


def _mode(events: list[Row]) -> Mode:
    """The richest mode that these can fill. FULL_HEALTH also counts signs, which a recording does not."""
    if not (measured := [event for event in events if event["finite"] is not None]):
        return Mode.NO_TENSOR
    has_counts = all(
        event["finite"] or None not in (event["nan"], event["pos_inf"], event["neg_inf"]) for event in measured
    )
    return Mode.CONCISE_HEALTH if has_counts and None not in map(_elements, measured) else Mode.CURT_HEALTH


def _summary(mode: Mode, tensor_id: int, event: Row) -> dict[str, Any]:
    if mode == Mode.NO_TENSOR:
        return {"dtype": _FLOAT64, "tensor_shape": {"dim": [{"size": 0}]}}
    if event["finite"] is None:
        return {}
    counts = [_elements(event), *(event[name] or 0 for name in ("neg_inf", "pos_inf", "nan"))]
    vector = [tensor_id, *(counts if mode == Mode.CONCISE_HEALTH else [not event["finite"]])]
    content = struct.pack(f"<{len(vector)}d", *vector)
    return {"dtype": _FLOAT64, "tensor_shape": {"dim": [{"size": len(vector)}]}, "tensor_content": content}
