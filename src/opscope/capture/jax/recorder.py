"""What the parts of the adapter share for the length of one recording."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opscope.capture.arrays.backlog import Backlog
from opscope.capture.arrays.events import Events
from opscope.capture.arrays.follower import Follower
from opscope.capture.arrays.runs import Taint
from opscope.capture.jax import private
from opscope.capture.jax.locator import Locator, Spot
from opscope.capture.jax.notes import Notes
from opscope.capture.jax.state import PendingUpdates
from opscope.capture.jax.sums import DeviceSums
from opscope.capture.session import Session


class _ThreadState(threading.local):
    is_hidden = False  # what it does with JAX just now is ours, or an observer's
    primal_count: int | None = None  # the next call also returns what its gradient needs, after this many results


class Recorder:
    def __init__(self, session: Session, on_first_taint: Callable[[], None]) -> None:
        self.session = session
        self.thread = _ThreadState()
        self.events, self.locator = Events(session), Locator(session)
        self.follower = Follower(session, self.events.ledger)
        self.backlog = Backlog(session, DeviceSums(), self.hidden)
        self.notes = Notes(session, self.events, self.follower, self.locator, self.backlog, self._tainted)
        self.updates = PendingUpdates(self.follower.harm)
        self.has_optimizer = False
        self._on_first_taint: Callable[[], None] | None = on_first_taint
        self._has_run_a_model = False
        self._logged_step = -1

    @contextmanager
    def hidden(self) -> Iterator[None]:
        was_hidden, self.thread.is_hidden = self.thread.is_hidden, True
        try:
            yield
        finally:
            self.thread.is_hidden = was_hidden

    def is_aside(self) -> bool:
        """Whether what this thread does is not the program's own: it is ours, or a host callback's."""
        return self.thread.is_hidden or private.is_in_callback(private.traceback_here())

    def model_called(self, spot: Spot, model: int) -> None:
        steps = self.session.steps
        steps.model_called(spot.stack, model, expects_backward=False, will_train=self.has_optimizer > steps.has_trained)
        self.note_use()

    def gradient_began(self, spot: Spot) -> None:
        self.session.steps.backward_began(spot.stack)
        self.note_use()

    def training_call_began(self, spot: Spot) -> None:
        self.session.steps.training_call_began(spot.stack)
        self.note_use()

    def log_loss(self, loss: float | None) -> None:
        if self._logged_step != self.session.steps.current:
            self._logged_step = self.session.steps.current
            self.session.log_step(loss)

    def pass_ended(self) -> None:
        """Of a training loop in compiled code, whose losses stay inside it."""
        self.log_loss(None)
        self.session.steps.pass_ended()

    def note_use(self) -> None:
        if not self._has_run_a_model:  # by now the program has made its imports
            self._has_run_a_model = True
            self.session.uses("jax")
            self.session.sources.read_imported()

    def watch_read_outs(self) -> None:
        """From now on, an array may have a non-finite history."""
        if self._on_first_taint:
            tell, self._on_first_taint = self._on_first_taint, None
            tell()

    def _tainted(self, taint: Taint) -> None:
        self.updates.note_tests(taint)
        self.watch_read_outs()
