"""A compiled call that several processes make together. Each replays all of it, alone, on gathered arguments.

To gather is a collective, which hangs unless every process begins it. So that is decided only by the probes, which are
the same in all of them, and never by what one process knows of its own values.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from opscope.capture.arrays.triage import pattern_of
from opscope.capture.arrays.values import Array, non_finite, summarize
from opscope.capture.failures import in_one_line, pass_on_signal
from opscope.capture.jax import equations, private, spanning
from opscope.capture.jax.program import Program
from opscope.capture.rules.runs import Event, Taint, TaintedElements
from opscope.capture.session import Session

_MOST_BYTES = 2**30
_MOST_PATTERNS = 64


class Gathered(NamedTuple):
    """`wholes` has the arrays by the ids of those that span. It is empty if there was no need, or an `obstacle`."""

    wholes: dict[int, Any]
    obstacle: str | None = None

    def whole(self, value: Any) -> Any:
        return self.wholes.get(id(value), value)


class Gatherer:
    """One for each function. Callers do not hold the session's lock, as a peer may never come."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._patterns: set[Hashable] = set()

    def gather(self, values: Sequence[Any], vector: Array, *, is_due: bool) -> Gathered:
        """A call that can have done no harm is replayed the first time that its probes are bad in that way."""
        pattern = pattern_of(vector, ())
        if pattern not in self._patterns and len(self._patterns) < _MOST_PATTERNS:
            self._patterns.add(pattern)
        elif not is_due:
            return Gathered({})
        values = list(filter(spanning.spans, values))
        if obstacle := self._obstacle(values):
            return Gathered({}, obstacle)
        try:
            with equations.on_one_device(), jax.transfer_guard("allow"):
                return Gathered({id(value): spanning.gathered(value) for value in values})
        except Exception as error:
            pass_on_signal(error)
            return Gathered({}, f"its arrays could not be gathered from all processes: {in_one_line(error)}")

    def _obstacle(self, values: Sequence[Any]) -> str | None:
        for op in self._program.ops:
            if op.equation and equations.needs_its_mesh(op.equation):
                return f"its {op.primitive} needs the devices of other processes"
        if sum(private.storage(value).nbytes for value in filter(spanning.is_partial, values)) > _MOST_BYTES:
            return f"it has over {_MOST_BYTES // 2**30} GB of arrays that span several processes"
        return None


def exchanged(session: Session, value: Any, whole: Any, taint: Taint | None, event: Event) -> Taint | None:
    """The taint of an argument once it is whole. Only the process that holds an element knows its history."""
    if not spanning.is_partial(value) or not isinstance(whole, np.ndarray) or not (found := summarize(whole)).bad:
        return taint
    held, me, bad = spanning.elements_by_process(value), jax.process_index(), non_finite(whole)
    session.facts["member"] = me
    exchange = session.exchanges.begin(f"jax {' '.join(map(str, sorted(held)))}")
    flows = taint.flows if taint else []
    for flow in flows[:1]:
        session.exchanges.sent(exchange, flow)
    foreign = bad.copy()
    for index in held.pop(me, ()):
        foreign[index] = False
    if not foreign.any() or sum(flow.summary.bad for flow in flows) >= found.bad:  # as after an earlier replay
        return taint
    sources = [process for process, indices in held.items() if any(foreign[index].any() for index in indices)]
    arrived = summarize(whole[foreign])._replace(min=None, max=None)
    received = session.exchanges.received(exchange, sources, *event, session.steps.current, arrived, adds=False)
    return Taint((*(TaintedElements(flow, bad & ~foreign) for flow in flows), TaintedElements(received, foreign)))
