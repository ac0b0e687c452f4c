"""The parts of the adapter that all its hooks work with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import tensorflow as tf

from opscope.capture.arrays.context import BaseContext
from opscope.capture.moment import Scaling
from opscope.capture.rules.runs import Event, Taint
from opscope.capture.session import Session
from opscope.capture.stacks import Stack
from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.inbox import Inbox
from opscope.capture.tensorflow.journal import Journal
from opscope.capture.tensorflow.locator import Locator
from opscope.capture.tensorflow.sums import DeviceSums
from opscope.capture.tensorflow.tensors import Tensors
from opscope.capture.tensorflow.tracker import Tracker


class Context(BaseContext):
    def __init__(self, session: Session) -> None:
        self.locator = Locator(session)
        super().__init__(session, "tensorflow", DeviceSums(), self.locator.thread)
        self.journal = Journal(session)
        self.tensors = Tensors(session, self.locator, self.events, self.follower, self.backlog, self._tainted)
        self.inbox = Inbox(session)
        self.tracker = Tracker(session, self.follower, self.inbox)

    @contextmanager
    def feature(self, undo: ExitStack, what: str) -> Iterator[ExitStack]:
        """For hooks that only `what` needs, and that work only together. Harm is still found without them."""
        with self.session.feature("tensorflow", what, hides_harm=False), ExitStack() as hooks:
            yield hooks
            undo.enter_context(hooks.pop_all())

    def run_pending(self, *, trains: bool = False) -> None:
        """A replica goes on until the thread that waits for it can be stopped, so that there is one stop."""
        if not (self.locator.thread.is_replica and self.session.is_stopping):
            super().run_pending(trains=trains)

    def catch_up(self, *, trains: bool = False) -> None:
        if tf.executing_eagerly() and not (self.locator.thread.is_hidden or self.locator.thread.is_backward):
            self.backlog.settle()
            self.run_pending(trains=trains)

    def will_train(self, stack: Stack) -> bool:
        """Whether a call of a model only leads up to training. The batches of `evaluate` and `predict` are steps."""
        return self.has_yet_to_train and stack.last_index(*private.KERAS_TRAINER_FRAME) is None

    def check_loss(self, taint: Taint, count: int, event: Event) -> None:
        self.harm.loss(taint, count, event, is_scaled=self.clock.scaling is Scaling.EVERY_GRADIENT)

    def _tainted(self, taint: Taint) -> None:
        self.note_taint(taint)
        self.journal.saw(taint)
