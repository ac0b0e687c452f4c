"""Puts a tfdbg2 run's traces and executions in one order, and finds its calls and steps.

Nothing in a trace names its call. A call's execution is written when it returns, so its traces are those since the
previous one.
"""

import numpy as np

from opscope.formats.structure import Node, Structure
from opscope.formats.tensorflow_ops import family
from opscope.formats.tfdbg.timeline import UNSEEN, Execution, Integers, Timeline
from opscope.formats.tfdbg.v2_records import FUNCTION, Records
from opscope.recording.vocabulary import Phase

_LAST_STEP = 2**40


def timeline_of(records: Records, started: float) -> Timeline:
    structure, executed = records.structure, records.executed
    streams = [file_set.traces for file_set in records.sets.values()]
    sizes = np.array([len(ran.outputs) for ran in executed], np.int64)
    outputs = np.array([output for ran in executed for output in ran.outputs], np.int64).reshape(-1, 2)
    # The order of a file holds even where the clock stepped back.
    clocks = [*(traces.time for traces in streams), np.repeat([ran.time for ran in executed], sizes)]
    times = np.concatenate([np.maximum.accumulate(np.array(clock, np.float64)) for clock in clocks])
    order = np.argsort(times, kind="stable")
    site = np.concatenate([*(np.array(traces.site, np.int64) for traces in streams), outputs[:, 0]])[order]
    measure = np.concatenate([*(np.array(traces.measure, np.int64) for traces in streams), outputs[:, 1]])[order]
    is_trace = order < len(times) - len(outputs)
    seqs, length = np.arange(len(times)), len(times)

    firsts = np.flatnonzero(~is_trace)[np.cumsum(sizes) - sizes]
    calls = np.array([at for at, ran in enumerate(executed) if FUNCTION.fullmatch(ran.node.op)], np.int64)
    feeds_data = np.array([bool(each.node.graph and each.node.graph.feeds_data) for each in structure.sites], bool)
    is_beside = feeds_data[site]
    ends = (firsts + sizes)[calls]
    tail = np.flatnonzero(is_trace & ~is_beside & (seqs >= ends.max(initial=0)))
    bounds = np.concatenate([[0], ends, _unannounced_calls(structure, site, tail), [length]]).astype(np.int64)
    window = np.searchsorted(bounds, seqs, side="right") - 1

    execution = np.concatenate([calls, np.full(len(bounds), -1)])[window]
    execution[is_beside] = -1
    execution[~is_trace] = np.repeat(np.arange(len(executed)), sizes)
    is_called = (is_trace & ~is_beside) | (~is_trace & np.isin(execution, calls))
    start = np.where(is_called, bounds[window], np.where(is_beside, 0, seqs))
    end = np.where(is_called, bounds[window + 1], np.where(is_beside, length, seqs + 1))

    made: dict[int, int] = {}
    executions = []
    for ran, seq, begin in zip(executed, firsts.tolist(), start[firsts].tolist(), strict=True):
        arguments = [made.get(key, UNSEEN) for key in ran.inputs]
        executions.append(Execution(seq, len(ran.outputs), begin, arguments, ran.inputs))
        made.update(zip(ran.output_ids, range(seq, seq + len(ran.outputs)), strict=False))

    called = np.flatnonzero(is_called)
    openings = called[np.flatnonzero(np.diff(window[called], prepend=-1))]
    stated = np.array([*(ran.step for ran in executed), 0], np.int64).clip(0, _LAST_STEP)
    if stated.any():  # TensorFlow states none, but an export does
        step = np.maximum.accumulate(stated[execution])
    else:
        step = _steps(records, executions, openings.tolist(), execution)
    time = np.round((times[order] - started) * 1e6).astype(np.int64) * 1000
    return Timeline(structure, records.measures, site, measure, time, step, start, end, is_trace, execution, executions)


def _unannounced_calls(structure: Structure, site: Integers, tail: Integers) -> list[int]:
    """With no execution to mark it, as in a session or at a lost end, a call begins where a top-level op runs again."""
    if not len(tail):
        return []
    once = {each.id for node in _run_once(structure) for each in node.sites.values()}
    starts, seen = [], set[int]()
    for seq, key in zip(tail.tolist(), site[tail].tolist(), strict=True):
        if key in seen:
            starts.append(seq)
            seen.clear()
        if key in once:
            seen.add(key)
    return starts


def _run_once(structure: Structure) -> list[Node]:
    nodes = []
    for graph in structure.graphs:
        if graph.parent is None or (graph.parent.parent is None and not graph.is_branch_or_body):
            looped = set[Node]()
            for node in graph.defined:
                op = family(node.op)
                if op == "Enter" or (op != "Exit" and any(given.node in looped for given in node.inputs)):
                    looped.add(node)
                elif op != "Const":  # a loop's constants hang on control edges, which are not recorded
                    nodes.append(node)
    return nodes


def _steps(records: Records, executions: list[Execution], openings: list[int], execution: Integers) -> Integers:
    """A step is one call of a function, or in eager code the ops until a line runs again after a backward pass."""
    nodes = [ran.node for ran in records.executed]
    is_backward = {node: records.structure.phase(node) == Phase.BACKWARD for node in set(nodes)}
    marks: list[tuple[int, Node | None]] = [(each.seq, node) for each, node in zip(executions, nodes, strict=True)]
    for seq, call in zip(openings, execution[openings].tolist(), strict=True):
        if call < 0 or not is_backward[nodes[call]]:
            marks.append((seq if call < 0 else min(seq, _first_feeder(executions, call)), None))
    begins = np.zeros(len(execution), np.int64)
    has_called, has_trained, forward = False, False, set[Node]()
    for seq, node in sorted(marks, key=lambda mark: (mark[0], mark[1] is not None)):
        if has_called if node is None else has_trained and node in forward:
            begins[seq], has_called, has_trained, forward = 1, False, False, set()
        if node is None:
            has_called = True
        elif is_backward[node]:
            has_trained = True
        elif not has_trained:
            forward.add(node)
    return np.cumsum(begins)


def _first_feeder(executions: list[Execution], call: int) -> int:
    """Eager ops that prepare a call's arguments belong to its step. Logging stays in the step before."""
    first, start, wanted = executions[call].seq, executions[call].start, set(executions[call].arguments)
    for at in reversed(range(call)):
        if (earlier := executions[at]).seq < start:
            break
        if not wanted.isdisjoint(range(earlier.seq, earlier.seq + earlier.outputs)):
            first = earlier.seq
            wanted.update(earlier.arguments)
    return first
