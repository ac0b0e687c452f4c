"""Finds what a tfdbg2 run lacks. Nothing in the files marks a loss, so most of it is told from loose ends."""

import numpy as np

from opscope.formats.structure import UNKNOWN_OP, Site
from opscope.formats.tfdbg.measures import UNMEASURED, Mode
from opscope.formats.tfdbg.timeline import UNSEEN, Drops, Timeline
from opscope.formats.tfdbg.v2_records import STREAMS, Records
from opscope.formats.tfdbg.wiring import is_call
from opscope.recording.phrases import count
from opscope.recording.vocabulary import Kind

_DEFAULT_BUFFER = 1000
_BUFFERED = ("execution", "graph_execution_traces")
_MAY_GIVE_HANDLES = (Kind.OTHER, Kind.MOVE, Kind.VIEW, Kind.INPUT, Kind.FILL, Kind.READ, Kind.ADD)
_HOLD_HEALTH = {Mode.CURT_HEALTH, Mode.CONCISE_HEALTH, Mode.FULL_HEALTH, Mode.FULL_TENSOR}


def dropped(records: Records, timeline: Timeline) -> tuple[list[str], Drops]:
    """Records that are missing from before the end of the dump."""
    files = [(f".{stream}", file) for file_set in records.sets.values() for stream, file in file_set.files.items()]
    found = [
        f"{suffix} is corrupt in {count(len(file.corrupt_at), 'place')}, the first at byte {min(file.corrupt_at):,}"
        for suffix, file in files
        if file.corrupt_at
    ]
    found += [f"{count(n, 'record')} of {suffix} could not be decoded" for suffix, n in records.malformed.items()]
    holed = {suffix for suffix, file in files if file.corrupt_at} | set(records.malformed)
    full = [suffix for suffix, file in files if suffix[1:] in _BUFFERED and file.count == _DEFAULT_BUFFER]
    traces = np.flatnonzero(timeline.is_trace)
    early = [seq for seq in _untraced_calls(timeline) if seq < traces.max(initial=0)]
    partial = _partial_calls(timeline)
    lacks_first = _lacks_first_use(records)
    signs = [
        early and f"{count(len(early), 'call')} without traces",
        lacks_first and "stack frames are older than the first op that is left",
        partial and not any(file.is_cut for _, file in files) and "a call has only its last traces",
        full and f"{full[0]} holds exactly {_DEFAULT_BUFFER:,} records, its default size",
    ]
    if (sign := next(filter(None, signs), None)) and not holed:
        found.append(f"the circular buffer dropped the earlier records ({sign}); circular_buffer_size=-1 keeps all")
    if not found:
        return found, Drops()
    calls = timeline.start[traces if ".graph_execution_traces" in holed else traces[:1]]
    lacks_executions = lacks_first or ".execution" in (*full, *holed)
    tensor_ids = _unaccounted_tensors(records, ".execution" in holed) if lacks_executions else set()
    return found, Drops({*calls.tolist(), *partial}, tensor_ids, has_any=True)


def cut_off(records: Records, timeline: Timeline) -> list[str]:
    """What is missing at the end, and whole files."""
    found = []
    for position, file_set in enumerate(records.sets.values()):
        # A further set of the same run, as from another host, need hold only traces.
        if missing := [stream for stream in (_BUFFERED[1:] if position else STREAMS) if stream not in file_set.files]:
            found.append(f"{file_set.prefix.name} has no file of {', '.join(f'.{stream}' for stream in missing)}")
        if cut := [f".{stream}" for stream, file in file_set.files.items() if file.is_cut]:
            found.append(f"the last record is cut in {', '.join(cut)}: it was killed, truncated, or is still writing")
    if not timeline.length:
        found.append("it holds no op that ran: a killed program loses all that waits in the circular buffer")
    traced = timeline.site[timeline.is_trace]
    nodes = [records.structure.sites[key].node for key in np.unique(traced).tolist()]
    if unknown := {node for node in nodes if node.op == UNKNOWN_OP and not is_call(node)}:
        found.append(f".graphs lacks the type, inputs and line of {count(len(unknown), 'traced op')}")
    if records.unresolved:
        found.append(f"frames or source files are missing from {count(len(records.unresolved), 'stack')}")
    last_trace = np.flatnonzero(timeline.is_trace).max(initial=-1)
    if late := [seq for seq in _untraced_calls(timeline) if seq > last_trace]:
        found.append(f"the traces of {count(len(late), 'call')} are missing, from step {timeline.step[late[0]]} on")
    loose = np.unique(timeline.site[timeline.is_trace & (timeline.execution < 0)]).tolist()
    graphs = {graph for key in loose if (graph := records.structure.sites[key].node.graph)}
    if any(graph.function.parent and not graph.feeds_data for graph in graphs) and all(g.parent for g in graphs):
        found.append("the last traces belong to a call whose return is not recorded")
    if not found and not timeline.drops.has_any and _unused_frames(records):
        found.append("some stack frames belong to no record, so records were dropped or never flushed")
    return found


def unmeasured(records: Records, timeline: Timeline) -> list[str]:
    """What the options of the dump left out."""
    if not records.modes:
        return []
    if _HOLD_HEALTH.isdisjoint(records.modes):
        return [
            f"the dump was written in {mode_names(records)} mode, which does not record NaN or Inf; use FULL_HEALTH"
        ]
    if Mode.NO_TENSOR in records.modes:  # only an export mixes modes
        return []
    silent = np.unique(timeline.site[~timeline.is_trace & timeline.where(lambda measure: measure is UNMEASURED)])
    sites = [site for key in silent.tolist() if (site := records.structure.sites[key]).slot is not None]
    sites = [site for site in sites if not site.node.op.startswith("__forward_")]
    if ops := sorted({site.node.op for site in sites if _is_a_number(timeline, site)}):
        listed = ", ".join(ops[:3]) + (", ..." if ops[3:] else "")
        return [f"some outputs were not measured, as when op_regex or tensor_dtypes leaves them out ({listed})"]
    if any(site.node.callee for site in sites) and timeline.where(lambda measure: measure.finite is False).any():
        return ["a function returned a container, such as an optional, whose contents a dump does not measure"]
    return []


def _is_a_number(timeline: Timeline, output: Site) -> bool:
    """Whether an output cannot be a resource or a container, which no dump measures."""
    if output.node.callee is None:
        return output.node.kind not in _MAY_GIVE_HANDLES
    origins = timeline.wiring.origins(output, True)
    return any(site.node.kind not in _MAY_GIVE_HANDLES for site in origins.ends) or bool(origins.traced)


def mode_names(records: Records) -> str:
    return " and ".join(Mode(mode).name if mode in list(Mode) else str(mode) for mode in sorted(records.modes))


def _untraced_calls(timeline: Timeline) -> list[int]:
    """The calls that left no trace, though their function has an op that always does."""
    sites = timeline.structure.sites
    traced = {sites[key].node.graph for key in np.unique(timeline.site[timeline.is_trace]).tolist()}
    # With no trace at all to go by, a function that does arithmetic and whose result was measured should have some.
    computing = {
        graph
        for graph in timeline.structure.graphs
        if any(node.kind not in _MAY_GIVE_HANDLES for node in graph.defined)
    }
    counts = np.bincount(timeline.execution[timeline.is_trace] + 1, minlength=len(timeline.executions) + 1)[1:]
    silent = [timeline.executions[at].seq for at in np.flatnonzero(counts == 0).tolist()]
    callees = (sites[key].node.callee for key in timeline.site[silent].tolist())
    return [
        seq
        for seq, callee in zip(silent, callees, strict=True)
        if callee
        and (callee in traced if traced else callee in computing and timeline.measure_of(seq).finite is not None)
    ]


def _partial_calls(timeline: Timeline) -> set[int]:
    """The calls in which a trace names an input that has traces, but none before it."""
    edges, consumers = timeline.edges, timeline.edges.consumers
    is_loose = (edges.sources < 0) & (edges.sources != UNSEEN) & (timeline.execution[consumers] >= 0)
    is_loose[is_loose] = np.isin(-1 - edges.sources[is_loose], timeline.site[timeline.is_trace])
    return set(timeline.start[consumers[is_loose]].tolist())


def _unaccounted_tensors(records: Records, has_holes: bool) -> set[int]:
    """Ids only rise, so a tensor that is newer than the execution before its use cannot come from a dropped one."""
    found, newest = set[int](), None
    for ran in records.executed:
        found.update(key for key in ran.inputs if has_holes or newest is None or key < newest)
        newest = max([newest or 0, *ran.inputs, *ran.output_ids])
    return found


def _lacks_first_use(records: Records) -> bool:
    """A frame is written just before the first record that uses it, and is never dropped."""
    if not records.executed:
        return False
    first = records.executed[0]
    stacks = {node.stack for graph in records.structure.graphs for node in graph.defined} | {first.node.stack}
    if any(
        file.is_cut for file_set in records.sets.values() for name, file in file_set.files.items() if name == "graphs"
    ):
        return False
    used = {key for stack in stacks for key in records.stack_frames.get(stack, ())}
    return any(time < first.time and key not in used for key, time in records.frame_times.items())


def _unused_frames(records: Records) -> bool:
    used = {key for keys in records.stack_frames.values() for key in keys}
    return not used.issuperset(records.frame_times)
