"""When an op ran, as far as the meaning of its values depends on it. They may be looked at much later."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from opscope.capture.allowance import allowance
from opscope.capture.steps import Steps


class Scaling(Enum):
    """Whether non-finite gradients are a loss scaler's, which will discard them."""

    NONE = auto()
    SCALER = auto()  # ops now compute a scaled loss or its gradients
    EVERY_GRADIENT = auto()  # the program has a scaler, and it is not known when that is at work
    BY_HAND = auto()  # perhaps: the loss was multiplied by a constant


class Moment(NamedTuple):
    step: int = 0
    name_epoch: int = 0
    backward_passes: int = 0  # that had begun
    has_begun: bool = True  # setting up was over
    is_allowed: bool = False
    scaling: Scaling = Scaling.NONE


class Clock:
    """One for each adapter. It is all that the rules know of the program's progress."""

    # The native tap reads these where they lie.
    __slots__ = ("_steps", "scaling")

    def __init__(self, steps: Steps, scaling: Scaling = Scaling.NONE) -> None:
        self.scaling, self._steps = scaling, steps

    def now(self) -> Moment:
        steps = self._steps
        fields = steps.current, steps.name_epoch, steps.backward_passes, steps.has_begun, allowance.depth > 0
        return tuple.__new__(Moment, (*fields, self.scaling))  # half the cost of calling the class

    def turn_to(self, moment: Moment) -> None:
        steps = self._steps
        steps.current, steps.name_epoch, steps.backward_passes, steps.has_begun, allowance.depth, self.scaling = moment

    @contextmanager
    def turned_back(self) -> Iterator[None]:
        """Within it the clock may be turned to earlier moments. Afterwards it shows the present again."""
        present, depth = self.now(), allowance.depth
        try:
            yield
        finally:
            self.turn_to(present)
            allowance.depth = depth
