"""How far each result of a port is from the other run, though most have no twin there.

A result's *level* is the least error among itself and what is computed from it. So the steps that only one run takes
towards a value that both have are as good as that value, and the level jumps at the op where the runs really part.
"""

from functools import cached_property

import numpy as np

from opscope.analysis.diff.events import NONE, Array
from opscope.analysis.diff.ports.twins import Twins
from opscope.analysis.diff.relevance import JUMP
from opscope.analysis.diff.sites import SiteFacts
from opscope.recording.vocabulary import DERIVATIVE, Kind, Phase

# A twin that is nearer than this is surely the same quantity.
RELATED = 0.1
_MOST_ROUNDS = 4


class Levels:
    """Each array has a value for each event. If it `is_local`, a twin vouches only for what leads straight to it."""

    def __init__(self, twins: Twins, *, is_local: bool = False) -> None:
        self.twins, self.events, self.is_local = twins, (events := twins.events), is_local
        source, reader, rtol = events.source, events.reader, twins.tolerance.rtol
        # The error of each twin, moved to the side of `rtol` that `atol` puts it on.
        self._error = np.where(twins.agrees, twins.error.clip(max=rtol), twins.error.clip(np.nextafter(rtol, 2)))
        activations = events.are(lambda site: site.makes_activation)
        self._rounding = events.roundoff[activations if activations.any() else twins.is_telling].max(initial=2**-53)
        self._in_one_pass = events.from_gradient[source] | ~events.from_gradient[reader]
        self._is_shared = twins.is_telling & (twins.error < RELATED)
        self.is_anchored = events.spread(self._is_shared, (events.roundoff > 0)[reader])
        self.computes = self.is_anchored & ~self._is_noise & events.are(_computes)
        self.computes |= events.are(lambda site: site.kind == Kind.CHOICE and site.slot == 0 and not site.builds)
        self.computes &= events.has_input & events.is_measured & ~self._is_unreturned
        self.least_error = self._least_error()
        enters = self._is_shared & twins.agrees & ~events.has_input
        own = np.select([self.computes, enters], [self.least_error, self._error], 0)
        self.level = np.minimum(events.spread(own, (~self.computes & ~self._is_noise)[reader]), self.least_error)
        self.is_beyond = self.level > rtol
        # A value that is only kept for the backward pass has nothing after it in its own pass to vouch for it.
        counts = self._in_one_pass | (twins.error < RELATED)[source]
        # A table that each run makes in its own way shows as wrong only where an activation meets it.
        counts &= events.is_deep[source] | ~events.largest_input(events.is_deep)[reader] | twins.agrees[source]
        self.inherited = np.full(events.count, self._rounding)
        np.maximum.at(self.inherited, reader[counts], self.level[source[counts]])
        self.jump = np.where(self.computes, self.level / self.inherited, 0)

    @cached_property
    def is_last(self) -> Array:
        """Nothing but a read-out takes it, or a view of it."""
        events = self.events
        shows = events.are(lambda site: site.only_moves) | events.is_read_out
        is_used = np.bincount(events.source[~shows[events.reader]], minlength=events.count) > 0
        return ~events.spread(is_used, shows[events.reader], backwards=True)

    @cached_property
    def due(self) -> Array:
        """When it first counts. A table of positions, say, is made early and counts where an activation meets it."""
        events, is_deep = self.events, self.events.is_deep
        earliness = np.where(is_deep, events.count - np.arange(events.count), 0)
        return np.asarray(events.count - events.spread(earliness, ~is_deep[events.source], backwards=True))

    def _least_error(self) -> Array:
        events, twins = self.events, self.twins
        source, reader = events.source, events.reader
        carries = self._in_one_pass & (events.roundoff > 0)[reader]
        if self.is_local:
            carries &= ~self._is_far_reaching
        # A slice vouches only for its own part, so a tensor is as good as the worst of its slices that are used.
        is_piece = events.are(lambda site: site.only_moves)[reader] & (events.size[reader] < events.size[source])
        pieces = carries & is_piece & (events.has_reader | (twins.error < RELATED))[reader]
        nearness = np.where(twins.is_telling, -self._error, -1)
        for _ in range(_MOST_ROUNDS):
            nearness = events.spread(nearness, carries & ~is_piece, backwards=True)
            worst = np.full(events.count, np.inf)
            np.minimum.at(worst, source[pieces], nearness[reader[pieces]])
            if not (rises := np.isfinite(worst) & (worst > nearness)).any():
                break
            nearness = np.where(rises, worst, nearness)
        is_weak = ~twins.is_telling & (twins.partner != NONE) & ~(events.is_masked & events.has_reader)
        nearness = np.maximum(nearness, np.where(is_weak, -self._error, -1))
        return np.asarray(-np.maximum(nearness, self._nearness_by_losses(carries)))

    def _nearness_by_losses(self, carries: Array) -> Array:
        """A loss vouches for the ops that reduce to it, back to a twin or a product.

        A mean of wrong terms is easily near, so it must be about as near as the activations are.
        """
        events, twins = self.events, self.twins
        errors = twins.error[twins.agrees & twins.is_telling & self.computes & ~events.from_gradient]
        usual = max(float(np.median(errors)) if len(errors) else 0, self._rounding)
        is_number = ~twins.is_telling & (events.roundoff > 0) & ((events.size == 1) | (events.min < events.max))
        vouches = is_number & (events.min != 0) & ~events.is_masked & (twins.error <= JUMP * usual)
        is_open = ~self._is_shared & ~events.are(lambda site: site.makes_activation and site.kind != Kind.SOFTMAX)
        return events.spread(np.where(vouches, -self._error, -1), carries & is_open[events.source], backwards=True)

    @property
    def _is_far_reaching(self) -> Array:
        """For each edge: it leaves a result that has a twin of its own, or joins a branch to a residual."""
        events, twins = self.events, self.twins
        source, reader = events.source, events.reader
        is_mutual = self._is_shared & (twins.error <= 2 * twins.error[twins.partner])
        is_residual = self._is_shared[source] & (events.size[source] == events.size[reader])
        has_residual = np.bincount(reader[is_residual], minlength=events.count) > 0
        return np.asarray(is_mutual[source] | (has_residual & events.are(lambda site: site.kind == Kind.ADD))[reader])

    @property
    def _is_unreturned(self) -> Array:
        """A function of JAX's may compute what it then has no use for, as for a derivative that is stopped."""
        events = self.events
        call = events.sites.labels(lambda site: (site.op, site.texts))[events.site]
        goes_on = np.append(call[1:] == call[:-1], False)
        is_inner = events.are(lambda site: site.is_part) & goes_on
        is_inner |= events.are(lambda site: site.kernel == DERIVATIVE)
        return np.asarray(is_inner & ~events.has_reader)

    @cached_property
    def _is_noise(self) -> Array:
        """A gradient that should be zero, as that of the keys' bias is, and the update that is made of it."""
        events = self.events
        sums = events.are(lambda site: site.phase == Phase.BACKWARD and (site.kind == Kind.SUM or bool(site.slot)))
        sums |= events.are(lambda site: site.op == "BiasAddGrad")
        cancels = sums & (events.norm < JUMP * self._rounding * events.largest_input(np.nan_to_num(events.norm)))
        keeps_size = events.size[events.source] == events.size[events.reader]
        return events.spread(cancels, keeps_size & events.from_gradient[events.reader])


def _computes(site: SiteFacts) -> bool:
    is_further = bool(site.slot) and not site.trains  # such as the mean that a normalisation keeps for its gradient
    return bool(site.roundoff) and not (site.only_moves or site.kind == Kind.INPUT or is_further)
