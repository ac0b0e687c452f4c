"""Pairs the ops of threads by what they read, since the order in which threads ran shows nothing."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from itertools import islice

import numpy as np

from opscope.analysis.diff.alignment import combined
from opscope.analysis.diff.events import NONE, Array, Events

_MOST_ALIKE = 1000


def pair_threads(events: Events, partner: Array) -> Array:
    """Corrects `partner`, and returns which events only one run has because a thread of it had worked further ahead."""
    in_thread = events.are(lambda site: site.in_thread)
    if not (in_thread[: events.count_a].any() and in_thread[events.count_a :].any()):
        return np.zeros(events.count, bool)
    label = events.sites.labels(lambda site: (site.op, site.slot, site.phase, site.module, site.texts))[events.site]
    label = combined(label, events.shape)
    in_both = np.isin(label, np.intersect1d(label[~events.in_b], label[events.in_b]))
    races = in_thread & in_both
    prints = _signatures(events)
    if (races & ((partner == NONE) | (prints != prints[partner]))).any():
        # The main thread, too, may take the results in the order in which they came.
        follows = events.spread(races, in_both[events.reader] & ~events.are(lambda site: site.trains)[events.reader])
        label = np.where(in_thread, label, combined(label, events.step))
        _Lineage(events, partner, label, prints, races, follows).pair()
    prepares = events.are(lambda site: not (site.module or site.trains or site.makes_activation))
    return np.asarray(races & prepares & (partner == NONE))


def _signatures(events: Events) -> Array:
    """The fingerprints, or if a run has none, hashes of the ranges."""
    has_print = events.fingerprint != NONE
    if has_print[: events.count_a].any() and has_print[events.count_a :].any():
        return np.asarray(events.fingerprint)
    return np.where(np.isnan(events.min), NONE, combined(events.min.view(np.int64), events.max.view(np.int64)))


class _Lineage:
    """An op's counterpart has the same code, and reads the counterparts of its inputs."""

    def __init__(
        self, events: Events, partner: Array, label: Array, prints: Array, races: Array, follows: Array
    ) -> None:
        self._events, self._partner, self._label, self._races = events, partner, label, races
        self._prints, self._by_order = prints, partner.copy()
        self._open = np.flatnonzero(follows)
        others = partner[self._open]
        partner[self._open] = partner[others[others != NONE]] = NONE

    def pair(self) -> None:
        events = self._events
        sources = self._open[~events.has_input[self._open]]
        self._join_equal(sources.tolist(), lambda event: (self._label[event], self._prints[event]))
        self._pair_forwards(settles=False)
        # What is left begins with a value that differs. Its use tells best which value of the other run it stands for.
        self._pair_backwards()
        self._pair_forwards(settles=True)

    def _join(self, a: int, b: int) -> None:
        self._partner[a], self._partner[b] = b, a

    def _join_equal(self, chosen: Iterable[int], key: Callable[[int], Hashable]) -> None:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for event in chosen:
            if not self._events.in_b[event]:
                waiting[key(event)].append(event)
            elif equal := waiting.get(key(event)):
                self._join(equal.popleft(), event)

    def _pair_forwards(self, *, settles: bool) -> None:
        """If it `settles`, an op with no such counterpart takes the one that it had by its order."""
        events, partner, label = self._events, self._partner, self._label
        left = self._open[partner[self._open] == NONE]
        offered: dict[Hashable, deque[int]] = defaultdict(deque)
        for b in left[left >= events.count_a].tolist():
            offered[label[b], *self._values(events.inputs(b))].append(b)
        for a in left[left < events.count_a].tolist():
            alike = offered.get((label[a], *self._values(partner[events.inputs(a)].tolist())), deque())
            while alike and partner[alike[0]] != NONE:
                alike.popleft()
            if alike and (settles or events.has_input[a]):
                # A number that the op was given may be all that tells two of them apart.
                equal = (
                    b for b in islice(alike, _MOST_ALIKE) if partner[b] == NONE and self._prints[b] == self._prints[a]
                )
                self._join(a, next(equal, alike[0]))
            elif settles and self._by_order[a] != NONE and partner[self._by_order[a]] == NONE:
                self._join(a, self._by_order[a])

    def _values(self, in_b: list[int]) -> list[int]:
        """Equal values stand for one another, as the views of one weight do that each thread takes."""
        prints = self._prints
        return [own if own == NONE else NONE - 1 - own if prints[own] == NONE else int(prints[own]) for own in in_b]

    def _pair_backwards(self) -> None:
        events, partner = self._events, self._partner
        lacks_pair = np.zeros(events.count, bool)
        lacks_pair[self._open] = partner[self._open] == NONE
        lacks_pair[events.count_a :] = False
        # Past the first op that takes in a tensor of another origin, the main thread's own order holds again.
        is_settled = lacks_pair & ~self._races & (np.bincount(events.reader, minlength=events.count) > 1)
        for a in np.flatnonzero(is_settled).tolist():
            if (b := self._by_order[a]) != NONE and partner[b] == NONE:
                self._join(a, b)
        for a in np.unique(events.reader[lacks_pair[events.source]])[::-1].tolist():
            if partner[a] == NONE:
                continue
            for one, other in zip(events.inputs(a), events.inputs(partner[a]), strict=False):
                if partner[one] == partner[other] == NONE and self._label[one] == self._label[other]:
                    self._join(one, other)
