"""The parts of the adapter that all its hooks work with."""

from collections.abc import Callable

from opscope.capture.arrays.context import BaseContext, ThreadState
from opscope.capture.jax import private
from opscope.capture.jax.features import Features, Need
from opscope.capture.jax.journal import Journal
from opscope.capture.jax.locator import Locator, Spot
from opscope.capture.jax.state import PendingUpdates
from opscope.capture.jax.sums import DeviceSums
from opscope.capture.jax.value_records import ValueRecords
from opscope.capture.rules.runs import Taint
from opscope.capture.session import Session


class _ThreadState(ThreadState):
    primal_count: int | None = None  # the next call also returns what its gradient needs, after this many results
    is_expanding = False  # JAX is rewriting the compound ops of a jaxpr as primitives


class Context(BaseContext):
    def __init__(self, session: Session, on_first_taint: Callable[[], None]) -> None:
        self.thread = _ThreadState()
        super().__init__(session, "jax", DeviceSums(), self.thread)
        self.locator, self.features = Locator(session), Features(session)
        self.records = ValueRecords(session, self.events, self.follower, self.locator, self.backlog, self._tainted)
        self.updates = PendingUpdates(self.harm, session.steps)
        self.journal = Journal(session, self.records)
        self._on_first_taint: Callable[[], None] | None = on_first_taint
        self._logged_step = -1

    def is_aside(self) -> bool:
        """Whether what this thread does is not the program's own: it is ours, or a host callback's."""
        return self.thread.is_hidden or private.is_in_callback(private.traceback_here())

    def model_called(self, spot: Spot, model: int) -> None:
        self.session.steps.model_called(spot.stack, model, expects_backward=False, will_train=self.has_yet_to_train)
        self.model_ran()

    def gradient_began(self, spot: Spot) -> None:
        self.session.steps.backward_began(spot.stack)
        self._mark_gradient(spot)
        self.model_ran()

    def training_call_began(self, spot: Spot) -> None:
        self.session.steps.training_call_began(spot.stack)
        self._mark_gradient(spot)
        self.model_ran()

    def taken_up(self, value: object, taint: Taint, name: str) -> None:
        """State that is not finite when the training takes it up."""
        self.journal.given(value, name)
        self.updates.taken_up(taint, name)

    def log_loss(self, loss: float | None) -> None:
        if self._logged_step != self.session.steps.current:
            self._logged_step = self.session.steps.current
            self.session.log_step(loss)

    def pass_ended(self) -> None:
        """Of a training loop in compiled code, whose losses stay inside it."""
        self.log_loss(None)
        self.session.steps.pass_ended()

    def watch_read_outs(self) -> None:
        """From now on, an array may have a non-finite history."""
        if self._on_first_taint:
            tell, self._on_first_taint = self._on_first_taint, None
            tell()

    def _mark_gradient(self, spot: Spot) -> None:
        self.backlog.settle()
        self.updates.gradient_stack = spot.stack
        self.journal.gradient_began()

    def _tainted(self, taint: Taint) -> None:
        self.features.met(Need.NON_FINITE_VALUE)
        self.note_taint(taint)
        self.journal.saw(taint)
        self.watch_read_outs()
