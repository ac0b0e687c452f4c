"""Values that cross between the replicas of a `tf.distribute` strategy, in one process or in several.

TensorFlow gives every run of a collective an instance key, which is the same on all who take part and rises within
their group. So the two ends are matched by that, and nothing is ever sent on opscope's account.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from opscope.capture.arrays.values import as_real, non_finite
from opscope.capture.exchanges import Exchange
from opscope.capture.moment import Scaling
from opscope.capture.rules.follower import Follower
from opscope.capture.rules.runs import Operand, OpRun, Result, Taint, TaintedElements
from opscope.capture.session import Session
from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.plan import Plan

# The inputs of these begin with the data, the size of the group, its key, and the instance key.
_ADDS = {"CollectiveReduceV2": True, "CollectiveGatherV2": False}
_GROUP, _INSTANCE = 2, 3


class Collectives:
    """Callers hold the session's lock."""

    def __init__(self, session: Session, follower: Follower) -> None:
        self._session, self._follower = session, follower

    def follow(self, run: OpRun) -> list[Taint | None]:
        """Of a collective that was given, or gave, something that is not finite."""
        op_type, own = run.traits.type.op, run.operands[0]
        keys = [operand.array for operand in run.operands[_GROUP : _INSTANCE + 1] if operand.array is not None]
        has_fresh_keys = self._session.stacks.here().last_index(*private.SESSION_FRAME) is None  # a session reuses its
        exchange = _exchange(*keys) if op_type in _ADDS and len(keys) == 2 and has_fresh_keys else None
        for flow in own.taint.flows if own.taint and exchange else ():
            assert exchange is not None
            self._session.exchanges.sent(exchange, flow)
        return [self._taint(own, result, exchange, op_type) if result.summary.bad else None for result in run.results]

    def op_checked(self, op_type: str, inputs: Sequence[Any]) -> None:
        if op_type in _ADDS:
            self.checked(private.array_of(inputs[_GROUP]), private.array_of(inputs[_INSTANCE]))

    def checked(self, group: Any, instance: Any) -> None:
        """Whatever this process sent up to that run of a collective, and has not said, was finite."""
        counts, (channel, number) = self._session.exchanges.counts, _exchange(group, instance)
        counts[channel] = max(counts[channel], number + 1)

    def _taint(self, own: Operand, result: Result, exchange: Exchange | None, op_type: str) -> Taint:
        session = self._session
        if own.taint and own.taint.parts and (not own.taint.is_deliberate or _explains(own, result)):
            return self._follower.carried(own.taint, result)
        if exchange is None:
            doubt = f"it came from another replica through {op_type}, whose two ends cannot be matched"
            (flow,) = self._follower.doubtful(result, doubt).flows
        else:
            where = result.seq, result.site, session.steps.current, result.summary
            flow = session.exchanges.received(exchange, range(private.worker_count()), *where, adds=_ADDS[op_type])
        flow.is_scaled = self._follower.clock.scaling is Scaling.EVERY_GRADIENT
        return Taint((TaintedElements(flow),))


def last_keys(plan: Plan) -> list[tuple[int, int]]:
    """For each group that a function uses, its key and the argument that is its last instance key."""
    found: dict[int, int] = {}
    for op in (op for op in plan.collectives if op.node.op in _ADDS):
        group, instance = op.inputs[_GROUP], op.inputs[_INSTANCE]
        node = group.body.listing.nodes.get(group.key[0]) if group else None
        if node is not None and node.op == "Const" and instance in plan.top.own_arguments:
            key = int(tf.make_ndarray(node.attr["value"].tensor))
            found[key] = max(found.get(key, 0), plan.top.own_arguments.index(instance))
    return list(found.items())


def _exchange(group: Any, instance: Any) -> Exchange:
    return Exchange(f"tensorflow/{int(group)}", int(instance))


def _explains(own: Operand, result: Result) -> bool:
    """Whether the result is non-finite only as the input was, as when every replica has the same mask."""
    if own.array is None or result.array is None or own.array.shape != result.array.shape:
        return False
    spoiled = non_finite(result.array)
    return np.array_equal(as_real(own.array)[spoiled], as_real(result.array)[spoiled], equal_nan=True)
