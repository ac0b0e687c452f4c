"""Attaches guard mode to PyTorch."""

from typing import Any

from torch import Tensor

from opscope.capture.alarms import raise_alarm
from opscope.capture.torch import private
from opscope.capture.torch.adapter import TorchAdapter
from opscope.capture.torch.backups import Backups
from opscope.capture.torch.guard.graphs import Graphs
from opscope.capture.torch.guard.hooks import GuardHooks
from opscope.capture.torch.guard.mode import TapingMode
from opscope.capture.torch.guard.player import Reading, Tracer
from opscope.capture.torch.guard.tape import Probe
from opscope.capture.torch.guard.taper import Taper
from opscope.capture.torch.guard.tracer import ReplayLocator, ReplayMode, ReplayRecorder, ShadowModules
from opscope.capture.torch.ops import Op
from opscope.capture.torch.ranges import ranges
from opscope.capture.torch.training import Function
from opscope.capture.torch.values import elements_of
from opscope.recording.vocabulary import Harm


class TorchGuard(TorchAdapter):
    def _assemble(self) -> GuardHooks:
        session, modules = self._session, ShadowModules()
        self._modules, self._backups = modules, Backups(session, modules)
        locator = self._locator = ReplayLocator(session, modules)
        recorder = self._recorder = ReplayRecorder(session, modules, locator)
        taper = self._taper = Taper(session, locator, self._backups)
        graphs = Graphs(session, taper)
        self._mode = taper.mode = TapingMode(session, taper)
        self._tracer = Tracer(
            session, modules, locator, recorder, ReplayMode(session, locator, recorder), graphs.sources
        )
        self._hooks = GuardHooks(self._tracer, taper, graphs, self.step_marked)
        private.hide_from_compiler(self._read_out.__code__)
        return self._hooks

    def step_began(self) -> None:
        self._taper.is_due = True

    def finish(self, failure: BaseException | None) -> None:
        if not (self._taper.is_resting or self._session.is_stopping):
            self._session.lock.release()  # the replay's thread needs it
            try:
                self._hooks.checks.check(ends_tape=True, is_last=True)
            finally:
                self._session.lock.acquire()
            self._check_unseen_updates()
        super().finish(failure)

    def _let_go(self) -> None:
        super()._let_go()
        self._hooks.checks.end_tape()

    def _check_unseen_updates(self) -> None:
        """What was not taped cannot have made a NaN, by our reckoning. This is the proof."""
        session, memories = self._session, self._recorder.memories
        with private.unobserved():
            groups = (group for optimizer in self._tracer.modules.optimizers for group in optimizer.param_groups)
            weights = [inner for group in groups for weight in group["params"] for inner in private.unwrapped(weight)]
            unexplained = [weight for weight in weights if elements_of(weight) is weight and not memories.find(weight)]
            if not session.has_harm and session.steps.has_trained and ranges([unexplained])[0].has_nan:
                reason = "no check of guard mode saw it being written"
                raise_alarm(session, "NaN was found in a parameter", reason, stops=False, born_since=0)

    def _save(self, save: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._taper.is_on and not self._thread.is_hidden:  # so that what is loaded later has its history
            self._hooks.checks.check(ends_tape=False)
        return super()._save(save, *args, **kwargs)

    def _was_read(self, op: Op, tensor: Tensor) -> None:
        taper = self._taper
        with self._session.bookkeeping("a read-out"), private.unobserved():
            parts = list(private.unwrapped(tensor))
            if taper.is_on and ranges([parts])[0].is_bad and (opened := taper.mark(Reading(op), parts, {})):
                opened.tape.probes.append(Probe(Harm.READ_OUT, opened.entry, [part.clone() for part in parts]))
