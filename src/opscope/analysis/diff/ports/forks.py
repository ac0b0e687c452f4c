"""Finds the places at which both runs go on from a value that they share, to values that they do not."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from opscope.analysis.diff.events import Array
from opscope.analysis.diff.ports.levels import RELATED, Levels
from opscope.analysis.diff.ports.twins import NEAR
from opscope.analysis.diff.relevance import JUMP, SMALL_JUMP
from opscope.recording.vocabulary import Kind

_MOST_BEYOND, _MOST_WITHIN = 200, 40
_MOST_AHEAD = 10
_MOST_OFFERED = 2000
_MOST_VISITED = 200
_MOST_BRANCHES = 4


class Fork(NamedTuple):
    """The op of A, and those of B that may stand for it, the likeliest first. Values within `bound` are the same."""

    a: int
    b: list[int]
    bound: float


class Forks:
    def __init__(self, levels: Levels) -> None:
        self._levels, self._twins, self._events = levels, levels.twins, levels.events
        self._shared_behind = cache(lambda event: self._shared_within(event, self._bound(event)))

    def __iter__(self) -> Iterator[Fork]:
        """In the order in which they come to count in A."""
        offered = self._jumps(self._events.in_b, _MOST_OFFERED, _MOST_OFFERED)
        direct = _table(offered, self._shared_behind)
        joined = cache(lambda: _table([b for b in offered if self._is_steep(b)], self._shared_ahead))
        for a in self._jumps(~self._events.in_b, _MOST_BEYOND, _MOST_WITHIN):
            branches = self._branches(a, self._shared_behind(a), direct)
            if not branches and self._is_steep(a):
                # Two values that have changed places have only what they are then joined with in common.
                branches = self._branches(a, self._shared_ahead(a), joined())
            if branches:
                yield Fork(a, branches, self._bound(a))

    def _branches(self, a: int, shared: list[int], table: Array) -> list[int]:
        scores: dict[int, float] = {}
        for value in shared:
            for b in set(table[0][self._are_same(value, table[1], self._bound(a))].tolist()):
                # An activation in common says more than a weight, which every pass reads.
                scores[b] = scores.get(b, 0) + 1 + bool(self._events.is_deep[value])
        is_aside = self._events.is_aside
        branches = sorted(scores, key=lambda b: (is_aside[b] != is_aside[a], -scores[b], self._levels.due[b], b))
        return list(islice((b for b in branches if self._may_pair(a, b)), _MOST_BRANCHES))

    def _jumps(self, side: Array, most_beyond: int, most_within: int) -> list[int]:
        """The first at each site: the earliest of those beyond the tolerance, and the steepest of the others."""
        events, levels = self._events, self._levels
        is_jump = (levels.jump >= SMALL_JUMP) & (levels.inherited < RELATED)
        found = np.flatnonzero(side & is_jump & ~events.are(lambda site: site.initialises))
        _, firsts = np.unique(2 * events.site[found] + levels.is_beyond[found], return_index=True)
        found = np.sort(found[firsts])
        beyond, within = found[levels.is_beyond[found]], found[~levels.is_beyond[found]]
        found = np.concatenate([beyond[:most_beyond], within[np.argsort(-levels.jump[within])[:most_within]]])
        return list(found[np.lexsort((found, levels.due[found]))].tolist())

    def _is_steep(self, event: int) -> bool:
        return bool(self._levels.jump[event] >= JUMP**2 or self._levels.level[event] >= RELATED)

    def _shared_ahead(self, event: int) -> list[int]:
        """Its own shared values, and those of the first op that joins it with another."""
        events, last = self._events, event
        for _ in range(_MOST_AHEAD):
            readers = [own for own in events.readers(last).tolist() if not events.from_gradient[own]]
            if not readers or events.facts(last := readers[0]).kind == Kind.MATMUL:
                break
            found = self._shared_within(last, self._bound(event))
            if len({*found, *self._shared_behind(event)}) > len(self._shared_behind(event)):
                return found
        return self._shared_behind(event)

    def _bound(self, event: int) -> float:
        """An error between those before and after its jump."""
        before, after = self._levels.inherited[event], self._levels.level[event]
        return float(min(max(math.sqrt(before * after), min(JUMP * before, after / 2)), NEAR))

    def _shared_within(self, event: int, bound: float) -> list[int]:
        """The nearest values that it was computed from and that the other run has too."""
        twins = self._twins
        found, seen, waiting = [], set[int](), self._events.inputs(event)
        while waiting and len(seen) < _MOST_VISITED:
            if (source := waiting.pop(0)) in seen:
                continue
            seen.add(source)
            if twins.is_telling[source] and twins.error[source] <= bound:
                found.append(source)
            if source not in found[-1:] or self._is_cut(source):
                waiting += self._events.inputs(source)
        return found

    def _is_cut(self, event: int) -> bool:
        """The other run may use the whole of what this is a slice or a copy of."""
        events = self._events
        return events.facts(event).only_moves and any(
            events.size[own] != events.size[event] for own in events.inputs(event)
        )

    def _are_same(self, a: int, b: Array, bound: float) -> Array:
        same = np.zeros(len(b), bool)
        alike = np.flatnonzero(self._events.size[b] == self._events.size[a])
        for at in alike[self._twins.in_any_order(np.full(len(alike), a), b[alike]) <= bound].tolist():
            same[at] = self._twins.likeness(a, int(b[at])) <= bound
        return same

    def _may_pair(self, a: int, b: int) -> bool:
        events, level = self._events, self._levels.level
        if events.from_gradient[a] != events.from_gradient[b]:
            return False
        # Within the tolerance, both sides of a fork lead to the same next twins.
        if not self._levels.is_beyond[[a, b]].all() and level[[a, b]].max() > JUMP * level[[a, b]].min():
            return False
        return not events.from_gradient[a] or bool(self._ends(a) & self._ends(b))

    def _ends(self, event: int) -> set[int]:
        """The sizes of the gradients and weights that it ends in, and 0 for a later pass.

        Gradients of other sizes belong to weights that one run has fused, and cannot be compared.
        """
        events, found, waiting = self._events, set[int](), [event]
        seen = {event}
        for reached in waiting:
            readers = events.readers(reached).tolist()
            if not events.from_gradient[reached] and events.facts(reached).makes_activation:
                return found | {0} if self._levels.is_beyond[reached] else found
            if not readers:
                found.add(int(events.size[reached]))
            if len(waiting) < 10 * _MOST_VISITED:
                waiting += [reader for reader in readers if reader not in seen]
                seen.update(readers)
        return found


def _table(ops: list[int], shared: Callable[[int], list[int]]) -> Array:
    """Two rows: each op as often as it has shared values, and those."""
    return np.array([(op, value) for op in ops for value in shared(op)], np.int64).reshape(-1, 2).T
