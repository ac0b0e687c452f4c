"""Decides at which forks a port really parts from its original."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from opscope.analysis.diff.functions.recogniser import Recogniser
from opscope.analysis.diff.parting import PLAIN
from opscope.analysis.diff.ports.explainer import Explainer
from opscope.analysis.diff.ports.forks import Fork, Forks
from opscope.analysis.diff.ports.levels import RELATED, Levels
from opscope.analysis.diff.ports.reason import Reason
from opscope.analysis.diff.ports.statistics import checks_a_result, is_statistic
from opscope.analysis.diff.relevance import JUMP
from opscope.analysis.diff.results import Cause
from opscope.recording.vocabulary import Kind

_MOST_EXPLAINED = 100
_MOST_ENDINGS = 100
_ROUNDING = (Cause.AMPLIFIED, Cause.KERNEL, Cause.DTYPE)
_CERTAIN = (Cause.ATTRIBUTE, Cause.LAYOUT, Cause.WEIGHT, Cause.INPUT, Cause.RANDOM)
_STATISTICS = (Kind.SUM, Kind.MEAN, Kind.NORM, Kind.VARIANCE, Kind.EXTREMUM)


class Finding(NamedTuple):
    """`error` is that of the reason's results, if they can be compared, and `before` that of what went into them."""

    at: int  # the op of A at which it was found
    reason: Reason
    error: float | None
    before: float | None
    jump: float = 0.0
    is_beyond: bool = True

    @property
    def weight(self) -> float:
        """Less of a jump will do where the two programs are seen to differ."""
        return self.jump * (1 if self.reason.cause in _ROUNDING else JUMP)

    @property
    def is_clear(self) -> bool:
        return self.jump >= JUMP or self.reason.cause in _CERTAIN


class PortSearch:
    def __init__(self, levels: Levels, recogniser: Recogniser) -> None:
        self._levels, self._twins, self._events = levels, levels.twins, levels.events
        self._recogniser, self._explainer = recogniser, Explainer(levels, recogniser)
        self._has_training = any(site.trains for site in self._events.sites)
        self._found = list(islice(self._findings(), _MOST_EXPLAINED))

    def partings(self) -> list[Finding]:
        """The first is where the runs part."""
        beyond = [each for each in self._found if each.is_beyond and each.is_clear]
        if beyond and beyond[0].reason.cause in _CERTAIN:
            return beyond
        if (symptom := next(iter(beyond), None) or self._drift()) is None:
            return list(islice(self._endings(), 1))
        # A change in the program may be within the tolerance where it is made, and grow past it later.
        behind = np.arange(self._events.count) == symptom.at
        behind = self._events.spread(behind, ~behind[self._events.source], backwards=True)
        earlier = [each for each in self._found if behind[each.at] and each.is_clear]
        first = max([symptom, *earlier], key=lambda each: each.weight)
        if first.reason.cause not in _CERTAIN and not self._levels.is_local:
            # A few huge elements, as a language model has, make all that follows look near. So look nearby.
            nearby = PortSearch(Levels(self._twins, is_local=True), self._recogniser)._found
            hidden = [each for each in nearby if behind[each.at] and each.is_beyond and each.is_clear]
            if hidden and hidden[0].weight > first.weight:
                first = hidden[0]
        return [first, *(each for each in beyond if each is not first)]

    def slight_changes(self) -> list[Reason]:
        """Options that differ, to an effect that is within the tolerance."""
        slight = [each.reason for each in self._found if not each.is_beyond and each.reason.cause == Cause.ATTRIBUTE]
        # Results of other sizes are other stages, as of a mean that one run takes axis by axis.
        return [reason for reason in slight if reason.changes and len({*self._events.size[[*reason.results]]}) == 1]

    def _findings(self) -> Iterator[Finding]:
        levels = self._levels
        for fork, reason in filter(None, map(self._explained, Forks(levels))):
            error, jump = self._error(reason), float(levels.jump[fork.a])
            is_beyond = bool(levels.is_beyond[fork.a] and levels.is_beyond[fork.b[0]])
            # An option counts by its own result, however much a sum then dilutes the error, unless that is all gone.
            if reason.cause == Cause.ATTRIBUTE and reason.changes and jump >= JUMP and error is not None:
                is_beyond |= error < RELATED and not self._twins.agrees[reason.results[0]]
            yield Finding(fork.a, reason, error, float(levels.inherited[fork.a]), jump, is_beyond)

    def _explained(self, fork: Fork) -> tuple[Fork, Reason] | None:
        """A line that logs may come before the one that stands for A's."""
        if self._has_training and self._events.is_aside[[fork.a, fork.b[0]]].all():
            return None
        reason = self._explainer.at(fork)
        if not self._is_logging(fork, reason):
            return fork, reason
        rest = [b for b in fork.b[1:] if not is_statistic(self._twins, b)]
        is_passed = rest and is_statistic(self._twins, fork.b[0]) and not is_statistic(self._twins, fork.a)
        return self._explained(fork._replace(b=rest)) if is_passed else None

    def _is_logging(self, fork: Fork, reason: Reason) -> bool:
        """Whether each run reports another statistic of the same value, or one that is all rounding."""
        events = self._events
        kinds = {events.facts(op).kind for op in (fork.a, fork.b[0])}
        aside = [op for op in (fork.a, fork.b[0]) if events.is_aside[op]]
        if any(checks_a_result(self._twins, op) for op in aside):
            return True
        if len(aside) == 1:  # the other run's op is a part of its model, and has no counterpart here
            reduces = events.facts(aside[0]).kind in _STATISTICS and is_statistic(self._twins, aside[0])
            return reason.cause == Cause.OP and (self._has_training or reduces)
        if not aside or kinds.isdisjoint(_STATISTICS):
            return False
        if reason.cause == Cause.OP and kinds != {Kind.SUM, Kind.MEAN}:
            return any(is_statistic(self._twins, op) for op in aside)
        return reason.cause == Cause.AMPLIFIED

    def _error(self, reason: Reason) -> float | None:
        a, b = reason.results
        if reason.cause == Cause.LAYOUT:  # the order of the elements is what differs
            return self._twins.in_order(a, b) if self._events.shape[a] == self._events.shape[b] else None
        error = self._twins.likeness(a, b)
        is_comparable = error < RELATED or (self._events.shape[a] == self._events.shape[b] and not reason.may_be_unlike)
        return error if is_comparable else None

    def _drift(self) -> Finding | None:
        """The first result that both runs have, that is beyond the tolerance and that nothing after it makes good."""
        events, twins, levels = self._events, self._twins, self._levels
        is_twinned = twins.is_telling & (twins.error < RELATED) & levels.computes & ~events.from_gradient
        drifted = np.flatnonzero(is_twinned & levels.is_beyond & levels.is_beyond[twins.partner] & ~events.in_b)
        drifted = drifted[~events.is_aside[drifted] | (not self._has_training and levels.is_last[drifted])]
        if not len(drifted):
            return next((each for each in self._found if each.is_beyond), None)
        a, b = int(drifted[0]), int(twins.partner[drifted[0]])
        reason = Reason(Cause.DRIFT, a, b, PLAIN[Cause.DRIFT], (a, b))
        return Finding(a, reason, float(twins.error[a]), float(levels.inherited[a]))

    def _endings(self) -> Iterator[Finding]:
        """Results that differ only in how their elements were moved at the end, which no arithmetic then shows."""
        events, twins, operands = self._events, self._twins, self._explainer.operands(RELATED)
        is_read = np.bincount(events.source[~events.is_read_out[events.reader]], minlength=events.count) > 0
        is_end = twins.is_telling & events.is_deep & ~events.from_gradient & ~is_read & ~events.is_read_out
        is_end &= ~events.are(lambda site: site.initialises or (site.slot and not site.only_moves))
        ours, theirs = (np.flatnonzero(is_end & side)[-_MOST_ENDINGS:].tolist() for side in (~events.in_b, events.in_b))
        for a in ours:
            alike = [b for b in theirs if events.shape[b] == events.shape[a]]
            if any(twins.in_order(a, b) < RELATED for b in alike):
                continue
            for b in alike:
                are_picked = events.facts(a).only_moves and events.facts(b).only_moves
                are_lone = are_picked and not (twins.agrees[[a, b]] | self._levels.is_beyond[[a, b]]).any()
                if reason := operands.rearranged(a, b) or (operands.other_elements(a, b) if are_lone else None):
                    yield Finding(a, reason, twins.in_order(*reason.results), None)
