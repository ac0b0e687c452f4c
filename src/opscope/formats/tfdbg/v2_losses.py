"""Finds what a tfdbg2 run lacks. Nothing in the files marks a loss, so most of it is told from loose ends."""

import numpy as np

from opscope.formats.structure import UNKNOWN_OP
from opscope.formats.tfdbg.measures import UNMEASURED, Mode
from opscope.formats.tfdbg.timeline import Timeline
from opscope.formats.tfdbg.v2_records import STREAMS, Records
from opscope.formats.tfdbg.wiring import is_call
from opscope.recording.vocabulary import Kind

_DEFAULT_BUFFER = 1000
_BUFFERED = ("execution", "graph_execution_traces")
_MAY_GIVE_HANDLES = (Kind.OTHER, Kind.MOVE, Kind.VIEW, Kind.INPUT, Kind.FILL, Kind.READ, Kind.ADD)
_HOLD_HEALTH = {Mode.CURT_HEALTH, Mode.CONCISE_HEALTH, Mode.FULL_HEALTH, Mode.FULL_TENSOR}


def _count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}" + "s" * (amount != 1)


def dropped(records: Records, timeline: Timeline) -> list[str]:
    """Records that are missing from before the end of the dump."""
    found = []
    for file_set in records.sets.values():
        for stream, file in file_set.files.items():
            if file.corrupt_at:
                places = _count(len(file.corrupt_at), "place")
                found.append(f".{stream} is corrupt in {places}, the first at byte {min(file.corrupt_at):,}")
    found += [f"{_count(n, 'record')} of {suffix} could not be decoded" for suffix, n in records.malformed.items()]
    if evidence := _buffer_evidence(records, timeline):
        found.append(f"the circular buffer dropped the earlier records ({evidence}); circular_buffer_size=-1 keeps all")
    return found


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
        found.append(f"{_count(len(unknown), 'traced op')} are missing from .graphs, and have no type, inputs or line")
    if records.unresolved:
        found.append(f"{_count(len(records.unresolved), 'stack')} name frames or source files that are missing")
    if late := [seq for seq in _untraced_calls(timeline) if not timeline.is_trace[seq:].any()]:
        found.append(f"the traces of {_count(len(late), 'call')} are missing, from step {timeline.step[late[0]]} on")
    loose = np.unique(timeline.site[timeline.is_trace & (timeline.execution < 0)]).tolist()
    graphs = {graph for key in loose if (graph := records.structure.sites[key].node.graph)}
    if any(graph.function.parent and not graph.feeds_data for graph in graphs) and all(g.parent for g in graphs):
        found.append("the last traces belong to a call whose return is not recorded")
    if not found and not timeline.has_dropped_records and _unused_frames(records):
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
    if ops := sorted({site.node.op for site in sites if site.node.callee or site.node.kind not in _MAY_GIVE_HANDLES}):
        listed = ", ".join(ops[:3]) + (", ..." if ops[3:] else "")
        return [f"some outputs were not measured, as when op_regex or tensor_dtypes leaves them out ({listed})"]
    return []


def mode_names(records: Records) -> str:
    return " and ".join(Mode(mode).name if mode in list(Mode) else str(mode) for mode in sorted(records.modes))


def _buffer_evidence(records: Records, timeline: Timeline) -> str | None:
    traces = np.flatnonzero(timeline.is_trace)
    if early := [seq for seq in _untraced_calls(timeline) if len(traces) and seq < traces[-1]]:
        return f"{_count(len(early), 'call')} have no traces"
    if _lacks_first_use(records):
        return "stack frames are older than the first op that is left"
    if _has_partial_call(timeline):
        return "a call has only its last traces"
    for file_set in records.sets.values():
        for stream in _BUFFERED:
            if stream in file_set.files and file_set.files[stream].count == _DEFAULT_BUFFER:
                return f".{stream} holds exactly {_DEFAULT_BUFFER:,}, its default size"
    return None


def _untraced_calls(timeline: Timeline) -> list[int]:
    """The calls that left no trace, though their function has an op that always does."""
    sites = timeline.structure.sites
    traced = {sites[key].node.graph for key in np.unique(timeline.site[timeline.is_trace]).tolist()}
    counts = np.bincount(timeline.execution[timeline.is_trace] + 1, minlength=len(timeline.executions) + 1)[1:]
    silent = [timeline.executions[at].seq for at in np.flatnonzero(counts == 0).tolist()]
    nodes = (sites[key].node for key in timeline.site[silent].tolist())
    return [
        seq
        for seq, node in zip(silent, nodes, strict=True)
        if node.callee and (node.callee in traced or (not traced and timeline.measure_of(seq).finite is not None))
        if any(each.kind not in _MAY_GIVE_HANDLES for each in node.callee.defined) or node.callee in traced
    ]


def _has_partial_call(timeline: Timeline) -> bool:
    """Whether a trace names an input that has a trace in other calls, but none in its own."""
    edges, sites = timeline.edges, timeline.structure.sites
    last_start = timeline.start[timeline.is_trace].max(initial=0)
    is_loose = (edges.sources < 0) & (edges.sources >= -len(sites))
    is_loose &= (timeline.start[edges.consumers] < last_start) & (timeline.execution[edges.consumers] >= 0)
    return bool(np.isin(-1 - edges.sources[is_loose], timeline.site[timeline.is_trace]).any())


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
