"""Finds the places at which both runs go on from a value that they share, to values that they do not."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from opscope.analysis.diff.events import Array
from opscope.analysis.diff.ports.levels import RELATED, Levels
from opscope.analysis.diff.ports.twins import NEAR
from opscope.analysis.diff.relevance import JUMP, SMALL_JUMP

_MOST_TRIED = 300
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
        self._shared_behind = cache(self._find_shared_behind)

    def __iter__(self) -> Iterator[Fork]:
        """In the order in which they come to count in A."""
        offered = self._jumps(self._events.in_b, _MOST_OFFERED)
        pairs = [(b, shared) for b in offered for shared in self._shared_behind(b)]
        readers, values = np.array(pairs, np.int64).reshape(-1, 2).T
        for a in self._jumps(~self._events.in_b, _MOST_TRIED):
            scores: dict[int, float] = {}
            for shared in self._shared_behind(a):
                for b in set(readers[self._are_same(shared, values, self._bound(a))].tolist()):
                    # An activation in common says more than a weight, which every pass reads.
                    scores[b] = scores.get(b, 0) + 1 + bool(self._twins.is_deep[shared])
            branches = [b for b in scores if self._may_pair(a, b)]
            branches.sort(key=lambda b: (-scores[b], self._levels.due[b], b))
            if branches:
                yield Fork(a, branches[:_MOST_BRANCHES], self._bound(a))

    def _jumps(self, side: Array, most: int) -> list[int]:
        """The first at each site, and of too many those beyond the tolerance."""
        events, levels = self._events, self._levels
        found = np.flatnonzero(side & (levels.jump >= SMALL_JUMP) & ~events.are(lambda site: site.initialises))
        _, firsts = np.unique(2 * events.site[found] + levels.is_beyond[found], return_index=True)
        found = np.sort(found[firsts])
        found = found[np.argsort(~levels.is_beyond[found], kind="stable")[:most]]
        return list(found[np.lexsort((found, levels.due[found]))].tolist())

    def _bound(self, event: int) -> float:
        """An error between those before and after its jump."""
        before, after = self._levels.inherited[event], self._levels.level[event]
        return float(min(max(math.sqrt(before * after), min(JUMP * before, after / 2)), NEAR))

    def _find_shared_behind(self, event: int) -> list[int]:
        """The nearest values that it was computed from and that the other run has too."""
        twins, bound = self._twins, self._bound(event)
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
        # Both sides of a fork lead to the same next twins, or to none.
        if max(level[a], level[b]) > JUMP * min(level[a], level[b]) and min(level[a], level[b]) < RELATED:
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
