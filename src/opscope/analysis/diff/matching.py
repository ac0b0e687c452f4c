"""Finds each event's counterpart in the other run, and whether the two agree."""

from enum import IntEnum
from operator import attrgetter

import numpy as np

from opscope.analysis.diff.alignment import Labels, align, combined, doubtful
from opscope.analysis.diff.distance import Distance, Tolerance, distance, may_agree
from opscope.analysis.diff.events import NONE, SURE_MASK, Array, Events
from opscope.analysis.diff.results import Counts
from opscope.analysis.diff.sites import SiteFacts
from opscope.analysis.diff.threads import pair_threads
from opscope.recording.vocabulary import Kind, Phase

_STEPS_APART = 4
_SPREAD = 8
_NEIGHBOURS = (0, -1, 1, -2, 2, -3)


class State(IntEnum):
    AGREES = 0
    DIFFERS = 1
    ALONE = 2  # the other run has neither the op nor its value
    PASSES = 3  # alone, but it hands on its input unchanged
    BLANK = 4  # there is no value to compare


class Matching:
    """`partner` is mutual, except where one value stands for several equal ones in the other run."""

    def __init__(self, events: Events, tolerance: Tolerance | None) -> None:
        self.events, self.tolerance = events, tolerance
        self.in_both = np.isin(events.step, np.intersect1d(events.step[~events.in_b], events.step[events.in_b]))
        self._family = events.sites.labels(lambda site: (site.family, site.slot))[events.site]
        self._passes = self._hand_on_their_input()
        self._is_masked = events.is_masked & bool(tolerance)  # a mask's numbers vary with the dtype
        self.partner = align(events.step, events.count_a, self._labels())
        self.is_ahead = pair_threads(events, self.partner)
        self.state = np.full(events.count, State.ALONE, np.int8)
        self.error = np.zeros(events.count)
        self._compare()
        # Within a wide tolerance many tensors are near, so a twin must be about as near as most pairs are.
        errors = self.error[(self.state == State.AGREES) & (self.error > 0)]
        self._usual_error = _SPREAD * max(
            np.quantile(errors, 0.9) if len(errors) else 0, events.roundoff.max(initial=0)
        )
        self._correct_by_value()
        self._part_unrelated_views()
        self.state[(self.state == State.ALONE) & self._passes] = State.PASSES
        self.state[~events.is_measured] = State.BLANK
        self.agrees, self.differs = self.state == State.AGREES, self.state == State.DIFFERS
        self.is_compared = self.agrees | self.differs

    def between(self, a: Array | list[int], b: Array | list[int]) -> Distance:
        return distance(self.events, np.asarray(a, np.int64), np.asarray(b, np.int64), self.tolerance)

    def counts(self) -> Counts:
        events, in_a = self.events, ~self.events.in_b
        unmatched = np.flatnonzero((self.partner == NONE) & self.in_both)
        return Counts(
            matched=int((in_a & (self.partner != NONE)).sum()),
            compared=int((in_a & self.is_compared).sum()),
            differing=int((in_a & self.differs).sum()),
            unmatched_a=int(in_a[unmatched].sum()),
            unmatched_b=int(events.in_b[unmatched].sum()),
            doubtful=doubtful(events.step, events.count_a, self._family, unmatched),
        )

    def _labels(self) -> Labels:
        """No label holds a line or a file name. The module comes second, as inserting a layer renumbers the rest."""
        events = self.events

        def label(*names: str, shape: bool = False) -> Array:
            numbers = events.sites.labels(attrgetter(*names))[events.site]
            return combined(numbers, events.shape) if shape else numbers

        op = ("phase", "family", "slot", "forward_op")
        sure = [label(*op, "texts", shape=True), label(*op, "module", "inner_texts")]
        likely = [label(*op, "module", shape=True), label(*op, "inner_texts"), label(*op, shape=True)]
        likely.append(np.where(self._passes | ~events.has_input, NONE, label(*op)))  # any two constants would pair
        computes = events.is_measured & ~self._passes & ~events.is_read_out
        has_kind = computes & events.are(lambda site: site.kind != Kind.OTHER)
        likely.append(np.where(has_kind, label("kind", "slot", "trains", shape=True), NONE))
        return Labels(sure, likely, np.where(computes, label("trains", shape=True), NONE))

    def _hand_on_their_input(self) -> Array:
        events = self.events
        moving = np.flatnonzero(events.has_input & events.are(lambda site: site.only_moves))
        given = events.first_input(moving)
        apart = self.between(moving, given)
        # With a tolerance, a cast is rounding however small the tolerance is.
        rounding = 2 * events.roundoff[moving] * (events.roundoff[moving] > events.roundoff[given])
        passes = np.zeros(events.count, bool)
        passes[moving] = apart.agrees | (bool(self.tolerance) & apart.is_known & (apart.error <= rounding))
        return passes

    def _compare(self) -> None:
        events = self.events
        a = np.flatnonzero(self.partner[: events.count_a] != NONE)
        b = self.partner[a]
        apart = self.between(a, b)
        # Equal elements in another shape matter only to the ops that read them, unless nothing does.
        is_result = (~events.has_reader[a] & ~events.has_reader[b]) & (events.size[a] > 1)
        agrees = apart.agrees & ~(is_result & (events.shape[a] != events.shape[b]))
        is_blank = ~apart.is_known | self._are_masks_alike(a, b, agrees) | (~agrees & self._show_unwritten_memory(a))
        self.state[a] = self.state[b] = np.select([is_blank, agrees], [State.BLANK, State.AGREES], State.DIFFERS)
        self.error[a] = self.error[b] = np.where(is_blank, 0, apart.error)

    def _are_masks_alike(self, a: Array, b: Array, agrees: Array) -> Array:
        low_a, low_b = self.events.min[a], self.events.min[b]
        is_deep = np.fmin(low_a, low_b) <= SURE_MASK
        return np.asarray(self._is_masked[a] & self._is_masked[b] & is_deep & (agrees | (low_a != low_b)))

    def _show_unwritten_memory(self, chosen: Array) -> Array:
        events = self.events
        is_view = events.are(lambda site: site.kind == Kind.VIEW)
        return np.take(events.spread(events.are(lambda site: site.kind == Kind.EMPTY), is_view[events.reader]), chosen)

    def _correct_by_value(self) -> None:
        """A result that the other run has elsewhere in the step was paired wrongly, or is computed in another way."""
        events = self.events
        is_open = self.in_both & events.is_measured & (events.fingerprint != NONE) & ~events.is_read_out
        is_open &= ~(self._is_masked & (events.min <= SURE_MASK)) & ~self._are_long_apart()
        is_telling = (events.min != events.max) | (events.size == 1)  # a constant is too easily met by chance
        trains = events.are(lambda site: site.trains)
        label = np.where(events.are(lambda site: site.only_moves), NONE - trains, self._family)
        is_loose = is_open & (self.state != State.AGREES) & (self.state != State.BLANK)
        self._adopt(*self._twins(is_loose & is_telling & ~self._passes, is_loose, label))
        # A view is no nearer to the other run than what it shows.
        differs = (self.state == State.DIFFERS) & ~self._passes
        shows_difference = events.spread(differs, self._passes[events.reader])
        self._adopt(*self._twins(is_loose & is_telling & self._passes & ~shows_difference, is_loose, label))
        is_alone = is_open & (self.state == State.ALONE) & ~self._passes
        self._adopt(*self._twins(is_alone & is_telling, is_open, np.zeros(events.count, np.int64)))

    def _are_long_apart(self) -> Array:
        """In a step where most results differ, updates too, after several such. Looking for twins there is wasted."""
        events, differs = self.events, self.state == State.DIFFERS
        steps = np.unique(events.step)
        step, is_apart = np.searchsorted(steps, events.step), np.ones(len(steps), bool)
        for chosen in (events.are(lambda site: site.writes or site.phase == Phase.OPTIMIZER), events.is_measured):
            differing, total = (
                np.bincount(step[among], minlength=len(is_apart)) for among in (chosen & differs, chosen)
            )
            is_apart &= 2 * differing > total
        return np.take(is_apart & (np.cumsum(is_apart) > _STEPS_APART), step)

    def _part_unrelated_views(self) -> None:
        """Two views that differ are no pair if what they show belongs to other pairs."""
        events = self.events
        views = np.flatnonzero((self.state == State.DIFFERS) & self._passes & self._passes[self.partner])
        mine, theirs = (self.partner[events.first_input(side)] for side in (views, self.partner[views]))
        shown = events.first_input(self.partner[views])
        unrelated = views[(mine != NONE) & (theirs != NONE) & (mine != shown) & (self.error[views] > 0)]
        self._leave_alone(np.concatenate([unrelated, self.partner[unrelated]]))

    def _leave_alone(self, chosen: Array) -> None:
        self.partner[chosen], self.state[chosen], self.error[chosen] = NONE, State.ALONE, 0

    def _adopt(self, chosen: Array, twins: Array) -> None:
        self._leave_alone(self.partner[chosen[self.state[chosen] == State.DIFFERS]])
        self.partner[chosen], self.state[chosen] = twins, State.AGREES
        self.error[chosen] = self.between(chosen, twins).error

    def _twins(self, seeks: Array, is_offered: Array, label: Array) -> tuple[Array, Array]:
        """The events that found one of the other run with the same step, label and value, and those that they found."""
        events = self.events
        seekers, offered = np.flatnonzero(seeks), np.flatnonzero(is_offered)
        if not len(seekers):
            return seekers, seekers

        # One projection puts near values next to each other, and positive floats are in the order of their bits.
        with np.errstate(over="ignore"):
            value = np.abs(events.sketch[0], dtype=np.float32).view(np.uint32) if self.tolerance else events.fingerprint

        def keys(chosen: Array, side: Array) -> Array:
            group = combined(combined(2 * events.step[chosen] + side, label[chosen]), events.size[chosen])
            return np.asarray(group >> 32 << 32 | value[chosen])

        ordered = keys(offered, events.in_b[offered])
        order = np.argsort(ordered)
        order = order[np.diff(ordered[order], prepend=-1) != 0]
        offered, ordered = offered[order], ordered[order]
        wanted = keys(seekers, ~events.in_b[seekers])
        order = np.argsort(wanted)
        seekers, wanted = seekers[order], wanted[order]
        near, twins = np.searchsorted(ordered, wanted), np.full(len(seekers), NONE)
        for offset in _NEIGHBOURS if self.tolerance else _NEIGHBOURS[:1]:
            at = (near + offset).clip(0, len(offered) - 1)
            tried = np.flatnonzero(((ordered[at] ^ wanted) >> (32 if self.tolerance else 0) == 0) & (twins == NONE))
            tried = tried[may_agree(events, seekers[tried], offered[at[tried]], self.tolerance)]
            one, other = seekers[tried], offered[at[tried]]
            apart = self.between(one, other)
            is_twin = apart.agrees & (apart.error <= self._usual_error) & (events.in_b[one] != events.in_b[other])
            twins[tried[is_twin]] = other[is_twin]
        return seekers[twins != NONE], twins[twins != NONE]


def is_same_op(a: SiteFacts, b: SiteFacts) -> bool:
    return a.family == b.family or (a.kind == b.kind and a.kind in (Kind.INPUT, Kind.READ))
