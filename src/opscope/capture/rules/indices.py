"""An index that lies outside its table. The program ends on it, so it is explained as a non-finite value would be."""

from typing import NamedTuple

from opscope.capture.lineage import Flow, Lineage
from opscope.capture.rules import evidence
from opscope.capture.rules.runs import Array, ArrayOps, Event, Operand, OpRun, Result, Traits
from opscope.recording.summary import FINITE
from opscope.recording.vocabulary import Cause


class Lookup(NamedTuple):
    """An op takes entries out of `limit` of them, by `indices`."""

    name: str
    indices: Array
    limit: int
    least: int = 0
    ignored: int | None = None

    def outside(self) -> Array:
        outside = (self.indices < self.least) | (self.indices >= self.limit)
        return outside if self.ignored is None else outside & (self.indices != self.ignored)


def out_of_range(lookup: Lookup, seq: int | None, event: Event, step: int, lineage: Lineage, ops: ArrayOps) -> Flow:
    """`seq` is the event that gave the indices, and `event` the op that refused them."""
    flow = lineage.begin(Cause.OUT_OF_RANGE, *event, step, FINITE)
    operands = [Operand(lookup.name, lookup.indices, None, seq), Operand("limit", None, None, None, lookup.limit)]
    run = OpRun(Traits(event[1].place.type, is_pointwise=True), event, operands, ())
    lineage.attach(flow, evidence.gather(run, Result(lookup.indices, *event, FINITE), lookup.outside(), lineage, ops))
    return flow
