"""Tells a loss that was multiplied by a constant, as a loss scaler written by hand does, from its gradient."""

from collections.abc import Callable

from opscope.capture.arrays.damage import COPYING
from opscope.capture.arrays.values import Array, as_real
from opscope.capture.moment import Clock, Scaling
from opscope.recording.vocabulary import Kind


class HandScaling:
    """A backward pass begins by multiplying its seed of 1 by that constant. Compiled code may have no scaled loss."""

    def __init__(self, clock: Clock) -> None:
        self.is_undecided, self._clock = False, clock

    def gradient_began(self) -> None:
        if self._clock.scaling is not Scaling.EVERY_GRADIENT:
            self.is_undecided, self._clock.scaling = True, Scaling.NONE

    def gradient_op_ran(self, kind: Kind, shape: tuple[int, ...] | None, fetch: Callable[[], Array | None]) -> None:
        """Call it while undecided, for an op that gives floats."""
        if kind in COPYING:
            return
        self.is_undecided = False
        if kind == Kind.MUL and shape == () and (factor := fetch()) is not None and as_real(factor) > 1:
            self._clock.scaling = Scaling.BY_HAND
