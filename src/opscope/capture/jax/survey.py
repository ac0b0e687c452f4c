"""Tells the survey what the arguments of a compiled call are, for as long as the call is being looked into."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opscope.capture.arrays.calls import Call, Graph
from opscope.capture.arrays.survey import Feed, InCall, Survey
from opscope.capture.jax.plan import Plan
from opscope.capture.jax.value_records import ValueRecord, to_host
from opscope.capture.scene import Named
from opscope.recording.vocabulary import Phase

_COUNTER = re.compile(r"""(\bstep|\.count)(['"]\])?$""")


@contextmanager
def surveying(
    survey: Survey,
    plan: Plan,
    graph: Graph,
    call: Call,
    arguments: Sequence[Any],
    records: Sequence[ValueRecord],
    feeds: list[int],
) -> Iterator[None]:
    program, names = plan.program, plan.program.argument_names

    counters = [at for at, name in enumerate(names) if _COUNTER.search(name) and not program.shape(program.inputs[at])]

    def states() -> Iterator[Named]:
        pairs = zip(plan.roles.updates, program.body.results, strict=True)
        updates = dict(itertools.compress(pairs, plan.roles.returns_state))
        for at in (at for at in range(len(names)) if records[at].parameter or at in updates or at in counters):
            place = graph.nodes[updates[at]].site.place if at in updates else None
            is_weight = at not in counters and (place is None or place.phase == Phase.OPTIMIZER)
            role = "parameter" if is_weight else "buffer"
            yield Named(names[at], role, call.seq + program.inputs[at], None, place.stack if place else None)

    def clock() -> dict[str, int]:
        found = ((names[at], to_host(arguments[at])) for at in counters)
        counts = [
            (name, int(own)) for name, own in found if own is not None and not own.ndim and own.dtype.kind in "iu"
        ]
        return dict(counts[:1])

    def given() -> Iterator[Feed]:
        return (Feed(records[at].seq, names[at], to_host(arguments[at])) for at in feeds)

    survey.clock = clock
    try:
        with InCall(survey, given, states):
            yield
    finally:
        survey.clock = dict
