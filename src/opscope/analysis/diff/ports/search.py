"""Decides at which forks a port really parts from its original."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opscope.analysis.diff.events import Array
from opscope.analysis.diff.parting import PLAIN
from opscope.analysis.diff.ports.forks import Fork, Forks
from opscope.analysis.diff.ports.levels import RELATED, Levels
from opscope.analysis.diff.ports.reasons import Reason, Reasons
from opscope.analysis.diff.relevance import JUMP
from opscope.analysis.diff.results import Cause
from opscope.recording.vocabulary import Kind

_MOST_EXPLAINED = 40
_ROUNDING = (Cause.AMPLIFIED, Cause.KERNEL)
_STATISTICS = (Kind.SUM, Kind.MEAN, Kind.NORM, Kind.VARIANCE, Kind.EXTREMUM)
_MOST_ENDINGS = 100


class Finding(NamedTuple):
    """`error` is that of the reason's results, if they can be compared, and `before` that of what went into them."""

    reason: Reason
    error: float | None
    before: float | None
    jump: float = 0.0
    is_beyond: bool = True


class PortSearch:
    def __init__(self, levels: Levels) -> None:
        self._levels, self._twins, self._events = levels, levels.twins, levels.events
        self._reasons = Reasons(levels)
        self._has_training = any(site.trains for site in self._events.sites)
        self._found = list(self._findings())
        twins, is_beyond = self._twins, levels.is_beyond
        is_twinned = twins.is_telling & (twins.error < RELATED) & levels.computes & ~self._events.from_gradient
        self._drifted = np.flatnonzero(is_twinned & is_beyond & is_beyond[twins.partner] & ~self._events.in_b)

    def partings(self) -> list[Finding]:
        """The first is where the runs part."""
        beyond = [each for each in self._found if each.is_beyond and self._is_clear(each)]
        if beyond and beyond[0].reason.cause not in _ROUNDING:
            return beyond
        # A change in the program may be within the tolerance where it is made, and grow past it later.
        unclear = [each for each in self._found if each.is_beyond]
        symptoms = [*(each.reason.a for each in beyond[:1] or unclear[:1]), *self._drifted[:1].tolist()]
        if not symptoms:
            return list(self._endings())[:1]
        behind = np.zeros(self._events.count, bool)
        behind[symptoms] = True
        behind = self._events.spread(behind, ~behind[self._events.source], backwards=True)
        earlier = [each for each in self._found if behind[each.reason.a] and self._is_clear(each)]
        if changes := [each for each in earlier if each.reason.cause not in _ROUNDING]:
            return [max(changes, key=lambda each: each.jump)]
        return beyond or unclear[:1] * (not len(self._drifted)) or [self._drift()]

    def slight_changes(self) -> list[Reason]:
        """Options that differ, to an effect that is within the tolerance."""
        return [each.reason for each in self._found if not each.is_beyond and each.reason.cause == Cause.ATTRIBUTE]

    def _is_clear(self, finding: Finding) -> bool:
        return finding.jump >= JUMP or finding.reason.cause == Cause.ATTRIBUTE

    def _findings(self) -> Iterator[Finding]:
        levels, events, slight = self._levels, self._events, 0
        explained = 0
        for fork in Forks(levels):
            is_beyond = bool(levels.is_beyond[fork.a] and levels.is_beyond[fork.b[0]])
            if (self._has_training and events.is_aside[fork.a]) or (not is_beyond and slight >= _MOST_EXPLAINED):
                continue
            reason = self._reasons.at(fork)
            if self._is_logging(fork, reason):
                continue
            error = self._error(*reason.results)
            if reason.cause == Cause.ATTRIBUTE and error is not None and self._is_still_felt(fork):
                is_beyond |= not self._twins.agrees[reason.results[0]] and error < RELATED
            yield Finding(reason, error, float(levels.inherited[fork.a]), float(levels.jump[fork.a]), is_beyond)
            slight, explained = slight + (not is_beyond), explained + is_beyond
            if explained == _MOST_EXPLAINED:
                return

    def _is_still_felt(self, fork: Fork) -> bool:
        """Whether what follows is off by more than rounding, however much a sum has diluted the error."""
        return bool(self._levels.jump[fork.a] >= JUMP)

    def _is_logging(self, fork: Fork, reason: Reason) -> bool:
        """Whether each run reports another statistic of the same value, or one that is all rounding."""
        events = self._events
        kinds = {events.facts(op).kind for op in (fork.a, fork.b[0])}
        if not events.is_aside[[fork.a, fork.b[0]]].all() or kinds.isdisjoint(_STATISTICS):
            return False
        return reason.cause == Cause.AMPLIFIED or (reason.cause == Cause.OP and kinds != {Kind.SUM, Kind.MEAN})

    def _error(self, a: int, b: int) -> float | None:
        error = self._twins.likeness(a, b)
        is_comparable = error < RELATED or self._events.shape[a] == self._events.shape[b]
        return error if is_comparable else None

    def _drift(self) -> Finding:
        a = int(self._drifted[0])
        b = int(self._twins.partner[a])
        reason = Reason(Cause.DRIFT, a, b, PLAIN[Cause.DRIFT], (a, b))
        return Finding(reason, float(self._twins.error[a]), float(self._levels.inherited[a]))

    def _endings(self) -> Iterator[Finding]:
        """Results that differ only in how their elements were moved at the end, which no arithmetic then shows."""
        events, twins = self._events, self._twins
        is_last = twins.is_telling & twins.is_deep & ~events.from_gradient & ~self._is_computed_with
        is_last &= ~events.are(lambda site: site.builds or (site.slot and not site.only_moves))
        ours, theirs = (
            np.flatnonzero(is_last & side)[-_MOST_ENDINGS:].tolist() for side in (~events.in_b, events.in_b)
        )
        for a in ours:
            alike = [b for b in theirs if events.shape[b] == events.shape[a]]
            if not alike or any(twins.in_order(a, b) < RELATED for b in alike):
                continue
            if found := next(filter(None, (self._reasons.rearranged(a, b, RELATED) for b in alike)), None):
                yield Finding(found, twins.in_order(*found.results), None)
            elif lone := [b for b in alike if not (twins.agrees[a] or twins.agrees[b])]:
                if events.facts(a).only_moves and events.facts(lone[0]).only_moves:
                    yield Finding(
                        self._reasons.other_elements(a, lone[0], (a, lone[0])), twins.in_order(a, lone[0]), None
                    )

    @property
    def _is_computed_with(self) -> Array:
        events = self._events
        return np.bincount(events.source[~events.is_read_out[events.reader]], minlength=events.count) > 0
