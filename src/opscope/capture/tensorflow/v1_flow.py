"""Finds the birth of a value inside version 1 control flow, whose tensors can be neither fetched nor replayed.

All that is known of them is when each first went bad, and with which counts.
"""

from opscope.capture.rules.runs import Result, Taint, TaintedElements
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.plan import Op, Plan, Value
from opscope.capture.tensorflow.reports import Report
from opscope.recording.vocabulary import Cause

_REACH = 3
_UNCLEAR = "it came out of a version 1 cond or while_loop in which {} could have made it"


def leaving_v1_flow(
    context: Context, plan: Plan, report: Report, op: Op, result: Result, outside: dict[Value, Taint]
) -> Taint | None:
    """The taint of a result of the Merge or Exit `op`. `outside` has those of the values that were fetched."""
    if not result.summary.bad:
        return None
    lineage, step = context.session.lineage, context.session.steps.current
    upstream = _upstream(plan, op)
    given = [outside[value] for value in upstream if value in outside and outside[value].parts]
    if unintended := [taint for taint in given if not taint.flows[0].source.is_deliberate]:
        return context.follower.carried(unintended[0], result)
    makers = {value: own for own in plan.top.ops for value in own.values}
    bad = {value: report.went_bad[value] for value in upstream if value in report.went_bad}

    def is_fed_bad(value: Value, time: float, reach: int = _REACH) -> bool:
        """Grappler renames some ops, which then have no tap, so this looks through a few that showed nothing."""
        for source in (plan.values[position] for position in plan.graph.nodes[value.position].inputs):
            if source in outside or (source in bad and bad[source][0] <= time):
                return True
            is_silent = source.is_in_v1_flow and source not in bad and not makers[source].traits.masks
            if reach and is_silent and is_fed_bad(source, time, reach - 1):
                return True
        return False

    roots = [value for value in bad if not is_fed_bad(value, bad[value][0])]
    computed = [value for value in roots if not makers[value].traits.copies]
    has_mask = bool(given) or any(makers[value].node.op == "Const" for value in roots)
    if has_mask and not computed and not result.summary.nan:
        return context.follower.carried(given[0], result) if given else context.follower.entered(result, Cause.LITERAL)
    if not computed:
        return context.follower.doubtful(result, _UNCLEAR.format("any op that reads a mask, or a saved value,"))
    first = min(computed, key=lambda value: bad[value][0])
    birth = lineage.begin(
        Cause.COMPUTED, result.seq - op.first.position + first.position, first.site, step, bad[first][1]
    )
    if len({value.site.place.stack.user_frame for value in computed}) > 1:
        birth.doubt = _UNCLEAR.format(" or ".join(value.site.node for value in computed[:4]))
    taint = context.follower.carried(Taint((TaintedElements(birth),)), result)
    taint.flows[0].skipped = True
    return taint


def _upstream(plan: Plan, op: Op) -> list[Value]:
    """The values inside the control flow that `op` depends on, and those that enter it."""
    found, pending = dict[Value, None](), [op.first]
    while pending:
        for position in plan.graph.nodes[pending.pop().position].inputs:
            if position >= 0 and (value := plan.values[position]) not in found:
                found[value] = None
                pending += [value] * value.is_in_v1_flow
    return list(found)
