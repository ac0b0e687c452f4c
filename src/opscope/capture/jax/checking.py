"""Under `opscope check`, tells which values are differentiated, and gives the gauges what they need."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from opscope.capture.arrays.calls import Graph
from opscope.capture.arrays.values import is_float
from opscope.capture.checking.gauges import gauge_for, head
from opscope.capture.checking.graph_gauges import GraphGauges
from opscope.capture.checking.model_notes import Weight
from opscope.capture.jax import primitives, private
from opscope.capture.jax.context import Context
from opscope.capture.jax.locator import Spot
from opscope.capture.jax.op_location import LOSS_SCOPE, WEIGHT_SCOPE
from opscope.capture.jax.plan import Plan, Ran
from opscope.capture.jax.value_records import to_host
from opscope.capture.rules.runs import Result
from opscope.capture.schedule import Schedule
from opscope.capture.stacks import Stack
from opscope.recording.vocabulary import Gauge, Kind


def mark_weights(primals: tuple[Any, ...]) -> None:
    """In a function that is being traced, with an unused op like the one that marks a loss."""
    for name, value in _named(primals):
        if is_float(str(getattr(value, "dtype", None))) and not private.is_being_differentiated(value):
            with jax.named_scope(LOSS_SCOPE), jax.named_scope(WEIGHT_SCOPE + name):
                jax.lax.neg(value)


def write_eager_weights(context: Context, spot: Spot, primals: tuple[Any, ...]) -> None:
    for name, value in _named(primals):
        if isinstance(value, jax.Array) and (record := context.records.find(value)):
            context.notes.write_weight(_weight(context, spot.stack, name, name), record.seq)


def read_eager_op(context: Context, arguments: Sequence[Any], output: Any, result: Result) -> None:
    keys = [own for own in arguments if str(getattr(own, "dtype", "")).startswith("key")]
    gauge, gauges = gauge_for(result.site.place, result.site.dtype, takes_key=bool(keys)), context.gauges
    if gauge is None or not gauges.is_due(result.site, gauge, np.shape(output)):
        return
    if gauge is Gauge.DRAW:
        array, others = to_host(keys[0] if keys else output), []
    else:
        array, others = to_host(output), [own for own in arguments if gauge is Gauge.ROUNDING or np.size(own) == 1]
    if array is not None:
        terms = [head(own) for own in map(to_host, others) if own is not None]
        gauges.read(gauge, result.seq, result.site, head(array), terms)


class CallChecks:
    """For one compiled function, as it is called from one place."""

    def __init__(self, context: Context, plan: Plan, graph: Graph, spot: Spot) -> None:
        self._context, program = context, plan.program
        # What any other block hands out costs a call of Python for each of its runs.
        blocks = (program.body, plan.roles.training_loop) if jax.process_count() == 1 else ()

        def can_hand_out(position: int) -> bool:
            op = program.makers[position]
            return plan.can_hand_out(position) and op.block in blocks and op in plan.roles.live

        self.gauges = GraphGauges(context.gauges, graph.nodes, can_hand_out)
        self._calls = Schedule()
        self._weights: list[tuple[int, Weight]] = []
        for position, where in program.weights:
            while (op := program.makers[position]).evaluate and primitives.kind_of(op.primitive) in (
                Kind.VIEW,
                Kind.CAST,
            ):
                if not isinstance(source := op.inputs[0], int):
                    break
                position = source
            stack, path = context.session.stacks.of(where.within(spot.where).frames), where.weight or ""
            name = program.argument_names[position] if op.primitive == "argument" else path
            self._weights.append((position, _weight(context, stack, path, name)))

    def call_ran(self, first_seq: int, ran: Ran) -> None:
        # By its own count too, since a call may hold many steps, or come seldom.
        for position, weight in self._weights if self._calls.is_due() or self._context.session.is_sampled else ():
            self._context.notes.write_weight(weight, first_seq + position)
        values = {position: value for tapped in ran.tapped[::-1] for position, value in tapped.values.items()}
        self.gauges.read(first_seq, lambda position: np.asarray(values[position]) if position in values else None)


def _named(primals: tuple[Any, ...]) -> list[tuple[str, Any]]:
    leaves = jax.tree.leaves_with_path(primals)
    return [(f"argument {path[0].idx}{jax.tree_util.keystr(path[1:])}", value) for path, value in leaves]


def _weight(context: Context, stack: Stack, path: str, name: str) -> Weight:
    weight = context.notes.weight((stack, path), name)
    weight.holder_stack, weight.is_held, weight.has_gradient = stack, True, None
    return weight
