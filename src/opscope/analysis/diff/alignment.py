"""Pairs the items of two sequences by their labels, from the most telling label to the least.

A label pairs its items only if both sides of a gap have as many of them. The longest chain of all labels' pairs that
keeps its order splits the gap into smaller ones, in which a label that was ambiguous may no longer be.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opscope.analysis.diff.events import NONE, Array

_MOST_ROUNDS = 8


class Labels(NamedTuple):
    """Each has a number for each item, or NONE for one that it must not pair.

    `sure` labels also pair items that have moved, and the first repeats of a loop whose lengths differ. `last` pairs
    an item only if no other is left in its gap.
    """

    sure: Sequence[Array]
    likely: Sequence[Array]
    last: Array


def align(group: Array, count_a: int, labels: Labels) -> Array:
    """The partner of each item, or NONE. The first `count_a` items are one side, and pairs stay within a `group`."""
    pairing = _Pairing(group, count_a)
    for _ in range(_MOST_ROUNDS):
        if not pairing.anchor(labels.sure, labels.likely):
            break
    for label in labels.sure:
        pairing.anchor([], [label], same_count=False)
    pairing.join(*pairing.candidates(labels.last, pairing.gap, alone=True))
    return pairing.partner


def doubtful(group: Array, count_a: int, label: Array, unmatched: Array) -> int:
    """How many of the `unmatched` items share their label and group with one on the other side."""
    keys = combined(group[unmatched], label[unmatched])
    of_a, of_b = keys[unmatched < count_a], keys[unmatched >= count_a]
    return int(np.isin(of_a, of_b).sum() + np.isin(of_b, of_a).sum())


def combined(first: Array, second: Array) -> Array:
    """A hash of two whole numbers, never negative."""
    mixed = first.astype(np.uint64)  # worked on in place, as fresh memory costs more than the arithmetic
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(31)
    mixed ^= second.astype(np.int64, copy=False).view(np.uint64)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed >>= np.uint64(1)
    return mixed.view(np.int64)


class _Pairing:
    def __init__(self, group: Array, count_a: int) -> None:
        self.partner = np.full(len(group), NONE)
        self.gap = group.astype(np.int64)
        self._group, self._count_a = group, count_a
        # Groups can interleave, as when a compiled call is recorded after the step in which it began.
        in_b = np.arange(len(group)) >= count_a
        self._order = np.lexsort((group, in_b))
        self._place = np.argsort(self._order, kind="stable")
        self._is_anchor = np.zeros(len(group), bool)

    def join(self, a: Array, b: Array) -> None:
        self.partner[a], self.partner[b] = b, a

    def anchor(self, sure: Sequence[Array], likely: Sequence[Array], *, same_count: bool = True) -> int:
        """Pair what keeps its order, and split the gaps there. Returns the number of new anchors.

        All labels propose before any pair is kept, or the few pairs of one could cut across the many of the next.
        """
        is_new = self.partner == NONE
        for label in sure:
            self.join(*self.candidates(label, self.gap))
        is_sure = self.partner != NONE
        for label in likely:
            self.join(*self.candidates(label, self.gap, same_count=same_count))
        a = self._order[: self._count_a]
        a = a[(is_new & (self.partner != NONE))[a]]
        if not len(a):
            return 0
        kept = a[_longest_rise(self._place[self.partner[a]])]
        self._is_anchor[kept] = self._is_anchor[self.partner[kept]] = True
        self.partner[~(is_sure | self._is_anchor) & is_new] = NONE
        passed = np.cumsum(self._is_anchor[self._order])
        passed[self._count_a :] -= passed[self._count_a - 1]
        self.gap = combined(self._group, passed[self._place])
        return len(kept)

    def candidates(
        self, label: Array, within: Array, *, same_count: bool = True, alone: bool = False
    ) -> tuple[Array, Array]:
        """The k-th unpaired item with a label on one side, and the k-th on the other."""
        free = np.flatnonzero(self.partner == NONE)
        free = free[label[free] != NONE]
        keys = combined(within[free], np.zeros_like(free) if alone else label[free])
        # Sorting hashes with the items in their low bits is ten times faster than argsort.
        bits = len(label).bit_length()
        packed = np.sort(keys >> bits << bits | free)
        items, keys = packed & (1 << bits) - 1, packed >> bits
        is_first = np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)]
        run, starts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
        in_a = np.bincount(run[items < self._count_a], minlength=len(starts))
        in_b = np.bincount(run, minlength=len(starts)) - in_a
        paired = np.where(in_a == in_b, in_a, 0) if same_count else np.minimum(in_a, in_b)
        if alone:
            paired[paired > 1] = 0
        at = np.flatnonzero(np.arange(len(items)) - starts[run] < paired[run])
        a, b = items[at], items[at + in_a[run[at]]]
        are_alike = (label[a] == label[b]) & (within[a] == within[b])
        return a[are_alike], b[are_alike]


def _longest_rise(values: Array) -> Array:
    """The positions of a longest increasing subsequence of distinct values."""
    # A value above all before it and below all after it is in every one, and most are.
    is_settled = (values == np.maximum.accumulate(values)) & (values == np.minimum.accumulate(values[::-1])[::-1])
    open_at = np.flatnonzero(~is_settled)
    ends: list[int] = []
    lengths = []
    for value in values[open_at].tolist():
        lengths.append(length := bisect_left(ends, value))
        ends[length : length + 1] = [value]
    wanted = len(ends) - 1
    for at in reversed(range(len(lengths))):
        if lengths[at] == wanted:
            is_settled[open_at[at]] = True
            wanted -= 1
    return np.flatnonzero(is_settled)
