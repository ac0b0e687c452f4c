"""The inputs of an event whose values the dump does not vouch for."""

from enum import IntEnum, auto
from typing import NamedTuple

from opscope.formats.structure import UNKNOWN_OP, Site
from opscope.formats.tfdbg import abilities
from opscope.formats.tfdbg.timeline import Timeline
from opscope.formats.tfdbg.wiring import Origins, is_call


class Blindness(IntEnum):
    """From the least to the most in the way of an answer."""

    GUESSED = auto()  # the link to a finite value is inferred, and could be to the wrong run
    OUTSIDE = auto()  # a constant or an argument that no op made, which a dump never holds
    UNRECORDED = auto()  # an op made it, but the options of the dump left it out
    DROPPED = auto()  # as OUTSIDE, but an op whose record is gone could have made it
    LOST = auto()


class BlindSpot(NamedTuple):
    """`site` is where to look back from for a value that could have come this way, if any could have."""

    blindness: Blindness
    name: str
    site: Site | None = None


def blind_spots(timeline: Timeline, seq: int) -> list[BlindSpot]:
    site, sources = timeline.site_of(seq), timeline.sources_of(seq)
    inputs = timeline.wiring.inputs(site)
    if site.node.op == UNKNOWN_OP:
        return [BlindSpot(Blindness.LOST, "its inputs", site)]
    positions = range(1) if timeline.wiring.is_boundary(site) else abilities.value_positions(site, len(sources))
    spots = []
    for at in positions:
        if at < len(inputs):
            spots += _in_graph(timeline, seq, sources[at], inputs[at][0] or site, inputs[at][1])
        elif sources[at] < 0:
            spots.append(BlindSpot(_unseen_argument(timeline, seq, at), f"input {at}"))
        elif _is_unmeasured(timeline, site, sources[at]):
            spots.append(BlindSpot(Blindness.UNRECORDED, f"input {at}"))
    return spots


def _in_graph(timeline: Timeline, seq: int, source: int, named: Site, origins: Origins) -> list[BlindSpot]:
    site = timeline.site_of(seq)
    name = "the value that it passes on" if named is site else f"the input {named.node.name}"
    if source >= 0:
        if _is_unmeasured(timeline, site, source):
            return [BlindSpot(Blindness.UNRECORDED, name)]
        return [BlindSpot(Blindness.GUESSED, name, named)] if origins.is_inferred and timeline.is_trace[source] else []
    spots = [
        BlindSpot(_blindness(timeline, seq, end), name, None if _is_given(timeline, seq, end) else named)
        for end in origins.ends
    ]
    return spots or [BlindSpot(Blindness.LOST, name, named)]


def _is_given(timeline: Timeline, seq: int, end: Site) -> bool:
    """Whether it is a constant, or an argument of the outermost function, so that nothing in the call made it."""
    node = end.node
    return node.op == "Const" or (node.op == "Placeholder" and node.graph is timeline.callee_of(seq))


def _blindness(timeline: Timeline, seq: int, end: Site) -> Blindness:
    node, is_partial = end.node, timeline.start[seq] in timeline.drops.calls
    if node.op == "Placeholder" and node.graph and node.graph.parent and not node.graph.feeds_data:
        if timeline.execution[seq] < 0:
            return Blindness.LOST
        if node.graph is timeline.callee_of(seq):
            return _unseen_argument(timeline, seq, timeline.wiring.parameters(node.graph).get(node))
        return Blindness.DROPPED if is_partial else _unseen_argument(timeline, seq, None)
    if node.op in ("Const", "Placeholder", "_Arg") or is_call(node):
        return Blindness.DROPPED if is_partial and node.op != "_Arg" else Blindness.OUTSIDE
    return Blindness.LOST if node.op == UNKNOWN_OP or node.callee else Blindness.UNRECORDED


def _unseen_argument(timeline: Timeline, seq: int, position: int | None) -> Blindness:
    """With no position, it could be any argument of the event's execution."""
    execution = timeline.execution_of(seq)
    assert execution is not None
    given = list(zip(execution.arguments, execution.tensor_ids, strict=True))
    given = given if position is None else given[position : position + 1]
    is_dropped = any(source < 0 and key in timeline.drops.tensor_ids for source, key in given)
    return Blindness.DROPPED if is_dropped else Blindness.OUTSIDE


def _is_unmeasured(timeline: Timeline, site: Site, source: int) -> bool:
    measure = timeline.measure_of(source)
    return measure.finite is None and (measure.is_float or abilities.reads_complex(site.node))
