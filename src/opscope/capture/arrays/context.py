"""The parts that all the hooks of one adapter work with, for the length of one recording."""

import threading
import weakref
from contextlib import AbstractContextManager

from opscope.capture.arrays import values
from opscope.capture.arrays.backlog import Backlog, Sums
from opscope.capture.arrays.events import Events
from opscope.capture.arrays.scaling import HandScaling
from opscope.capture.arrays.survey import Survey
from opscope.capture.checking.gauges import Gauges
from opscope.capture.checking.model_notes import ModelNotes
from opscope.capture.following import follower_for
from opscope.capture.moment import Clock
from opscope.capture.rules.runs import Taint
from opscope.capture.session import Session
from opscope.recording.vocabulary import Phase


class ThreadState(threading.local):
    is_hidden = False  # what it does with the framework just now is ours, or an observer's
    interruption: BaseException | None = None  # raised by a signal handler where it could not get out


class _Hidden:
    """Not a generator, since each call of a compiled function enters one."""

    def __init__(self, thread: ThreadState) -> None:
        self._thread = thread

    def __enter__(self) -> None:
        self._was_hidden, self._thread.is_hidden = self._thread.is_hidden, True

    def __exit__(self, *_: object) -> None:
        self._thread.is_hidden = self._was_hidden


class BaseContext:
    """Each adapter adds what is particular to its framework."""

    def __init__(self, session: Session, framework: str, sums: Sums, thread: ThreadState) -> None:
        self.session = session
        self.events = Events(session)
        self.gauges, self.notes = Gauges(session), ModelNotes(session)
        self.survey = Survey(session, self.events)
        self.clock = Clock(session.steps)
        self.scaling = HandScaling(self.clock)
        # From the step before the birth, whose update may be the cause.
        self.follower = follower_for(
            session, self.clock, values, lambda flow: self.events.held_rows.release(flow.birth.step - 1)
        )
        self.harm = self.follower.harm
        self.backlog = Backlog(session, self.clock, sums, self.hidden)
        self.has_optimizer = False
        self._framework, self._thread, self._has_run_model = framework, thread, False
        self._from_gradients: weakref.WeakSet[Taint] = weakref.WeakSet()

    @property
    def has_yet_to_train(self) -> bool:
        return self.has_optimizer and not self.session.steps.has_trained

    def hidden(self) -> AbstractContextManager[None]:
        """Within it, what this thread does with the framework is not recorded."""
        return _Hidden(self._thread)

    def postpone(self, interruption: BaseException) -> None:
        """It was raised in a call from C, which would lose it. This thread's next `run_pending` raises it again."""
        self._thread.interruption, self.session.needs_attention = interruption, True

    def raise_postponed(self) -> None:
        if (interruption := self._thread.interruption) is not None:
            self._thread.interruption = None
            raise interruption from None

    def run_pending(self, *, trains: bool = False) -> None:
        self.raise_postponed()
        self.session.run_pending(trains=trains)

    def note_taint(self, taint: Taint) -> None:
        """An array of the program's has it."""
        if any(flow.is_gradient and flow.site.place.phase != Phase.BACKWARD for flow, *_ in taint.parts):
            self._from_gradients.add(taint)

    def step_ended(self) -> None:
        self.harm.step_ended(self._may_yet_test_gradients)

    def may_be_sampling(self) -> None:
        """The program is doing as a sampler does, which it is unless it has an optimizer."""
        self.harm.discards.may_train = self.has_optimizer

    def model_ran(self) -> None:
        if not self._has_run_model:
            self._has_run_model = True
            self.session.model_ran(self._framework)

    def _may_yet_test_gradients(self) -> bool:
        """What the program has computed from a bad gradient, and still holds, may be a sum of several or a proposal."""
        if self._from_gradients and self.session.steps.is_in_inner_loop:
            self.may_be_sampling()
        return bool(self._from_gradients)
