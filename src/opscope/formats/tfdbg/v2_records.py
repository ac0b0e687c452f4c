"""Decodes the records of one tfdbg2 run as they arrive, into a structure and columns."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from opscope.formats import limits, protos
from opscope.formats.structure import Graph, Node, Site, Structure
from opscope.formats.tensor_protos import Malformed
from opscope.formats.tfdbg import measures
from opscope.formats.tfdbg.measures import UNMEASURED, Measure, Mode
from opscope.formats.tfdbg.v2_templates import Templates, summary_key
from opscope.formats.tfdbg.wiring import Wiring
from opscope.formats.tfrecord import RecordFile
from opscope.recording.errors import OpscopeError

# Each refers to the ones before it, though any can run ahead of the others.
STREAMS = ("source_files", "stack_frames", "graphs", "graph_execution_traces", "execution")
FUNCTION = re.compile(r"__(?:inference|forward|backward)_(.*)_\d+", re.DOTALL)

_MOST_WITHOUT_IDS = 64
_LATEST_TIME = 2.0**33


@dataclass
class Traces:
    time: "array[float]" = field(default_factory=lambda: array("d"))
    site: "array[int]" = field(default_factory=lambda: array("q"))
    measure: "array[int]" = field(default_factory=lambda: array("q"))


class Executed(NamedTuple):
    """`outputs` holds a site and a measure for each output, or one for an op that has none."""

    time: float
    step: int
    node: Node
    inputs: list[int]
    output_ids: list[int]
    outputs: list[tuple[int, int]]


class FileSet:
    """The files of one writer. A missing one is looked for again at each update."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self.files: dict[str, RecordFile] = {}
        self.sources: list[int] = []
        self.traces = Traces()

    def file(self, stream: str) -> RecordFile | None:
        path = self.prefix.with_name(f"{self.prefix.name}.{stream}")
        if stream not in self.files and path.is_file():
            self.files[stream] = RecordFile(path)
        return self.files.get(stream)


class Records:
    def __init__(self) -> None:
        self.structure = Structure()
        self.sets: dict[Path, FileSet] = {}
        self.measures: list[Measure] = [UNMEASURED]
        self.executed: list[Executed] = []
        self.modes: set[int] = set()
        self.malformed: Counter[str] = Counter()
        self.frame_times: dict[str, float] = {}
        self.stack_frames: dict[int, list[str]] = {}
        self.unresolved: set[int] = set()
        self.host: str | None = None
        self._frames: dict[str, tuple[FileSet, Any]] = {}
        self._frame_ids: dict[str, int] = {}
        self._stacks: dict[bytes, int] = {}
        self._graphs: dict[str, Graph] = {}
        self._devices: dict[int, str] = {}
        self._eager: dict[tuple[str, bytes], Node] = {}
        self._slots: dict[tuple[Node, int], list[int]] = {}
        self._callee_ids: dict[Node, str] = {}
        self._device_ids: dict[Site, int] = {}
        self._traced: dict[tuple[str, str, int], Site] = {}
        self._summaries: defaultdict[int, dict[bytes, int]] = defaultdict(dict)
        self._templates = Templates(self._summaries)

    def update(self) -> None:
        """Read what is new."""
        handlers: dict[str, Callable[..., None]] = {
            "source_files": self._source,
            "stack_frames": self._frame,
            "graphs": self._graph_event,
            "execution": self._execution,
        }
        self._slots.clear()
        for stream in STREAMS:
            for file_set in self.sets.values():
                if (file := file_set.file(stream)) is None:
                    continue
                try:
                    if stream in handlers:
                        self._read(file_set, file, handlers[stream])
                    else:
                        self._read_traces(file_set.traces, file)
                except limits.PastLimit as error:
                    raise limits.naming(file.path, error) from None
        self._resolve()

    def _read(self, file_set: FileSet, file: RecordFile, handle: Callable[..., None]) -> None:
        for offset, payload in file.read():
            try:
                handle(protos.DebugEvent.FromString(payload), file_set, file, offset)
            except (DecodeError, Malformed):
                self.malformed[file.path.suffix] += 1
                if handle == self._source:
                    file_set.sources.append(-1)

    def _source(self, event: Any, file_set: FileSet, file: RecordFile, offset: int) -> None:
        source = _part(event, "source_file")
        self.host = self.host or source.host_name
        text = "\n".join(source.lines) or None
        key = self.structure.stacks.file(source.host_name, source.file_path, text)
        # A frame names its file by position, which means nothing once a record before it is lost.
        file_set.sources.append(-1 if any(at < offset for at in file.corrupt_at) else key)

    def _frame(self, event: Any, file_set: FileSet, *_: object) -> None:
        frame = _part(event, "stack_frame_with_id")
        self._frames[frame.id] = file_set, frame.file_line_col
        self.frame_times[frame.id] = event.wall_time

    def _graph_event(self, event: Any, *_: object) -> None:
        if event.HasField("debugged_device"):
            self._devices[event.debugged_device.device_id] = event.debugged_device.device_name
        elif event.HasField("debugged_graph"):
            described = event.debugged_graph
            outer = self._graph(described.outer_context_id) if described.outer_context_id else None
            self.structure.announce(self._graph(described.graph_id), described.graph_name or None, outer)
        elif event.HasField("graph_op_creation"):
            made, structure = event.graph_op_creation, self.structure
            _check_outputs(made.num_outputs, made.output_tensor_ids)
            graph, stack = self._graph(made.graph_id), self._stack(made.code_location)
            graph.name = graph.name or made.graph_name or None
            inputs = [self._named(graph, name) for name in made.input_names]
            node = structure.define(graph, made.op_name, made.op_type, made.num_outputs)
            node.inputs, node.stack = inputs, stack

    def _named(self, graph: Graph, name: str) -> Site:
        match = re.fullmatch(r"(.*):([0-9]{1,9})", name, re.DOTALL)
        return self.structure.site(
            self.structure.node(graph, match[1] if match else name), int(match[2]) if match else 0
        )

    def _graph(self, key: str) -> Graph:
        if key not in self._graphs:
            self._graphs[key] = self.structure.graph()
        return self._graphs[key]

    def _stack(self, location: bytes) -> int:
        if location not in self._stacks:
            frames = list(protos.CodeLocation.FromString(location).stack_frame_ids)
            limits.check(len(frames), limits.STACK_FRAMES, "the number of frames in a stack")
            key = self._stacks[location] = self.structure.stacks.reserve()
            self.stack_frames[key] = frames
            self.unresolved.add(key)
        return self._stacks[location]

    def _read_traces(self, traces: Traces, file: RecordFile) -> None:
        add_time, add_site, add_measure = traces.time.append, traces.site.append, traces.measure.append
        recognise = self._templates.recognise
        for offset, payload in file.read():
            if (known := recognise(payload)) is None:
                try:
                    event = protos.DebugEvent.FromString(payload)
                    trace = _part(event, "graph_execution_trace")
                    known = event.wall_time, *self._trace(trace, file, offset)
                except (DecodeError, Malformed):
                    self.malformed[file.path.suffix] += 1
                    continue
                self._templates.learn(payload, trace, known[1])
            time, site, measure = known
            add_time(time if 0 <= time < _LATEST_TIME else 0)
            add_site(site)
            add_measure(measure)

    def _trace(self, trace: Any, file: RecordFile, offset: int) -> tuple[int, int]:
        key = trace.tfdbg_context_id, trace.op_name, trace.output_slot
        measure = self._measure(trace.tensor_debug_mode, trace.tensor_proto, file, offset, None)
        if (site := self._traced.get(key)) is None:
            if key[2] < 0:
                raise Malformed
            site = self._traced[key] = self.structure.site(self.structure.node(self._graph(key[0]), key[1]), key[2])
            site.dtype, site.device = self.measures[measure].dtype, trace.device_name or None
        return site.id, measure

    def _execution(self, event: Any, _: FileSet, file: RecordFile, offset: int) -> None:
        ran = _part(event, "execution")
        op, mode, count = ran.op_type, ran.tensor_debug_mode, ran.num_outputs
        _check_outputs(count, ran.output_tensor_ids)
        if (node := self._eager.get(key := (op, ran.code_location))) is None:
            node = self._eager[key] = Node(None, op, op, stack=self._stack(key[1]))
            if FUNCTION.fullmatch(op):
                self._callee_ids[node] = ran.graph_id
                self._find_callee(node)
        self.modes.add(mode)
        found = [self._measure(mode, proto, file, offset, at) for at, proto in enumerate(ran.tensor_protos)]
        if len(found) != count:
            found = self._placed(node, found, count)
        outputs, devices = [], list(ran.output_tensor_device_ids)
        for slot, measure in enumerate(found):
            dtype, device = self.measures[measure].dtype, devices[slot] if slot < len(devices) else 0
            if (site := node.sites.get((slot, (dtype, device)))) is None:
                site = self.structure.site(node, slot, (dtype, device))
                site.dtype, self._device_ids[site] = dtype, device
            outputs.append((site.id, measure))
        time = event.wall_time if 0 <= event.wall_time < _LATEST_TIME else 0
        outputs = outputs or [(self.structure.site(node, None).id, 0)]
        self.executed.append(
            Executed(time, event.step, node, ran.input_tensor_ids[:], ran.output_tensor_ids[:count], outputs)
        )

    def _placed(self, node: Node, found: list[int], count: int) -> list[int]:
        """An output that was left out has no entry, so the entries must be matched to the slots."""
        if (node, len(found)) not in self._slots:
            slots = list(range(count))[-len(found) if node.op.startswith("TensorList") else 0 :]
            if found and node.callee and node.op.startswith("__forward_"):  # its own results come first
                slots = slots[: min(len(Wiring(self.structure, set()).results(node.callee)), len(found))]
            elif found and node.callee:
                wiring = Wiring(self.structure, set(self._traced.values()))
                results = enumerate(wiring.results(node.callee))
                slots = [at for at, result in results if wiring.origins(result, False).traced]
                slots = slots if len(slots) == len(found) else []
            self._slots[node, len(found)] = slots
        by_slot = dict(zip(self._slots[node, len(found)], found, strict=False))
        return [by_slot.get(slot, 0) for slot in range(count)]

    def _measure(self, mode: int, proto: Any, file: RecordFile, offset: int, position: int | None) -> int:
        self.modes.add(mode)
        if mode == Mode.FULL_TENSOR:
            self.measures.append(measures.of_tensor(proto, partial(_tensor_again, file, offset, position)))
            return len(self.measures) - 1
        known, content = self._summaries[mode], proto.tensor_content
        key = summary_key(content) if content else proto.SerializeToString() * bool(proto.double_val)
        if key not in known:
            self.measures.append(measures.of_summary(mode, proto))
            known[key] = len(self.measures) - 1
        return known[key]

    def _resolve(self) -> None:
        """Join up what arrived out of order."""
        for graph in self.structure.graphs:
            depth, outer = 0, graph.parent
            while outer and depth <= limits.NESTING:
                depth, outer = depth + 1, outer.parent
            if depth > limits.NESTING:
                prefix = next(iter(self.sets))
                raise OpscopeError(f"cannot read {prefix}.graphs: graphs nest past the limit of {limits.NESTING}")
        stacks = self.structure.stacks
        for key, (file_set, place) in list(self._frames.items()):
            if 0 <= place.file_index < len(file_set.sources) and (file := file_set.sources[place.file_index]) >= 0:
                self._frame_ids[key] = stacks.frame(file, place.line, place.func)
                del self._frames[key]
        for stack in list(self.unresolved):
            # A frame in a file that has not arrived is left out: the user's files are among the first to be written.
            keys = self.stack_frames[stack]
            unplaced = [self._frames[key][1].func for key in keys if key in self._frames]
            stacks.fill(stack, [self._frame_ids.get(key) for key in keys if key not in self._frames], unplaced)
            if all(map(self._frame_ids.__contains__, keys)):
                self.unresolved.remove(stack)
        for site, device in self._device_ids.items():
            site.device = self._devices.get(device)
        for node in self._callee_ids:
            self._find_callee(node)

    def _find_callee(self, node: Node) -> None:
        """The halves of a differentiated function have no graph id, but keep the graph's name within their own."""
        if key := self._callee_ids[node]:
            node.callee = self._graph(key)
        elif node.callee is None and (match := FUNCTION.fullmatch(node.op)):
            node.callee = next((graph for graph in reversed(self.structure.graphs) if graph.name == match[1]), None)


def _check_outputs(count: int, tensor_ids: Sequence[int]) -> None:
    """Each output has an id, so a small record cannot stand for a great many."""
    limits.check(count, limits.OUTPUTS, "the number of outputs of an op")
    if count > len(tensor_ids) + _MOST_WITHOUT_IDS:
        raise Malformed


def _part(event: Any, name: str) -> Any:
    if not event.HasField(name):
        raise Malformed
    return getattr(event, name)


def _tensor_again(file: RecordFile, offset: int, position: int | None) -> Any:
    event = protos.DebugEvent.FromString(file.read_at(offset))
    return event.graph_execution_trace.tensor_proto if position is None else event.execution.tensor_protos[position]
