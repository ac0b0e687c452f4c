"""What a dump can add about the op that began a strand: its values, and for a gradient op the forward op."""

import re
from typing import Any

import numpy as np

from opscope.formats.structure import Node, Site
from opscope.formats.tensorflow_ops import family
from opscope.formats.tfdbg import abilities
from opscope.formats.tfdbg.flows import Flow
from opscope.formats.tfdbg.timeline import UNSEEN, Timeline
from opscope.recording.schema import RESULT
from opscope.recording.vocabulary import ELEMENTWISE, Phase

_SAMPLES = 3
_MOST_ELEMENTS = 2**26
_MOST_GRADIENT_OPS = 50
_NAMES = ("input", "other")
_FORWARD_IN_NAME = re.compile(r"(?:.*/)?gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")
_LOOP_BODY = re.compile(r"(body|cond)_\d+(_grad_\d+)?$")


def operands(timeline: Timeline, flow: Flow, key: int) -> list[dict[str, Any]]:
    """Rows for the result and the inputs, if the dump holds the values of them all."""
    sources = timeline.sources_of(flow.seq)
    positions = () if flow.site.node.callee else abilities.value_positions(flow.site, len(sources))
    seqs = [flow.seq, *(sources[at] for at in positions)]
    measures = [timeline.measure_of(seq) for seq in seqs if seq >= 0]
    arrays = [each.load() for each in measures if each.load and (each.elements or 0) <= _MOST_ELEMENTS]
    if len(arrays) < len(seqs) or any(array.dtype.kind not in "fiu" for array in arrays):
        return []
    offending = np.flatnonzero(~np.isfinite(arrays[0]))[:_SAMPLES]
    lines_up = flow.site.node.kind in ELEMENTWISE or flow.site.node.op.endswith("Grad")
    rows = []
    sample_at: Any
    for at, (seq, measure, array) in enumerate(zip(seqs, measures, arrays, strict=True)):
        if not at:
            name, sample_at = "result", offending
        else:
            name = _NAMES[at - 1] if at <= len(_NAMES) else f"input{at - 1}"
            sample_at = _broadcast_from(array.shape, arrays[0].shape, offending) if lines_up else None
        sample_at = np.flatnonzero(~np.isfinite(array))[:_SAMPLES] if sample_at is None else sample_at
        samples = {"sample_at": sample_at.tolist(), "sample": [float(array.flat[index]) for index in sample_at]}
        place = {"flow": key, "position": at - 1 if at else RESULT, "name": name, "seq": seq, "whole": True}
        rows.append(measure._asdict() | place | samples)
    return rows


def _broadcast_from(shape: tuple[int, ...], result: tuple[int, ...], positions: Any) -> Any:
    """The positions in an input that these positions in the result were computed from."""
    own = result[len(result) - len(shape) :]
    if len(shape) > len(result) or any(length not in (1, full) for length, full in zip(shape, own, strict=True)):
        return None
    if not shape:
        return np.zeros(len(positions), np.int64)
    return np.ravel_multi_index(np.unravel_index(positions, result)[-len(shape) :], shape, mode="clip")


def is_in_loop(site: Site) -> bool:
    """Whether its repeats within a call are the iterations of one loop."""
    graph = site.node.graph
    if graph is None or graph.parent is None:
        return graph is not None
    return bool(_LOOP_BODY.search(graph.name or "")) and not graph.parent.is_branch_or_body and not graph.feeds_data


def credited(timeline: Timeline, flow: Flow) -> Site:
    """A gradient op's stack ends at the line that asked for gradients. Its forward op's is better, if clear."""
    structure, node = timeline.structure, flow.site.node
    if structure.phase(node) != Phase.BACKWARD:
        return flow.site
    forward = _forward_by_name(timeline, node) or _forward_by_edges(timeline, flow.seq)
    if len({structure.stacks.place(site.node.stack) for site in forward}) != 1:
        return flow.site
    return structure.credited(flow.site, forward[0])


def _forward_by_name(timeline: Timeline, node: Node) -> list[Site]:
    """`tf.gradients`, which also differentiates branches and functions, names its ops after the forward op."""
    if not node.graph or not (match := _FORWARD_IN_NAME.match(node.name)):
        return []
    own = re.sub(r"^__backward_(.*)_\d+$|_grad_\d+$", lambda found: found[1] or "", node.graph.name or "")
    graphs = [graph for graph in timeline.structure.graphs if graph is node.graph or (graph.name or "") == own]
    named = [graph.nodes[match[1]] for graph in graphs if match[1] in graph.nodes]
    return [timeline.structure.first_site(each) for each in named if each.born]


def _forward_by_edges(timeline: Timeline, seq: int) -> list[Site]:
    """The stack names the forward op's type, and the gradient reads that op's output or one of its inputs."""
    structure = timeline.structure

    def gradient_of(at: int) -> str | None:
        return structure.stacks.stacks[timeline.site_of(at).node.stack].gradient_of

    if (wanted := gradient_of(seq)) is None:
        return []
    reads = _forward_reads(timeline, seq, lambda at: gradient_of(at) == wanted)

    def is_wanted(site: Site) -> bool:
        return wanted in (site.node.op, family(site.node.op)) and structure.phase(site.node) != Phase.BACKWARD

    makers = [timeline.site_of(at) for at in reads if at >= 0 and is_wanted(timeline.site_of(at))]
    users = np.unique(timeline.edges.consumers[np.isin(timeline.edges.sources, list(reads))]).tolist()
    users = [at for at in users if timeline.step[at] == timeline.step[seq] and is_wanted(timeline.site_of(at))]
    closest = [at for at in users if reads <= {at, *timeline.sources_of(at)}] or users
    return [timeline.site_of(at) for at in closest] if not makers or (len(reads) > 1 and closest) else makers


def _forward_reads(timeline: Timeline, seq: int, is_same_formula: Any) -> set[int]:
    """The forward tensors that the ops of one gradient formula read on the way to `seq`."""
    reads, seen, pending = set(), {seq}, [seq]
    while pending and len(seen) < _MOST_GRADIENT_OPS:
        for source in set(timeline.sources_of(pending.pop())) - seen - {UNSEEN}:
            seen.add(source)
            site = timeline.site_of(source) if source >= 0 else timeline.structure.sites[-1 - source]
            if timeline.structure.phase(site.node) != Phase.BACKWARD:
                reads.add(source)
            elif source >= 0 and is_same_formula(source):
                pending.append(source)
    return reads
