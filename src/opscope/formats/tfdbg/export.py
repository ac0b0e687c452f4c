"""Writes one process of a recording as a tfdbg2 dump, for TensorFlow's reader and TensorBoard's Debugger V2 page."""

import itertools
import json
import math
import struct
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opscope.formats import protos
from opscope.formats.opening import V2_PREFIX
from opscope.formats.tfdbg.measures import Mode
from opscope.formats.tfdbg.v2_records import STREAMS
from opscope.formats.tfrecord import framed
from opscope.recording.errors import OpscopeError
from opscope.recording.parts import Part
from opscope.recording.reader import Reader, Row
from opscope.recording.version import __version__

_BATCH = 100_000
_TICK = 1e-6  # readers order records by wall time, so each gets one of its own
_ROOT = "root"
_FLOAT64 = protos.DTYPES.index("float64")
_COLUMNS = "seq, site, time, inputs, shape, finite, nan, pos_inf, neg_inf, attributes, call"


@dataclass(frozen=True)
class Exported:
    """What was written."""

    path: str
    executions: int
    traces: int
    attempt: int
    rank: int


@dataclass
class _Op:
    name: str
    site: Row
    inputs: list[int]
    slots: list[int] = field(default_factory=list)


@dataclass
class _Graph:
    """`tensors` holds the op and the slot at each position, and `results` the positions that a call returns."""

    row: Row
    tensors: dict[int, tuple[_Op, int]] = field(default_factory=dict)
    ids: dict[int, int] = field(default_factory=dict)
    results: list[int] = field(default_factory=list)


def export(reader: Reader, part: Part, folder: Path, steps: range | None) -> Exported:
    started = part.facts.get("started") or time.time()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise OpscopeError(f"{folder} is not empty; export into a new folder")
        with ExitStack() as stack:
            prefix = folder / f"{V2_PREFIX}{int(started)}.opscope"
            files = {name: stack.enter_context(open(f"{prefix}.{name}", "xb")) for name in (*STREAMS, "metadata")}
            writer = _Writer(reader, part, files, started)
            writer.write_events(steps)
    except OSError as error:
        raise OpscopeError(f"cannot write {folder}: {error.strerror}") from None
    return Exported(
        str(folder), writer.counts["execution"], writer.counts["graph_execution_traces"], part.attempt, part.rank
    )


class _Writer:
    def __init__(self, reader: Reader, part: Part, files: dict[str, Any], started: float) -> None:
        self._reader, self._part, self._files = reader, part, files
        self._own = f"attempt = {part.attempt} AND rank = {part.rank}"
        self._started = self._now = started
        self.counts = dict.fromkeys(files, 0)
        self._sites, self._frames, self._stacks = (
            {row["id"]: row for row in self._rows(t)} for t in ("sites", "frames", "stacks")
        )
        self._locations: dict[int, bytes] = {}
        self._written_frames: set[int] = set()
        self._devices: dict[str, int] = {}
        self._tensor_ids = itertools.count(1)
        self._write_metadata()
        self._file_index = self._write_sources()
        self._graphs: dict[int, _Graph] = {}
        self._site_places: dict[int, tuple[_Graph, int]] = {}
        self._write_graphs()

    def write_events(self, steps: range | None) -> None:
        within = "true" if steps is None else f"step >= {steps.start} AND step < {steps.stop}"
        calls = {row["seq"]: row for row in self._rows("calls", within, "seq, graph, arguments")}
        events = (event for event in self._events(within) if event["site"] in self._sites)
        for (call, _), run in itertools.groupby(
            events, lambda event: (event["call"], event["call"] is None and event["time"])
        ):
            if call in calls and calls[call]["graph"] in self._graphs:
                self._write_call(calls[call], run)
                continue
            outputs: list[Row] = []
            for event in run:
                if call is not None and self._part.is_foreign and event["site"] in self._site_places:
                    self._write_trace(*self._site_places[event["site"]], event)
                    continue
                if outputs and not self._is_next_output(outputs[-1], event):
                    self._write_op(outputs)
                    outputs = []
                outputs.append(event)
            if outputs:
                self._write_op(outputs)

    def _events(self, within: str) -> Iterator[Row]:
        (span,) = self._rows("events", within, "min(seq) AS first, max(seq) AS last")
        for start in range(span["first"], span["last"] + 1, _BATCH) if span["first"] is not None else ():
            yield from self._rows(
                "events", f"{within} AND seq >= {start} AND seq < {start + _BATCH} ORDER BY seq", _COLUMNS
            )

    def _rows(self, table: str, where: str = "true", columns: str = "*") -> list[Row]:
        return self._reader.query(f"SELECT {columns} FROM {table} WHERE {self._own} AND {where}")

    def _write(self, stream: str, **content: Any) -> None:
        self._files[stream].write(framed(protos.DebugEvent(wall_time=self._now, **content).SerializeToString()))
        self.counts[stream] += 1

    def _advance(self, event: Row) -> None:
        self._now = max(self._now + _TICK, self._started + (event["time"] or 0) / 1e9)

    def _write_metadata(self) -> None:
        framework, versions = self._part.facts.get("framework"), self._part.facts.get("versions", {})
        made_by = f"opscope {__version__}, from {framework} {versions.get(framework, '')}".strip()
        version = versions.get("tensorflow") if framework == "tensorflow" else None
        metadata = {"file_version": "debug.Event:1", "tfdbg_run_id": uuid.uuid4().hex[:8]}
        self._write("metadata", debug_metadata=metadata | {"tensorflow_version": version or made_by})

    def _write_sources(self) -> dict[int, int]:
        """TensorFlow's reader merges the repeats of a path before it counts positions, so each is written once."""
        positions: dict[tuple[str, str], int] = {}
        index = {}
        for row in self._rows("files", "true ORDER BY owner != 'user', id"):
            if (key := (row["host"] or "", row["path"])) not in positions:
                positions[key] = len(positions)
                lines = row["text"].split("\n") if row["text"] else []
                self._write("source_files", source_file={"host_name": key[0], "file_path": key[1], "lines": lines})
            index[row["id"]] = positions[key]
        self._host = next((host for host, _ in positions), "")
        return index

    def _location(self, stack: int | None) -> bytes:
        if stack is None or stack not in self._stacks:
            return b""
        if stack not in self._locations:
            keys = [
                key
                for key in self._stacks[stack]["frames"]
                if self._frames.get(key, {}).get("file") in self._file_index
            ]
            for key in sorted(set(keys) - self._written_frames):
                frame = self._frames[key]
                place = {
                    "file_index": self._file_index[frame["file"]],
                    "line": frame["line"],
                    "func": frame["function"],
                }
                self._write("stack_frames", stack_frame_with_id={"id": f"f{key}", "file_line_col": place})
            self._written_frames.update(keys)
            location = protos.CodeLocation(host_name=self._host, stack_frame_ids=[f"f{key}" for key in keys])
            self._locations[stack] = location.SerializeToString()
        return self._locations[stack]

    def _device(self, name: str | None) -> int:
        if (name := name or "unknown") not in self._devices:
            self._devices[name] = len(self._devices) + 1
            self._write("graphs", debugged_device={"device_name": name, "device_id": self._devices[name]})
        return self._devices[name]

    def _write_graphs(self) -> None:
        graphs = {row["id"]: _Graph(row) for row in self._rows("graphs", "true ORDER BY id")}
        nodes = self._rows("nodes", "true ORDER BY graph, position")
        for key, own in itertools.groupby(nodes, lambda node: node["graph"]):
            if key in graphs:
                self._name_ops(graphs[key], [node for node in own if node["site"] in self._sites])
        for row in self._results():
            if row["graph"] in graphs and row["position"] in graphs[row["graph"]].tensors:
                graphs[row["graph"]].results.append(row["position"])
        needs_root = bool(graphs) and not self._part.is_foreign
        if needs_root:
            self._write("graphs", debugged_graph={"graph_id": _ROOT})
        for key, graph in graphs.items():
            # A graph must follow its outer graph.
            outer = f"graph-{graph.row['parent']}" if graph.row["parent"] in self._graphs else _ROOT * needs_root
            described = {"graph_id": f"graph-{key}", "graph_name": graph.row["name"], "outer_context_id": outer}
            self._write("graphs", debugged_graph=described)
            self._graphs[key] = graph
            self._write_ops(graph)

    def _name_ops(self, graph: _Graph, nodes: list[Row]) -> None:
        """An op's name must be unique in its graph, and hold no colon."""
        latest: dict[str, _Op] = {}
        taken: set[str] = set()

        def add(name: str, site: Row, inputs: list[int]) -> _Op:
            names = (name.replace(":", "_") + f"_{number}" * bool(number) for number in itertools.count())
            taken.add(unique := next(each for each in names if each not in taken))
            return _Op(unique, site, inputs)

        lowest = min((at for node in nodes for at in node["inputs"] or ()), default=0)
        for position in range(-1, lowest - 1, -1):
            graph.tensors[position] = add(f"argument_{-1 - position}", {"op": "Placeholder", "stack": None}, []), 0
            graph.tensors[position][0].slots.append(0)
        for node in nodes:
            site = self._sites[node["site"]]
            name, slot = _node_name(site), site["slot"]
            if name not in latest or slot is None or slot in latest[name].slots:
                latest[name] = add(name, site, node["inputs"] or [])
            latest[name].slots += [] if slot is None else [slot]
            graph.tensors[node["position"]] = latest[name], slot or 0
            self._site_places.setdefault(node["site"], (graph, node["position"]))

    def _write_ops(self, graph: _Graph) -> None:
        ops = list({op.name: op for op, _ in graph.tensors.values()}.values())
        taken = {op.name for op in ops}
        names = (name for at in itertools.count() if (name := f"Identity_{at}") not in taken)
        ops += [_Op(next(names), {"op": "Identity", "stack": None}, [position], [0]) for position in graph.results]
        ids = {}
        for op in ops:
            ids[op.name] = [next(self._tensor_ids) for _ in range(max(op.slots, default=-1) + 1)]
            inputs = [graph.tensors[at] for at in op.inputs if at in graph.tensors]
            made = {
                "op_type": op.site["op"],
                "op_name": op.name,
                "graph_id": f"graph-{graph.row['id']}",
                "num_outputs": len(ids[op.name]),
                "output_tensor_ids": ids[op.name],
                "graph_name": graph.row["name"],
                "input_names": [f"{given.name}:{slot}" for given, slot in inputs if given.slots],
                "code_location": self._location(op.site["stack"]),
            }
            self._write("graphs", graph_op_creation=made)
        graph.ids = {position: ids[op.name][slot] for position, (op, slot) in graph.tensors.items() if op.slots}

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

    def _write_call(self, call: Row, events: Iterator[Row]) -> None:
        graph, by_position = self._graphs[call["graph"]], {}
        for event in events:
            by_position[event["seq"] - call["seq"]] = event
            self._write_trace(graph, event["seq"] - call["seq"], event)
        unrun = dict.fromkeys(("seq", "site", "finite", "time"))
        outputs = [by_position.get(position, unrun) for position in graph.results]
        op = f"__inference_{graph.row['name'] or 'graph'}_{graph.row['id']}"
        arguments = [-1 if seq is None else seq for seq in call["arguments"] or ()]
        # A call's own stack is not recorded, so it shows that of its first op.
        first = next((op.site["stack"] for op, _ in graph.tensors.values() if op.site["stack"] is not None), None)
        self._now += _TICK
        self._write_execution(op, first, arguments, outputs, f"graph-{graph.row['id']}")

    def _write_trace(self, graph: _Graph, position: int, event: Row) -> None:
        if position not in graph.ids:
            return
        (op, slot), mode = graph.tensors[position], _mode([event])
        self._advance(event)
        trace = {
            "tfdbg_context_id": f"graph-{graph.row['id']}",
            "op_name": op.name,
            "output_slot": slot,
            "tensor_debug_mode": mode,
            "tensor_proto": _summary(mode, graph.ids[position], event),
            "device_name": op.site["device"],
        }
        self._write("graph_execution_traces", graph_execution_trace=trace)

    def _is_next_output(self, before: Row, event: Row) -> bool:
        one, other = self._sites[before["site"]], self._sites[event["site"]]
        return (other["slot"] or 0) > (one["slot"] or 0) and _node_name(one) == _node_name(other)

    def _write_op(self, events: list[Row]) -> None:
        site = self._sites[events[0]["site"]]
        inputs = list(dict.fromkeys(seq for event in events[1:] for seq in event["inputs"] or ()))
        own = events[0]["inputs"] or []
        self._advance(events[0])
        outputs = [] if site["slot"] is None else events
        self._write_execution(site["op"], site["stack"], own + [seq for seq in inputs if seq not in own], outputs, None)

    def _write_execution(
        self, op: str, stack: int | None, inputs: list[int], outputs: list[Row], graph: str | None
    ) -> None:
        mode = _mode(outputs)
        execution = {
            "op_type": op,
            "graph_id": graph,
            "num_outputs": len(outputs),
            "tensor_debug_mode": mode,
            "input_tensor_ids": inputs,
            "code_location": self._location(stack),
            "output_tensor_ids": [-2 if event["seq"] is None else event["seq"] for event in outputs],
            "output_tensor_device_ids": [
                self._device(self._sites.get(event["site"], {}).get("device")) for event in outputs
            ],
            "tensor_protos": [] if mode == Mode.NO_TENSOR else [_summary(mode, -1, event) for event in outputs],
        }
        self._write("execution", execution=execution)


def _node_name(site: Row) -> str:
    return str(site["name"]).removesuffix(f":{site['slot']}")


def _elements(event: Row) -> int | None:
    if event["shape"] is None:
        size = json.loads(event["attributes"] or "{}").get("elements")  # as a dump gives it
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
