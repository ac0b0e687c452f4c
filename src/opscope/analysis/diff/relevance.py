"""Which differences matter. A refactored program has many that do not: layouts, masks, scratch space and logging."""

from functools import cached_property

import numpy as np

from opscope.analysis.diff.events import Array
from opscope.analysis.diff.matching import Matching, State
from opscope.recording.vocabulary import Kind, Phase

# An error jumps where it is this many times that of the op's inputs, and of its own rounding.
JUMP = 8.0
# Less of a jump will do where the two programs differ at the op.
SMALL_JUMP = 3.0
_DROP = 30.0
_UNRELATED = 0.1
_DILUTING = (Kind.ADD, Kind.SUB, Kind.ADDCDIV, Kind.SOFTMAX, Kind.MEAN, Kind.NORM, Kind.VARIANCE, Kind.EXTREMUM)
_INVERTING = (Kind.RSQRT, Kind.RECIPROCAL, Kind.DIV, Kind.POW)
_TOUCHED = 0.5


class Relevance:
    """Each property has a value for each event."""

    def __init__(self, matching: Matching) -> None:
        self._matching, self._events = matching, matching.events
        self.has_training = any(site.trains for site in self._events.sites)

    @cached_property
    def is_harmless(self) -> Array:
        """It differs, but nothing uses it, or all of it goes into a result on which the runs agree again."""
        events, mended = self._events, self._mended
        is_constant = events.are(lambda site: site.kind == Kind.FILL)
        moves = events.are(lambda site: site.only_moves)
        if self._matching.tolerance:
            harmless = self.fades & (mended * JUMP * np.maximum(self.input_error, events.roundoff.max()) >= 1)
        else:
            harmless = (mended >= events.size.clip(1)) | (self.fades & moves)
        is_idle = is_constant & ~self._reads(self._matching.differs[events.reader])
        harmless |= (is_idle | self._is_scratch) & ((mended > 0) | ~events.has_reader)
        harmless = self._on_both_sides(harmless | self._is_discarded)
        is_saved = moves & events.has_reader & (np.bincount(events.reader, minlength=events.count) == 1)
        return events.spread(harmless, is_saved[events.reader] & ~self._matching.agrees[events.source])

    @cached_property
    def fades(self) -> Array:
        """The runs agree again on a tensor computed from it, though that may be too small to prove much."""
        return np.asarray(self._mended > 1)

    @cached_property
    def is_outcome(self) -> Array:
        """An activation or a result of the forward pass, as opposed to a small term or a gradient."""
        events = self._events
        is_final = ~events.has_reader & events.are(lambda site: site.slot == 0 and not site.builds)
        return np.asarray(((is_final | events.is_read_out) & ~events.from_gradient) | self._is_activation)

    @cached_property
    def lasts(self) -> Array:
        """It leads to an outcome beyond the tolerance, after which no activation of that pass is back within it."""
        events, matching = self._events, self._matching
        along = events.in_one_step & (events.roundoff > 0)[events.source] & ~events.from_gradient[events.reader]
        # A constant, or a mask that drowns its scores, agrees whatever went into it.
        is_back = matching.agrees & self._is_activation & (events.min != events.max) & ~events.is_masked
        recovers = events.spread(is_back, along, backwards=True)
        stays = self._on_both_sides(matching.differs & self.is_outcome & ~self.is_harmless & ~recovers)
        return events.spread(stays, ~stays[events.source], backwards=True)

    @cached_property
    def carried_error(self) -> Array:
        """Its error, which is never below its rounding. An op with no counterpart has that of its inputs."""
        events, matching = self._events, self._matching
        own = np.maximum(matching.error.clip(max=1), events.roundoff)
        return events.spread(own, ~matching.is_compared[events.reader])

    @cached_property
    def input_error(self) -> Array:
        """The largest among the inputs of an op and of its counterpart."""
        largest = self._events.largest_input(self.carried_error)
        return np.asarray(np.maximum(largest, largest[self._matching.partner]))

    @cached_property
    def jump(self) -> Array:
        """How many times its error is what its inputs and its rounding would account for."""
        matching, roundoff = self._matching, self._events.roundoff
        expected = np.maximum.reduce([self.input_error, roundoff, roundoff[matching.partner]]).clip(2**-53)
        return np.where(np.isinf(matching.error) & (expected < 1), np.inf, matching.error.clip(max=1) / expected)

    @cached_property
    def shows(self) -> Array:
        """It is beyond the tolerance, and so is everything on a path from it to an outcome."""
        events, matching = self._events, self._matching
        shown = matching.differs & self.is_outcome & ~self.is_harmless
        return self._on_both_sides(events.spread(shown, ~matching.agrees[events.source], backwards=True))

    def unaccounted(self) -> Array:
        """The events that only one run has, that change a whole tensor, and on which nothing comparable depends."""
        events, matching = self._events, self._matching
        is_last = (matching.state == State.ALONE) & matching.in_both & ~events.is_read_out
        handed_on = (matching.state == State.PASSES)[events.reader]
        is_used = events.spread(self._reads(~handed_on), handed_on, backwards=True)
        is_last &= ~matching.is_ahead
        is_whole = events.size >= events.largest_input(events.size).clip(2)
        counts = events.are(
            lambda site: (
                site.slot == 0
                and not site.builds
                and site.kind != Kind.VIEW
                and (site.writes or site.module or site.phase == Phase.OPTIMIZER or not self.has_training)
            )
        )
        return np.flatnonzero(is_last & ~is_used & is_whole & counts & events.has_input)

    def _reads(self, along: Array) -> Array:
        return np.bincount(self._events.source[along], minlength=self._events.count) > 0

    def _on_both_sides(self, flags: Array) -> Array:
        return np.asarray(flags | (flags[self._matching.partner] & self._matching.differs))

    @cached_property
    def _mended(self) -> Array:
        """How firmly it leads back into agreement: by the size of that tensor, or the reciprocal of its error.

        It is below 1 for agreement that shows little, and 0 for none.
        """
        events, agrees = self._events, self._matching.agrees
        strength = events.size.astype(float)
        if self._matching.tolerance:
            strength = np.where(events.size > 1, 1 / self._matching.error.clip(2**-53), _TOUCHED)
        by_edge = np.where(self._mends, strength[events.reader], _TOUCHED)
        is_open, ends = ~agrees[events.source], agrees[events.reader]
        found = np.zeros(events.count)
        np.maximum.at(found, events.source[is_open & ends], by_edge[is_open & ends])
        along = is_open & ~ends & self._in_one_pass
        mended = events.spread(found, along, backwards=True)
        # Agreement on one branch mends nothing behind an activation whose difference goes on by another.
        is_spoilt = self._matching.differs & self._is_activation & ~events.is_masked
        if (is_spoilt & (mended > 1)).any():
            goes_on = events.spread(is_spoilt & (mended <= 1), along, backwards=True) & is_spoilt
            found[goes_on] = np.minimum(mended[goes_on], _TOUCHED)
            mended = events.spread(found, along & ~goes_on[events.source], backwards=True)
        return np.where(self._overflows_into(is_spoilt), np.minimum(mended, _TOUCHED), mended)

    def _overflows_into(self, is_spoilt: Array) -> Array:
        """It overflows in one run, is no mask, and spoils an activation. Later agreement only hides that."""
        events, matching = self._events, self._matching
        overflows = matching.differs & np.isinf(matching.error) & (events.size == events.size[matching.partner])
        overflows &= ~(events.is_masked & events.is_masked[matching.partner])
        if not overflows.any():
            return np.asarray(overflows)
        # The reciprocal of Inf is 0, which beside the other elements passes for that of a large number.
        is_open = ~matching.agrees | (
            events.are(lambda site: site.kind in _INVERTING) & events.largest_input(overflows)
        )
        along = is_open[events.source] & is_open[events.reader] & self._in_one_pass
        return np.asarray(overflows & events.spread(is_spoilt, along, backwards=True))

    @cached_property
    def _is_activation(self) -> Array:
        events = self._events
        return np.asarray(events.are(lambda site: site.makes_activation and site.slot == 0) & ~events.from_gradient)

    @property
    def _mends(self) -> Array:
        """For each edge, whether agreement at its end would show that a difference at its start is gone."""
        events, matching = self._events, self._matching
        source, reader = events.source, events.reader
        is_float, varies = events.roundoff > 0, events.min != events.max
        # An argmax that agrees says little of its floats, but a mask that agrees says all of the lengths behind it.
        is_telling = (is_float & (varies | (events.size == 1)))[reader] | (varies[reader] & ~is_float[source])
        mends = is_telling & ~self._beside_a_difference[reader] & self._in_one_pass
        if not matching.tolerance:
            return np.asarray(mends)
        before = np.where(matching.is_compared, matching.error, self.carried_error)[source]
        after = matching.error[reader]
        rounding = np.maximum(events.roundoff, events.roundoff[matching.partner])[reader]
        # These shrink a relative error that is still there: a sum that of a small term, a weight that of its update.
        dilutes = events.are(lambda site: site.kind in _DILUTING)[reader]
        updates = events.from_gradient[source] & ~events.are(lambda site: site.phase == Phase.BACKWARD)[reader]
        updates &= dilutes | events.are(lambda site: site.phase == Phase.OPTIMIZER)[reader]
        is_gone = (after <= JUMP * rounding) | (~dilutes & (before >= _UNRELATED))
        return np.asarray(mends & ~updates & is_gone & (after * _DROP <= before))

    @cached_property
    def _in_one_pass(self) -> Array:
        """For each edge. Later agreement shows little: a saved value need not affect a gradient."""
        events = self._events
        trains = events.are(lambda site: site.trains)
        return np.asarray(events.in_one_step & (trains[events.source] | ~trains[events.reader]))

    @cached_property
    def _op(self) -> Array:
        """The first event of its op."""
        is_first = ~self._events.are(lambda site: site.slot)
        return np.maximum.accumulate(np.where(is_first, np.arange(self._events.count), 0))

    @property
    def _beside_a_difference(self) -> Array:
        differing = self._op[self._matching.differs & ~self._is_scratch]
        return np.take(np.bincount(differing, minlength=self._events.count) > 0, self._op)

    @cached_property
    def _is_scratch(self) -> Array:
        """A further result of an op that is in every other way the same, such as a workspace that is partly unused."""
        events, matching = self._events, self._matching
        attributes = events.sites.labels(lambda site: site.attributes)[events.site]
        is_further = events.are(lambda site: site.slot and not site.trains and site.kind != Kind.VIEW)
        is_same = matching.agrees[self._op] & (attributes == attributes[matching.partner])
        return np.asarray(is_further & is_same & ~events.largest_input(matching.differs))

    @property
    def _is_discarded(self) -> Array:
        """An initial value that is overwritten, as by a checkpoint, or belongs to a layer that never runs."""
        events = self._events
        computes = events.are(lambda site: site.makes_activation or site.trains)
        if not computes.any():
            return computes  # the program does nothing but build
        builds = events.are(lambda site: site.builds or (site.kind == Kind.VIEW and not site.module))
        # A constructor may also hold the whole of a training run.
        uses = events.spread(computes, builds[events.reader] & events.in_one_step) | ~builds | events.is_read_out
        is_used = events.spread(uses, ~uses[events.source], backwards=True)
        return np.asarray(~(is_used | is_used[self._matching.partner]) & events.are(lambda site: site.builds))
