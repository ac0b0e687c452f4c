"""Finds, for each result, the one of the other run that is nearest to it in value."""

from collections.abc import Callable

import numpy as np

from opscope.analysis.diff.alignment import combined
from opscope.analysis.diff.distance import Tolerance, distance
from opscope.analysis.diff.events import NONE, Array, Events
from opscope.recording.vocabulary import Kind

# Further apart than this, two tensors are taken to be unrelated.
NEAR = 0.3
# Four statistics tell tensors apart less well than a sketch does, so they must be much nearer.
_NEAR_IN_ANY_ORDER = 1e-3
_MUCH_NEARER = 1000
_RIVALRY = 30
_FEWEST_TELLING = 4
_WINDOW = 256


class Twins:
    """A twin has the same elements, in the same order or else `is_rearranged`. With none, `error` is 1."""

    def __init__(self, events: Events, tolerance: Tolerance) -> None:
        self.events, self.tolerance = events, tolerance
        is_float = events.roundoff > 0
        # Agreement on a constant, a mask or a few numbers says little of what they were computed from.
        self.is_telling = is_float & (events.min < events.max) & (events.size >= _FEWEST_TELLING) & ~events.is_masked
        self.partner, self.error = np.full(events.count, NONE), np.ones(events.count)
        self.agrees, self.is_rearranged = np.zeros(events.count, bool), np.zeros(events.count, bool)
        has_value = events.is_measured & ~np.isnan(events.sketch[0]) & (events.size > 0) & ~events.is_read_out
        has_value &= ~events.are(lambda site: site.kind == Kind.EMPTY)
        # A result that one run loads from a file of the other's, to check itself against, is no proof.
        is_computed = events.spread(
            events.are(lambda site: not site.only_moves and site.kind != Kind.INPUT), is_float[events.reader]
        )
        for side in (events.in_b, ~events.in_b):
            self._seek(has_value & side & events.is_deep, has_value & ~side & is_computed)
            self._seek(has_value & side & ~events.is_deep, has_value & ~side)
        # What is near a tensor that has a far better twin is another quantity, such as that of the next step.
        is_rival = ~self.agrees & (self.error > _RIVALRY * np.maximum(self.error, events.roundoff)[self.partner])
        self.partner[is_rival], self.error[is_rival], self.is_rearranged[is_rival] = NONE, 1, False

    def in_order(self, a: int, b: int) -> float:
        apart = distance(self.events, np.array([a]), np.array([b]), self.tolerance)
        return float(apart.error[0]) if apart.is_known[0] else np.inf

    def likeness(self, a: int, b: int) -> float:
        """The error between two tensors, in whichever order they have their elements."""
        pair = np.array([a]), np.array([b])
        return float(self.in_any_order(*pair)[0]) if self._are_rearranged(*pair)[0] else self.in_order(a, b)

    def in_any_order(self, a: Array, b: Array) -> Array:
        """The relative error by the statistics that no order changes. It errs on the low side."""
        events, one, other = self.events, self._statistics(a), self._statistics(b)
        with np.errstate(all="ignore"):
            largest = np.maximum(abs(one), abs(other))
            typical, extreme = largest[:, :1], largest[:, 2:].max(axis=1, keepdims=True)
            error = (abs(one - other) / np.hstack([typical, typical, extreme, extreme])).max(axis=1)
        is_alike = events.size[a] == events.size[b]
        for counts in events.non_finite:
            is_alike &= ~(abs(counts[a] - counts[b]) > 0)
        return np.where(is_alike & ~np.isnan(error), error, np.inf)

    def _are_rearranged(self, a: Array, b: Array) -> Array:
        events = self.events
        error, in_order = self.in_any_order(a, b), distance(events, a, b, self.tolerance).error
        rounding = np.maximum(events.roundoff[a], events.roundoff[b])
        is_near = error <= np.maximum(_NEAR_IN_ANY_ORDER, 2 * rounding * ~events.is_deep[a])
        # Otherwise they are in one order, with an error that the statistics miss.
        is_reshaped = (events.shape[a] != events.shape[b]) & (in_order > np.maximum(error, rounding) * _MUCH_NEARER)
        return np.asarray(is_near & ((in_order >= NEAR) | is_reshaped))

    def _statistics(self, chosen: Array) -> Array:
        events = self.events
        typical = events.norm[chosen] / np.sqrt(events.size[chosen].clip(1))
        return np.stack([typical, events.mean[chosen], events.min[chosen], events.max[chosen]], axis=1)

    def _seek(self, seeks: Array, is_offered: Array) -> None:
        events = self.events
        a, b = _nearest(events, seeks, is_offered, lambda own: np.stack([at[own] for at in events.sketch], axis=1))
        apart = distance(events, a, b, self.tolerance)
        kept = (apart.error < NEAR) | apart.agrees
        self.partner[a[kept]], self.error[a[kept]], self.agrees[a[kept]] = (
            b[kept],
            apart.error[kept],
            apart.agrees[kept],
        )

        seeks = seeks & self.is_telling & (self.error > 2 * events.roundoff)
        a, b = _nearest(events, seeks, is_offered & self.is_telling, self._statistics)
        error = self.in_any_order(a, b)
        is_nearer = (self.partner[a] == NONE) | (self.error[a] > np.maximum(error, events.roundoff[a]) * _MUCH_NEARER)
        kept = is_nearer & self._are_rearranged(a, b)
        a, b, error = a[kept], b[kept], error[kept]
        self.partner[a], self.error[a], self.is_rearranged[a] = b, error, True
        self.agrees[a] = error <= self.tolerance.rtol + self.tolerance.atol / self._statistics(a)[:, 0]


def _nearest(events: Events, seeks: Array, is_offered: Array, points: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The seekers for which a tensor of their size is offered, and the one whose `points` are nearest to theirs."""
    offered = np.flatnonzero(is_offered)
    _, firsts = np.unique(combined(events.size[offered], events.fingerprint[offered]), return_index=True)
    offered_by_size = _by_size(events, offered[firsts])
    found = [np.empty((2, 0), np.int64)]
    for size, seekers in _by_size(events, np.flatnonzero(seeks)).items():
        if size not in offered_by_size:
            continue
        (seekers, ours), (others, theirs) = (_in_line(own, points(own)) for own in (seekers, offered_by_size[size]))
        # Near points are near along their first axis too, so each needs to look only so far along it.
        places = np.searchsorted(theirs[:, 0], ours[:, 0])
        for block in np.split(np.arange(len(seekers)), np.flatnonzero(np.diff(places // _WINDOW)) + 1):
            start = max(places[block[0]] - _WINDOW, 0)
            near = theirs[start : places[block[-1]] + _WINDOW]
            for part in np.array_split(block, len(block) // _WINDOW + 1):
                with np.errstate(all="ignore"):
                    nearest = (np.square(near).sum(axis=1) - 2 * ours[part] @ near.T).argmin(axis=1)
                found.append(np.stack([seekers[part], others[start + nearest]]))
    seekers, twins = np.concatenate(found, axis=1)
    return seekers, twins


def _by_size(events: Events, chosen: Array) -> dict[int, Array]:
    chosen = chosen[np.argsort(events.size[chosen], kind="stable")]
    sizes, starts = np.unique(events.size[chosen], return_index=True)
    return dict(zip(sizes.tolist(), np.split(chosen, starts[1:]), strict=False))


def _in_line(chosen: Array, points: Array) -> tuple[Array, Array]:
    points = np.nan_to_num(points).clip(-1e150, 1e150)
    order = np.argsort(points[:, 0], kind="stable")
    return chosen[order], points[order]
