"""Reads the probes of a step: which call for a replay, and what to say of one that the replay does not explain."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from opscope.capture.alarms import raise_alarm
from opscope.capture.torch.guard.entries import Action, Backward, Layers, Taped
from opscope.capture.torch.guard.patience import Patience
from opscope.capture.torch.guard.tape import Probe, Tape
from opscope.capture.torch.guard.tracer import Tracer
from opscope.capture.torch.ranges import Range
from opscope.recording.vocabulary import Harm, Kind

_LOW_SCALE = 2  # one more skipped update, and the next is harm
_SEEN = {
    Harm.LOSS: "{} reached the loss",
    Harm.GRADIENT: "{} reached a gradient",
    Harm.CHOICE: "{} reached a choice",
    Harm.READ_OUT: "{} was read out",
    Harm.SCALER: "Non-finite gradients made the loss scaler skip an update even at a scale of 1 or less",
    Harm.ERROR: "{} was given to an op that failed",
}


class Tripped(NamedTuple):
    probe: Probe
    range: Range


class Probes:
    def __init__(self, tracer: Tracer, patience: Patience) -> None:
        self.is_scale_low = False
        self._tracer, self._session, self._patience = tracer, tracer.session, patience
        self._scaled_steps: deque[int] = deque(maxlen=2)  # a check may come only as the next step begins

    def tripped(
        self, probes: list[Probe], found: Iterator[Range], *, is_last: bool, is_updating: bool
    ) -> Iterator[Tripped]:
        """`found` has the range of each tensor of each probe."""
        for probe in probes:
            own = [next(found) for _ in probe.tensors]
            worst = own[0] if len(own) == 1 else max(own, key=lambda one: (one.has_nan, one.is_bad), default=Range())
            self._note_figures(probe, own)
            if probe.kind is Harm.SCALER:
                if self._scaler_has_failed(*own):
                    yield Tripped(probe, worst)
            elif worst.has_nan if probe.kind is Harm.CHOICE else worst.is_bad:
                is_urgent = self._is_urgent(probe, is_last=is_last, is_updating=is_updating)
                if is_urgent or self._patience.spend((probe.entry.stack, probe.kind, worst.word)):
                    yield Tripped(probe, worst)

    def unexplained(self, tripped: Tripped, reason: str, *, has_recurred: bool, is_tested: bool) -> None:
        """Raises an alarm, unless the value may well be harmless."""
        probe, moment = tripped.probe, tripped.probe.entry.moment
        if moment.is_allowed or (probe.kind is Harm.SCALER and has_recurred) or probe.kind is Harm.ERROR:
            return
        if probe.kind is Harm.READ_OUT and moment.step in self._scaled_steps and "world_size" in self._session.facts:
            return  # such as the norm of gradients that overflowed on another rank, and that the scaler will discard
        is_certain = (_is_plain_loss(probe) and not is_tested) or probe.kind is Harm.GRADIENT
        with self._tracer.at(moment):
            raise_alarm(self._session, _SEEN[probe.kind].format(tripped.range.word), reason, stops=is_certain)

    def _note_figures(self, probe: Probe, own: list[Range]) -> None:
        session, step = self._session, probe.entry.moment.step
        if probe.is_logged:
            session.step_log.loss(step, own[0].low)
        elif probe.kind is Harm.SCALER:
            session.step_log.note(step, loss_scale=own[0].high, skipped=bool(own[1].high) or None)
        if probe.kind is Harm.LOSS and probe.is_scaled and step not in self._scaled_steps:
            self._scaled_steps.append(step)

    def _scaler_has_failed(self, scale: Range, found_inf: Range) -> bool:
        self.is_scale_low = scale.high <= _LOW_SCALE
        self._session.facts["skipped_updates"] += bool(found_inf.high)
        if not found_inf.high:
            self._tracer.recorder.tracker.scaler.update_taken()
        return bool(found_inf.high) and scale.high <= 1

    def _is_urgent(self, probe: Probe, *, is_last: bool, is_updating: bool) -> bool:
        """Whether it needs a replay however often its line has proved harmless."""
        entry, steps = probe.entry, self._session.steps
        if entry.may_fail or (_is_plain_loss(probe) and not entry.moment.is_allowed):
            return True
        if probe.kind is not Harm.ERROR:
            return False
        # A test that the program ends on, or for which it skips a batch, and skips in a row must be counted.
        is_idle = bool(self._tracer.modules.optimizers) and not is_updating
        is_followed_by_backward = entry.moment.backward_passes < steps.backward_passes
        return is_last or (is_idle and not is_followed_by_backward and steps.is_in_training_loop(entry.stack))


def _is_plain_loss(probe: Probe) -> bool:
    return probe.kind is Harm.LOSS and probe.tensors[0].numel() == 1 and not probe.is_scaled


def judges_other_values(action: Action) -> bool:
    """Whether it raises on what is no NaN among its arguments, as a look-up or a factorisation's check does."""
    if isinstance(action, Backward):
        return action.detects_nan
    if isinstance(action, Taped):
        return action.op.kind is Kind.LINALG or action.op.indexing is not None
    return isinstance(action, Layers)  # which may hold an embedding


def may_mask_gradients(tape: Tape) -> bool:
    entries = reversed(tape.spelt_out())
    since_backward = itertools.takewhile(lambda entry: not isinstance(entry.action, Backward), entries)
    traits = (entry.action.op.traits for entry in since_backward if isinstance(entry.action, Taped))
    return any(own.masks or own.is_test for own in traits) or any(slot.hooks for slot in tape.slots.values())
