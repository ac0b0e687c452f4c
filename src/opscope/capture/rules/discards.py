"""Which non-finite values the program looked for and threw away, and whether it has stopped learning by doing so."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from opscope.capture.lineage import Flow
from opscope.capture.moment import Moment
from opscope.capture.rules.reactions import CodeTest, Reaction
from opscope.capture.rules.runs import Event
from opscope.capture.stacks import Stack
from opscope.recording.vocabulary import Cause

_MOST_SEEN = 256
_BRANCHES = (Reaction.SKIPS, Reaction.FILTERS, Reaction.LEAVES)


class Seen(NamedTuple):
    """The program tested a flow, or masked one that comes from a gradient."""

    flow: Flow
    event: Event
    test: CodeTest
    moment: Moment
    is_partial: bool = False  # it says nothing of the gradient as a whole


class Stall(NamedTuple):
    """Updates in a row that were skipped or zeroed."""

    first: Seen
    length: int


class Discard(NamedTuple):
    """What one step did about a non-finite loss or gradient."""

    first: Seen
    is_lost: bool  # its update was skipped or zeroed, and not merely cleaned


class Discards:
    """`count` is told of each discard, and `lost` of each step whose update that costs.

    An adapter that sees every update says so, and reports each.
    """

    def __init__(
        self,
        count: Callable[[CodeTest, Flow], None],
        lost: Callable[[int], None],
        is_in_training_loop: Callable[[Stack], bool],
    ) -> None:
        self.stall: Stall | None = None
        self.sees_updates = False
        self.may_train = True  # a sampler takes gradients too, and may refuse any number of proposals
        self.gradient_count: int | None = None  # how many arrays a backward pass gives, if that is known
        self._count, self._lost, self._is_in_training_loop = count, lost, is_in_training_loop
        self._seen: deque[Seen] = deque(maxlen=_MOST_SEEN)
        self._of_update: Seen | None = None  # the first since the last step's end that concerns a loss or a gradient
        self._last_branch: Seen | None = None
        self._is_counted = False
        self._cleaned: list[bool] = []  # for each gradient that was masked element by element, whether wholly
        self._has_skipped = False
        self._update_was_zero: bool | None = None
        self._backward_passes = 0

    @property
    def is_update_at_stake(self) -> bool:
        """Whether this step has discarded a loss or a gradient, or the last ones have."""
        return self._of_update is not None or self.stall is not None

    @property
    def of_step(self) -> Discard | None:
        """So far."""
        return Discard(self._of_update, self._is_lost()) if self._of_update else None

    def repeat(self, discard: Discard, moment: Moment) -> None:
        """Compiled code has done the same again, and its ops were not followed."""
        self._concerns_update(discard.first._replace(moment=moment))
        self.updated(is_zero=discard.is_lost)

    def tested(self, seen: Seen) -> None:
        if seen.test.reaction is Reaction.REPORTS:
            return
        self._seen.append(seen)
        if seen.test.reaction in _BRANCHES and seen.flow.source.cause != Cause.DATA:
            seen.flow.source.is_discarded = True
        if seen.flow.is_gradient:
            self._concerns_update(seen)
        elif seen.test.reaction in _BRANCHES and not _is_repeat(seen, self._last_branch):
            self._last_branch, self._is_counted = seen, True
            self._count(seen.test, seen.flow)
            # A pass that is skipped before its backward pass may end no step, so it is counted at once.
            is_before_backward = seen.moment.backward_passes == self._backward_passes
            if is_before_backward and self._is_in_training_loop(seen.event[1].place.stack):
                self._lengthen_stall(seen)

    def compared(self, seen: Seen) -> None:
        """That can cover a loss, and no more, since a comparison is silent about a NaN."""
        self._seen.append(seen._replace(is_partial=True))

    def masked(self, seen: Seen, *, is_whole: bool | None) -> None:
        """`is_whole` is None where one answer chose between whole arrays, which is to skip and not to clean."""
        self._seen.append(seen._replace(is_partial=is_whole is False))
        self._concerns_update(seen)
        if is_whole is None:
            self._has_skipped = True
        else:
            self._cleaned.append(is_whole)

    def skipped(self) -> None:
        """Compiled code took a branch that has no backward pass, which is a discard if a test had found something."""
        if seen := next((seen for seen in self._seen if not seen.is_partial), None):
            self._concerns_update(seen)

    def updated(self, *, is_zero: bool) -> None:
        self._update_was_zero = is_zero and self._update_was_zero is not False
        if not is_zero:
            self.stall = None

    def covers_loss(self, loss: Flow, *, is_trained_on: bool = False) -> bool:
        """Whether it, or something computed from it, was tested. Upstream of it, only a branch is a discard.

        To keep a loss out of the log does not discard one that `is_trained_on` all the same.
        """
        sources = {link.source for link in loss.history()}
        for seen in self._seen:
            if is_trained_on and seen.test.reaction is Reaction.FILTERS:
                continue
            is_related = any(link.source in sources for link in seen.flow.history())
            is_of_gradient = seen.flow.is_gradient and not seen.is_partial
            if is_of_gradient or (is_related and (seen.test.reaction in _BRANCHES or seen.flow.id >= loss.id)):
                loss.source.is_discarded = loss.source.cause != Cause.DATA
                self._concerns_update(seen)
                return True
        return False

    def covers(self, flow: Flow) -> bool:
        """Whether it belongs to something that was discarded, as the logged loss of a skipped batch does."""
        is_of_update = flow.is_gradient and self._of_update is not None
        return is_of_update or any(link.source.is_discarded for link in flow.history())

    def step_ended(self, moment: Moment) -> None:
        has_passed, self._backward_passes = moment.backward_passes > self._backward_passes, moment.backward_passes
        if self._of_update and self._is_lost():
            self._lengthen_stall(self._of_update)
        elif has_passed and not self.sees_updates:
            self.stall = None
        self._seen.clear()
        self._of_update = self._update_was_zero = None
        self._is_counted, self._has_skipped, self._cleaned = False, False, []

    def _is_lost(self) -> bool:
        if self._update_was_zero is not None or (self.sees_updates and self._cleaned):
            return bool(self._update_was_zero)
        is_all_masked = all(self._cleaned) and len(self._cleaned) >= (self.gradient_count or len(self._cleaned) + 1)
        return self._has_skipped or not self._cleaned or is_all_masked

    def _concerns_update(self, seen: Seen) -> None:
        self._of_update = self._of_update or seen
        if not self._is_counted:
            self._is_counted = True
            self._count(seen.test, seen.flow)

    def _lengthen_stall(self, seen: Seen) -> None:
        if self.may_train:
            self._lost(seen.moment.step)
            self.stall = Stall(self.stall.first, self.stall.length + 1) if self.stall else Stall(seen, 1)


def _is_repeat(seen: Seen, last: Seen | None) -> bool:
    """One value may be tested in several ways, and `isfinite` is itself two tests."""
    if last is None or last.moment[:3] != seen.moment[:3]:
        return False
    return last.flow.source is seen.flow.source and (last.event[1] is not seen.event[1] or last.flow is seen.flow)
