"""Attaches guard mode to PyTorch."""

from typing import Any

from torch import Tensor

from opscope.capture.torch import private
from opscope.capture.torch.adapter import TorchAdapter
from opscope.capture.torch.backups import Backups
from opscope.capture.torch.guard.entries import Reading
from opscope.capture.torch.guard.hooks import GuardHooks
from opscope.capture.torch.guard.link import TapingLink
from opscope.capture.torch.guard.native_tape import NativeTape, Source
from opscope.capture.torch.guard.tape import Probe, Tape
from opscope.capture.torch.guard.taper import Taper
from opscope.capture.torch.guard.tracer import Tracer
from opscope.capture.torch.ops import Op
from opscope.capture.torch.ranges import ranges
from opscope.capture.torch.training import Function
from opscope.recording.vocabulary import Harm


class TorchGuard(TorchAdapter):
    def _assemble(self, extension: Any) -> GuardHooks:
        if missing := private.for_guard_mode.missing:
            raise AttributeError(f"{missing}, which only guard mode needs")
        session, tracer = self._session, Tracer(self._session)
        self._tracer = tracer
        self._modules, self._locator, self._recorder = tracer.modules, tracer.locator, tracer.recorder
        self._backups = Backups(session, tracer.modules)
        self._taper = Taper(session, tracer.locator, self._backups, tracer.recorder.tracker.clock)
        hooks = GuardHooks(tracer, self._taper, extension, self.step_marked)
        self._checks, self._tap = hooks.checks, hooks.mode.tap
        if extension:
            tap = extension.tape(TapingLink(tracer, self._taper, hooks.mode, hooks.poll))
            self._taper.tape = NativeTape(Source(tap, hooks.mode.action_of, session.lock), 0, self._backups)
        return hooks

    def step_began(self) -> None:
        self._taper.is_due = True

    def finish(self, failure: BaseException | None) -> None:
        if failure and self._explain_assertion(failure):
            return  # no device is left to check or to replay on
        if not (self._taper.is_resting or self._session.is_stopping):
            self._session.lock.release()  # the replay's thread needs it
            try:
                self._checks.check(ends_tape=True, is_last=True)
            finally:
                self._session.lock.acquire()
        super().finish(failure)

    def _explain_assertion(self, failure: BaseException) -> bool:
        """From what is on the host: the indices, and the copies of the latest batches."""
        recorder = self._tracer.recorder
        with private.unobserved():
            if asserted := recorder.lookups.has_asserted(failure):
                self._tracer.locator.taped = asserted.stack
                recorder.given([(own, own.held) for own in recorder.survey.recent if own.held is not None], None)
                recorder.lookups.program_failed(failure)
        return asserted is not None

    def _let_go(self) -> None:
        super()._let_go()
        self._checks.end_tape()
        self._taper.tape = Tape(0, self._backups)  # as the garbage collector cannot see through a native one

    def _save(self, save: Function, /, *args: Any, **kwargs: Any) -> Any:
        is_between_entries = self._taper.own.nested is None and not self._thread.is_hidden
        if self._taper.is_on and is_between_entries:  # so that what is loaded later has its history
            self._checks.check(ends_tape=False)
        return super()._save(save, *args, **kwargs)

    def _was_read(self, op: Op, tensor: Tensor) -> None:
        taper = self._taper
        with self._session.bookkeeping("a read-out"), private.unobserved():
            parts = list(private.unwrapped(tensor))
            if taper.is_on and ranges([parts])[0].is_bad and (opened := taper.mark(Reading(op), parts, {})):
                opened.tape.probes.append(Probe(Harm.READ_OUT, opened.entry, [part.clone() for part in parts]))
