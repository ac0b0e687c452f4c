"""Presents a tfdbg v1 dump as a recording. Each `Session.run` is one step."""

import bisect
import itertools
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opscope.formats import graph_defs, limits
from opscope.formats.opening import V1_PREFIX, V1_RUN_PREFIX
from opscope.formats.structure import UNKNOWN_OP, Graph, Site, Structure
from opscope.formats.tensor_protos import Malformed
from opscope.formats.tfdbg import v1_files
from opscope.formats.tfdbg.measures import UNMEASURED, Measure
from opscope.formats.tfdbg.tables import part_of
from opscope.formats.tfdbg.timeline import Drops, Timeline
from opscope.formats.tfdbg.v1_files import TensorFile
from opscope.recording.parts import Part

_METADATA = re.compile(r"_tfdbg_core_metadata_.*_([0-9]{1,16})(-[0-9]+)?")
_GRAPH_PREFIX = "_tfdbg_graph_"
# Where several debug ops watched one tensor, the most telling gives its measure.
_MOST_TELLING = ("DebugIdentity", "DebugNumericSummary", "DebugNanCount")
_SETTINGS = {"global_step": "global_step", "input_names": "feeds", "output_names": "fetches", "target_nodes": "targets"}


@dataclass
class _Folder:
    """What one folder holds: usually one `Session.run`, but several may have been pointed at it."""

    runs: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    partitions: list[list[Any]] = field(default_factory=list)
    tensors: list[tuple[TensorFile, str, Measure]] = field(default_factory=list)


@dataclass
class _Step:
    graph: Graph
    metadata: dict[str, Any]
    events: list[tuple[TensorFile, Site, Measure]] = field(default_factory=list)


class SessionDump:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._root = path.absolute()
        self._decoded: dict[tuple[str, int, int], Any] = {}
        self._listed: dict[tuple[str, int, int], Any] = {}
        self._unreadable: list[str] = []
        self._parts: list[Part] = []

    def parts(self) -> list[Part]:
        """Reads only the files that are new since the last call."""
        self._listed, self._unreadable = {}, []
        roots = [self._root, *sorted(path for path in self._root.glob(f"{V1_RUN_PREFIX}*") if path.is_dir())]
        try:
            folders = [self._folder(root) for root in roots if any(root.glob(f"{V1_PREFIX}*"))]
            if not self._parts or self._listed.keys() != self._decoded.keys():
                self._parts = [self._part(folders)]
        except limits.PastLimit as error:
            raise limits.naming(self.path, error) from None
        self._decoded = self._listed
        return self._parts

    def _read(self, entry: os.DirEntry[str], decode: Callable[..., Any], *arguments: Any) -> Any:
        key = entry.path, entry.stat().st_size, entry.stat().st_mtime_ns
        try:
            self._listed[key] = self._decoded[key] if key in self._decoded else decode(Path(entry), *arguments)
        except Malformed:
            self._listed[key] = None
        if self._listed[key] is None:
            self._unreadable.append(v1_files.as_text(entry.name))
        return self._listed[key]

    def _folder(self, root: Path) -> _Folder:
        folder = _Folder()
        with os.scandir(root) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if (match := _METADATA.fullmatch(entry.name)) and entry.is_file():
                folder.runs.append((int(match[1]), self._read(entry, _read_metadata) or {}))
            if not entry.name.startswith(v1_files.DEVICE_PREFIX) or not entry.is_dir():
                continue
            device = v1_files.device_name(entry.name)
            for name, file in v1_files.files_under(Path(entry)):
                if name.startswith(_GRAPH_PREFIX):
                    folder.partitions.append(self._read(file, v1_files.read_nodes) or [])
                elif (tensor := v1_files.parse_name(name)) is None:
                    self._read(file, lambda _: None)
                elif (measure := self._read(file, v1_files.read_measure, tensor.debug_op)) is not None:
                    folder.tensors.append((tensor, device, measure))
        folder.runs.sort(key=lambda run: run[0])
        return folder

    def _part(self, folders: list[_Folder]) -> Part:
        structure, graphs = Structure(), dict[object, Graph]()
        steps = [step for folder in folders for step in _steps(structure, graphs, folder)]
        events = [event for step in steps for event in step.events]
        started = min((tensor.time for tensor, *_ in events), default=0)
        sizes = np.array([len(step.events) for step in steps], np.int64)
        step_of = np.repeat(np.arange(len(steps)), sizes)
        timeline = Timeline(
            structure,
            [*(measure for *_, measure in events), UNMEASURED],
            site=np.array([site.id for _, site, _ in events], np.int64),
            measure=np.arange(len(events)),
            time=np.array([min(tensor.time - started, 2**50) * 1000 for tensor, *_ in events], np.int64),
            step=step_of,
            start=(np.cumsum(sizes) - sizes)[step_of],
            end=np.cumsum(sizes)[step_of],
            is_trace=np.ones(len(events), bool),
            execution=np.full(len(events), -1),
        )
        if self._unreadable:
            timeline.drops = Drops(set(timeline.start.tolist()), has_any=True)
        timeline.fetched, unseen = _fetches(steps, timeline)
        damage = (
            [f"{len(self._unreadable):,} of its files are cut, corrupt or misnamed, such as {self._unreadable[0]}"]
            if self._unreadable
            else []
        )
        if any(site.node.op == UNKNOWN_OP for _, site, _ in events):
            damage.append("its graph is missing, so some ops have no type and no inputs")
        gaps = [{"text": text, "hides_harm": True} for text in _blind_spots(events, unseen)]
        gaps.append({"text": "a v1 dump holds no stacks or source, so ops have no line", "hides_harm": False})
        last = steps[-1].metadata if steps else {}
        settings = {name: last[key] for key, name in _SETTINGS.items() if key in last}
        facts = {"started": started / 1e6 or None, "gaps": gaps, "settings": settings, "options": {"format": "tfdbg"}}
        return part_of(self._root, 0, timeline, facts, damage)


def _read_metadata(path: Path) -> dict[str, Any] | None:
    try:
        metadata = json.loads(v1_files.read_event(path).log_message.message)
    except (ValueError, RecursionError):
        return None
    return metadata if isinstance(metadata, dict) else None


def _steps(structure: Structure, graphs: dict[object, Graph], folder: _Folder) -> list[_Step]:
    node_defs = [node for nodes in folder.partitions for node in nodes]
    key = frozenset((node.name, node.op, *node.input) for node in node_defs)
    if key not in graphs:
        graphs[key] = structure.graph()
        graph_defs.add_nodes(structure, graphs[key], node_defs)
        _join_devices(graphs[key])
    steps = [_Step(graphs[key], metadata) for _, metadata in folder.runs or [(0, {})]]
    starts = [time for time, _ in folder.runs[1:]]
    watched: dict[tuple[int, Site], dict[str, list[tuple[TensorFile, Measure]]]] = {}
    for tensor, device, measure in sorted(folder.tensors, key=lambda found: found[0]):
        site = structure.site(structure.node(graphs[key], tensor.node), tensor.slot)
        site.device, site.dtype = device, measure.dtype or site.dtype
        by_op = watched.setdefault((bisect.bisect(starts, tensor.time), site), {})
        by_op.setdefault(tensor.debug_op, []).append((tensor, measure))
    for (step, site), by_op in watched.items():
        ranked = [by_op[op] for op in (*_MOST_TELLING, *sorted(set(by_op) - set(_MOST_TELLING))) if op in by_op]
        for runs in itertools.zip_longest(*ranked):
            tensor, measure = next(run for run in runs if run)
            steps[step].events.append((tensor, site, measure))
    for each in steps:
        each.events.sort(key=lambda event: event[0])
    return steps


def _join_devices(graph: Graph) -> None:
    """A tensor crosses devices through a send and a receive that share its name."""
    ends = [(node, str(node.attributes.get("tensor_name"))) for node in graph.defined if node.attributes]
    sent = {name: node.inputs for node, name in ends if node.op in ("_Send", "_HostSend")}
    for node, name in ends:
        if node.op in ("_Recv", "_HostRecv") and name in sent:
            node.inputs = sent[name][:1]


def _fetches(steps: list[_Step], timeline: Timeline) -> tuple[list[int], list[str]]:
    """The events that a run returned, and the names of the floats that it returned unwatched."""
    fetched, unseen, first = [], [], 0
    for step in steps:
        last = {site: first + at for at, (_, site, _) in enumerate(step.events)}
        first += len(step.events)
        names = step.metadata.get("output_names")
        returned = {
            f"{given.node.name}:{given.slot}": (given, str((node.attributes or {}).get("T")))
            for node in step.graph.defined
            if node.op == "_Retval"
            for given in node.inputs
        }
        by_name = {f"{site.node.name}:{site.slot}": (site, "") for site in last} | returned
        for name in map(str, names) if isinstance(names, list) else returned:
            site, dtype = by_name.get(name if ":" in name else f"{name}:0", (None, "float"))
            runs = [last[each] for each in timeline.wiring.origins(site, False).traced if each in last] if site else []
            fetched += sorted(runs)[-1:]
            unseen += [name] * (not runs and "float" in dtype)
    return fetched, unseen


def _blind_spots(events: list[tuple[TensorFile, Site, Measure]], unseen: list[str]) -> list[str]:
    found = [] if events else ["it holds no tensor"]
    if any(measure.finite is None and measure.nan == 0 for *_, measure in events):
        found.append("DebugNanCount alone does not show Inf")
    if unseen:
        found.append(f"the fetch {unseen[0]} was not dumped")
    if any(
        node.op.endswith(("If", "While", "PartitionedCall", "Case")) for node in {site.node for _, site, _ in events}
    ):
        found.append("the ops inside functions were not dumped")
    return found
