"""The check of a step: one look at its values, a replay if they call for it, and the end of the tape."""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.optim import Optimizer

from opscope.capture.torch import private, updates
from opscope.capture.torch.figures import Figures
from opscope.capture.torch.guard.entries import Updating
from opscope.capture.torch.guard.histories import forget, give
from opscope.capture.torch.guard.leftovers import Leftover, Leftovers, live_values
from opscope.capture.torch.guard.patience import Patience
from opscope.capture.torch.guard.probes import Probes, Tripped, judges_other_values, may_mask_gradients
from opscope.capture.torch.guard.replay import Replay
from opscope.capture.torch.guard.slices import connected_to
from opscope.capture.torch.guard.tape import Probe, Tape
from opscope.capture.torch.guard.taper import Taper
from opscope.capture.torch.guard.tracer import Tracer
from opscope.capture.torch.ranges import Range
from opscope.recording.locks import RLock
from opscope.recording.vocabulary import Harm


class Checks:
    def __init__(self, tracer: Tracer, taper: Taper) -> None:
        self.is_state_tainted = False
        self._tracer, self._session, self._taper = tracer, tracer.session, taper
        self._patience, self.figures = Patience(tracer.session), Figures(tracer.session)
        self._probes, self._leftovers = Probes(tracer, self._patience), Leftovers(tracer, self._patience)
        self.lock, self.lookups = RLock(), tracer.recorder.lookups

    def check(
        self,
        gradients: Sequence[Tensor] = (),
        optimizer: Optimizer | None = None,
        *,
        ends_tape: bool,
        may_wait: bool = False,
        is_last: bool = False,
    ) -> float:
        """Returns the largest magnitude in the `gradients` of `optimizer`. A replay always ends the tape.

        One that `may_wait` goes on while it alone can explain a live value, or another thread is adding to it.
        """
        with self.lock, private.unobserved():
            try:
                tape = self._taper.tape
                return self._check(tape, gradients, optimizer, ends_tape=ends_tape, may_wait=may_wait, is_last=is_last)
            except Exception as error:
                self.end_tape()
                self._session.failed("a check of guard mode", error)
                return float("inf")

    def end_tape(self) -> None:
        tape, memories = self._taper.tape, self._tracer.recorder.memories
        self._taper.tape = tape.successor(self._session.steps.current)
        for memory in list(memories.tainted.values()):
            block = None if (storage := memory()) is None else tape.block_of(storage)
            if block and block.undo is not None and memory.taint:
                memory.taint.is_fresh = False
                if block.is_saved_whole:
                    forget(memories, storage)

    def _check(
        self,
        tape: Tape,
        gradients: Sequence[Tensor],
        optimizer: Optimizer | None,
        *,
        ends_tape: bool,
        may_wait: bool,
        is_last: bool,
    ) -> float:
        self._session.check_count += bool(tape.entries)
        self._patience.check_begins()
        refusal = Probe(Harm.ERROR, *tape.refusal) if is_last and tape.refusal else None
        tape.probes += [refusal] if refusal else []
        length, probes, found = _look(tape, gradients, self.figures)
        if any(own.is_bad for own in found):
            self._taper.halt_other_threads()
            if len(tape.entries) != length:
                length, probes, found = _look(tape, gradients, self.figures)
        del tape.probes[: len(probes)]
        of_gradients, of_others, *found = found

        tripped = list(self._probes.tripped(probes, iter(found), is_last=is_last, is_updating=optimizer is not None))
        leftovers = self._leftovers.on(tape) if of_gradients.is_bad or of_others.is_bad else []
        if of_gradients.is_bad:
            self._leftovers.doubt_untaped(gradients, tape)
            tripped += [Tripped(probe, of_gradients) for probe in self._probe_update(optimizer)]
        if refusal and judges_other_values(refusal.entry.action):
            tripped.append(Tripped(refusal, Range()))
        is_news = self._is_news(tape, leftovers, of_gradients if gradients else None)

        tracker = self._tracer.recorder.tracker
        is_still_needed = may_wait and bool(leftovers or tape.is_running or len(tape.entries) > length)
        is_untaped = of_gradients.is_bad and not leftovers  # as under FSDP, and the update's ops will show them
        # The update will then be taped, and what made its gradients so large is the cause.
        may_overflow = optimizer is not None and updates.LARGEST_TAME_GRADIENT <= of_gradients.peak < float("inf")
        if tripped or is_news or (is_last and leftovers):
            self._replay(tape, [probe for probe in probes if probe is not refusal], tripped, leftovers)
            if tracker.harm.discards.is_update_at_stake:  # each one in a row must be counted
                self._patience.refund()
        elif ends_tape and not (is_still_needed or is_untaped or may_overflow):
            self.end_tape()
            for leftover in leftovers:
                self._leftovers.take_as_before(leftover)
        if tracker.harm.spoilt_state:
            tracker.state.sweep()
        tape.backups.settle(may_be_spoilt=bool(leftovers), is_unrepaired=bool(tracker.harm.spoilt_state))
        return of_gradients.peak

    def _probe_update(self, optimizer: Optimizer | None) -> Iterator[Probe]:
        if optimizer is not None and updates.applies_any_gradient(optimizer):
            bad, target = updates.bad_gradients(optimizer, self._tracer.modules)
            if opened := self._taper.mark(Updating(target), bad, {}):
                yield Probe(Harm.GRADIENT, opened.entry, bad)

    def _is_news(self, tape: Tape, leftovers: list[Leftover], of_gradients: Range | None) -> bool:
        """Gradients that are all zero may be ones that the program cleaned."""
        is_updating, is_scale_low = of_gradients is not None, self._probes.is_scale_low
        if any(self._leftovers.is_news(own, is_updating=is_updating, is_scale_low=is_scale_low) for own in leftovers):
            return True
        are_zero = of_gradients is not None and not of_gradients.peak
        return are_zero and may_mask_gradients(tape) and self._patience.spend("zeros")

    def _replay(self, tape: Tape, probes: list[Probe], tripped: list[Tripped], leftovers: list[Leftover]) -> None:
        session, recorder = self._session, self._tracer.recorder
        memories = recorder.memories
        entries = tape.spelt_out()
        confirmed = {probe.kind for probe, _ in tripped} | {Harm.STATE for leftover in leftovers if leftover.state}
        watched = {probe.entry for probe in probes} | {probe.entry for probe, _ in tripped}
        replay = Replay(self._tracer, tape, self._leftovers.doubts, confirmed, watched)
        known = [(memory(), memory.writer, memory.taint) for memory in memories.tainted.values()]
        is_whole = bool(tripped) or any(entry.moment.has_begun for entry in entries)
        entries = entries if is_whole else connected_to([item.block for item in leftovers], entries)
        rewind = recorder.tracker.harm.to_rewind()
        replay.run(entries, probes)
        histories = [replay.history_of(leftover.block) for leftover in leftovers]
        is_missed = not all(replay.has_recurred(own.probe.entry) or not own.range.is_bad for own in tripped) or any(
            own.state and own.range.has_nan and not history for own, history in zip(leftovers, histories, strict=True)
        )
        if replay.needs_steering or (is_missed and tape.has_graphs and not (replay.failure or session.has_fault)):
            rewind()
            replay = Replay(self._tracer, tape, self._leftovers.doubts, confirmed, watched, is_steered=True)
            replay.run(entries, probes)
            histories = [replay.history_of(leftover.block) for leftover in leftovers]
        reason = replay.why_not_recurred()

        with session.lock:
            memories.clear()
            for storage, writer, taint in known:
                if storage is not None and taint is not None:
                    give(memories, storage, writer, taint)
            self.end_tape()
            for leftover, history in zip(leftovers, histories, strict=True):
                self._leftovers.remember(leftover, history, reason)
            recorder.tracker.state.sweep()
            for own in tripped:
                has_recurred = replay.has_recurred(own.probe.entry)
                if not session.has_fault and (replay.failure or not has_recurred):
                    self._probes.unexplained(own, reason, has_recurred=has_recurred, is_tested=Harm.ERROR in confirmed)
            for leftover, history in zip(leftovers, histories, strict=True):
                if not session.has_fault:
                    self._leftovers.unexplained(leftover, history, reason)
        self.is_state_tainted |= any(leftover.state and leftover.range.has_nan for leftover in leftovers)
        self._taper.is_resting = session.has_fault or any(alarm["stops"] for alarm in session.facts["alarms"])


def _look(tape: Tape, gradients: Sequence[Tensor], figures: Figures) -> tuple[int, list[Probe], list[Range]]:
    """The tape's length and probes, and the ranges of the gradients, the other live values and each probed tensor."""
    length, probes = len(tape.entries), list(tape.probes)
    others = [tensor for _, tensors in live_values(tape, set(map(id, gradients))) for tensor in tensors]
    others += [tensor for _, tensor in tape.unseen_suspects(gradients)]
    probed = ([tensor] for probe in probes for tensor in probe.tensors)
    return length, probes, figures.ranges([gradients, others, *probed])
