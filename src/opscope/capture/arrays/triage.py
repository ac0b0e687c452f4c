"""Decides which calls of a compiled graph are worth a replay, and what to say of those that get none.

A call brings back one sum for each output, its *probe*. A probe that is not finite says little: masks make some so in
every healthy step, and a sum can overflow. Only a replay tells, and it is slow, so its outcome is used again for as
long as the same probes are bad in the same way.
"""

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from opscope.capture.arrays.values import Array
from opscope.capture.lineage import Flow
from opscope.capture.rules.discards import Discard
from opscope.capture.rules.runs import Taint
from opscope.capture.session import Session
from opscope.recording.vocabulary import Cause

_MOST_OUTCOMES = 64
_OPTIONAL_REPLAYS = 3
_MOST_OPS_OF_AN_OPTIONAL_REPLAY = 20_000
_MOST_OPS_OF_A_SEARCH = 200_000
_TIMELESS = (Cause.LITERAL, Cause.ALLOWED)


@dataclass
class Outcome:
    """What a replay found. `leaving` has the taints of the call's results and state, under keys of the adapter's."""

    finite: list[bool | None]
    leaving: dict[Hashable, Taint]
    is_suspect: bool  # a NaN met a check for harm, so that the next call may fare otherwise
    stored: Container[Hashable] = ()  # the keys of taint sources that the state held already, such as a metric's total
    discard: Discard | None = None  # of a loss or a gradient, within the call


def pattern_of(probes: Array, arguments: Iterable[Taint | None]) -> Hashable:
    """Which probes are NaN, Inf and -Inf, and which taint sources came in."""
    kinds = np.isnan(probes) + 2 * (probes == np.inf) + 3 * (probes == -np.inf)
    taint_sources = tuple(taint and tuple(flow.source.key for flow in taint.flows) for taint in arguments)
    return kinds.astype(np.int8).tobytes(), taint_sources


class Triage:
    """One for each graph."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._outcomes: dict[Hashable, Outcome] = {}
        self._optional_replays = _OPTIONAL_REPLAYS
        self._explained: set[int] = set()  # the probes that may have overflowed and were looked into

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
        if outcome.discard and outcome.discard.is_lost:
            return None  # it may be the first of a run, whose origin is needed
        is_settled = all(
            len(taint.parts) == 1 and self._is_no_news(taint.flows[0], outcome) for taint in outcome.leaving.values()
        )
        return outcome if is_settled and not outcome.is_suspect else None

    def _is_no_news(self, flow: Flow, outcome: Outcome) -> bool:
        source = flow.source
        if outcome.discard and source.is_discarded:
            return True
        return source.cause in _TIMELESS or source.key in outcome.stored or self._session.has_reported(source)

    def may_hide_overflow(self, probes: Array, op_count: int) -> bool:
        """Whether to replay a call that can do no other harm: once for each probe that is +Inf or NaN."""
        is_sought = not self._session.options.guards and op_count <= _MOST_OPS_OF_A_SEARCH
        new = set(np.flatnonzero(~(probes < np.inf)).tolist()) - self._explained if is_sought else set()
        self._explained |= new
        return bool(new)

    def take_optional_replay(self, op_count: int) -> bool:
        """Whether to replay a call that can do no harm, for its exact counts. A few short ones are."""
        if op_count > _MOST_OPS_OF_AN_OPTIONAL_REPLAY or not self._optional_replays:
            return False
        self._optional_replays -= 1
        return True
