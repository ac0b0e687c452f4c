"""The parts of the adapter that all its hooks work with."""

from collections.abc import Iterator
from contextlib import contextmanager

from opscope.capture.arrays.backlog import Backlog
from opscope.capture.arrays.events import Events
from opscope.capture.arrays.follower import Follower
from opscope.capture.session import Session
from opscope.capture.stacks import Stack
from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.inbox import Inbox
from opscope.capture.tensorflow.locator import Locator
from opscope.capture.tensorflow.sums import DeviceSums
from opscope.capture.tensorflow.tensors import Tensors
from opscope.capture.tensorflow.tracker import Tracker


class Kit:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.locator = Locator(session)
        self.events = Events(session)
        self.follower = Follower(session, self.events.ledger)
        self.backlog = Backlog(session, DeviceSums(), self.hidden)
        self.tensors = Tensors(session, self.locator, self.events, self.follower, self.backlog)
        self.inbox = Inbox(session)
        self.tracker = Tracker(session, self.follower, self.inbox)
        self.has_optimizer = False
        self._has_run_model = False

    def will_train(self, stack: Stack) -> bool:
        """Whether a call of a model only leads up to training. The batches of `evaluate` and `predict` are steps."""
        is_pending = self.has_optimizer and not self.session.steps.has_trained
        return is_pending and stack.last_index(*private.KERAS_TRAINER_FRAME) is None

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Within it, what this thread does with TensorFlow is not recorded."""
        thread = self.locator.thread
        was_hidden, thread.is_hidden = thread.is_hidden, True
        try:
            yield
        finally:
            thread.is_hidden = was_hidden

    def model_ran(self) -> None:
        """By its first step the program has made its imports."""
        if not self._has_run_model:
            self._has_run_model = True
            self.session.uses("tensorflow")
            self.session.sources.read_imported()
