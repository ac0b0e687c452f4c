"""Decides which calls of a compiled graph are worth a replay, and what to say of those that get none.

A call brings back one sum for each output, its *probe*. A probe that is not finite says little: masks make some so in
every healthy step, and a sum can overflow. Only a replay tells, and it is slow, so its outcome is used again for as
long as the same probes are bad in the same way.
"""

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from opscope.capture.arrays.runs import Taint
from opscope.capture.arrays.values import Array
from opscope.capture.lineage import Strand
from opscope.capture.session import Session
from opscope.recording.vocabulary import Cause

_MOST_OUTCOMES = 64
_CURIOUS_REPLAYS = 3
_MOST_CURIOUS_OPS = 20_000
_TIMELESS = (Cause.LITERAL, Cause.ALLOWED)


@dataclass
class Outcome:
    """What a replay found. `leaving` has the taints of the call's results and state, under keys of the adapter's."""

    finite: list[bool | None]
    leaving: dict[Hashable, Taint]
    is_suspect: bool  # a NaN met a check for harm, so that the next call may fare otherwise
    stored: Container[Hashable] = ()  # the keys of strands that the state held already, such as a metric's total


def pattern_of(probes: Array, arguments: Iterable[Taint | None]) -> Hashable:
    """Which probes are NaN, Inf and -Inf, and which strands came in."""
    kinds = np.isnan(probes) + 2 * (probes == np.inf) + 3 * (probes == -np.inf)
    strands = tuple(taint and tuple(flow.strand.key for flow in taint.flows) for taint in arguments)
    return kinds.astype(np.int8).tobytes(), strands


class Triage:
    """One for each graph."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._outcomes: dict[Hashable, Outcome] = {}
        self._curious_replays = _CURIOUS_REPLAYS

    def remember(self, pattern: Hashable, outcome: Outcome) -> None:
        self._outcomes.pop(pattern, None)
        self._outcomes[pattern] = outcome
        if len(self._outcomes) > _MOST_OUTCOMES:
            del self._outcomes[next(iter(self._outcomes))]

    def recall(self, pattern: Hashable) -> Outcome | None:
        """An outcome that holds for this call too: only constants leave, or only what is no news."""
        if (outcome := self._outcomes.get(pattern)) is None:
            return None
        if self._session.has_fault:
            return outcome
        is_settled = all(
            len(taint.strands) == 1 and self._is_no_news(taint.flows[0].strand, outcome)
            for taint in outcome.leaving.values()
        )
        return outcome if is_settled and not outcome.is_suspect else None

    def _is_no_news(self, strand: Strand, outcome: Outcome) -> bool:
        return strand.cause in _TIMELESS or strand.key in outcome.stored or self._session.has_reported(strand)

    def is_curious(self, op_count: int) -> bool:
        """Whether to replay a call that can do no harm, for its exact counts. A few short ones are."""
        if op_count > _MOST_CURIOUS_OPS or not self._curious_replays:
            return False
        self._curious_replays -= 1
        return True
