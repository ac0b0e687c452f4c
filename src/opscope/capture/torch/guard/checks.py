"""The check of a step: which of its values are non-finite, and whether they call for a replay."""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from opscope.capture.alarms import raise_alarm
from opscope.capture.lineage import Flow, by_blame
from opscope.capture.torch import private, updates
from opscope.capture.torch.guard.histories import Doubt, forget, give
from opscope.capture.torch.guard.mode import Taped
from opscope.capture.torch.guard.player import Backward, Tracer, Updating
from opscope.capture.torch.guard.replay import Doubts, Replay, flat
from opscope.capture.torch.guard.slices import connected_to
from opscope.capture.torch.guard.tape import Block, Entry, Probe, Tape
from opscope.capture.torch.guard.taper import Taper
from opscope.capture.torch.ranges import Range, ranges
from opscope.capture.torch.storages import can_read, has_storage
from opscope.capture.torch.taints import StorageTaint
from opscope.recording.vocabulary import Cause, GapId, Harm, Kind

_LARGEST_SCANNED = 2**30  # a larger one is likely mapped from disk
_REPLAYS_OF_A_HARMLESS_USE = 4
_LOW_SCALE = 2  # one more skipped update, and the next is harm
_SEEN = {
    Harm.LOSS: "{} reached the loss",
    Harm.GRADIENT: "{} reached a gradient",
    Harm.CHOICE: "{} reached a choice",
    Harm.READ_OUT: "{} was read out",
    Harm.SCALER: "Non-finite gradients made the loss scaler skip an update even at a scale of 1 or less",
    Harm.ERROR: "{} was given to an op that failed",
}


class Leftover(NamedTuple):
    """Non-finite values that outlive the tape. `state` names the parameter, buffer or optimizer state they are in."""

    block: Block
    maker: Entry
    range: Range
    state: str | None

    @property
    def key(self) -> Hashable:
        return self.maker.stack, self.range.word


class Checks:
    def __init__(self, tracer: Tracer, taper: Taper) -> None:
        self.is_state_tainted = False
        self._tracer, self._session, self._taper = tracer, tracer.session, taper
        self._doubts = Doubts()
        self._is_scale_low = False
        self._replays: Counter[Hashable] = Counter()  # of what proved harmless
        self._patience_used: list[Hashable] = []  # in this check
        self._as_before: dict[Hashable, Flow] = {}
        self._scaled_steps: deque[int] = deque(maxlen=2)  # a check may come only as the next step begins
        self._lock = threading.RLock()

    def check(
        self,
        gradients: Sequence[Tensor] = (),
        optimizer: Optimizer | None = None,
        *,
        ends_tape: bool,
        is_last: bool = False,
    ) -> float:
        """Returns the largest magnitude in the `gradients` of `optimizer`. A replay always ends the tape."""
        session, was_stopping = self._session, self._session.is_stopping
        with self._lock, private.unobserved():
            try:
                return self._check(self._taper.tape, gradients, optimizer, ends_tape, is_last)
            except Exception as error:
                self.end_tape()
                session.failed("a check of guard mode", error)
                return float("inf")
            finally:
                if session.is_stopping and not was_stopping:
                    session.stop()  # this thread, and not only the replay's

    def end_tape(self) -> None:
        tape, memories = self._taper.tape, self._tracer.recorder.memories
        self._taper.tape = tape.successor(self._session.steps.current)
        for key in list(memories.tainted):
            block, memory = tape.blocks.get(key), memories.tainted.get(key)
            if block and block.undo is not None and memory and memory.taint:
                memory.taint.is_fresh = False
                if block.is_saved_whole:
                    forget(memories, block.storage())

    def _check(
        self, tape: Tape, gradients: Sequence[Tensor], optimizer: Optimizer | None, ends_tape: bool, is_last: bool
    ) -> float:
        session = self._session
        session.check_count += bool(tape.entries)
        probes, tape.probes = tape.probes, []
        if is_last and tape.refusal:
            probes.append(Probe(Harm.ERROR, *tape.refusal))
        others = [tensor for _, tensors in _live_values(tape, set(map(id, gradients))) for tensor in tensors]
        groups = [[tensor] for probe in probes for tensor in probe.tensors]
        of_gradients, of_others, *found = ranges([gradients, others, *groups])
        self._patience_used, is_idle = [], optimizer is None and bool(self._tracer.modules.optimizers)
        tripped = list(self._tripped(probes, iter(found), is_last=is_last, is_idle=is_idle))
        leftovers = self._leftovers(list(_live_values(tape, set()))) if of_gradients.is_bad or of_others.is_bad else []
        if of_gradients.is_bad:
            self._doubt_untaped(gradients, tape)
            if optimizer is not None and updates.applies_any_gradient(optimizer):
                bad, target = updates.bad_gradients(optimizer, self._tracer.modules)
                if opened := self._taper.mark(Updating(target), bad, {}):
                    tripped.append((Probe(Harm.GRADIENT, opened.entry, bad), of_gradients))
        is_news = any(self._is_news(leftover, gradients) for leftover in leftovers)
        if is_last and tape.refusal and _judges_other_values(tape.refusal[0].action):
            tripped.append((probes[-1], Range()))
        is_news = is_news or bool(
            gradients and not of_gradients.peak and _may_mask_gradients(tape) and self._has_patience("zeros")
        )
        harm = self._tracer.recorder.tracker.harm
        if tripped or is_news or (is_last and leftovers):
            self._replay(tape, tripped, leftovers)
            self._replays.subtract(self._patience_used if harm.discards.is_update_at_stake else ())
        elif ends_tape and (leftovers or not of_gradients.is_bad):  # else no taped op made them, as under FSDP
            self.end_tape()
            for leftover in leftovers:
                self._take_as_before(leftover)
        if harm.spoilt_state:
            self._tracer.recorder.tracker.state.sweep()
        tape.backups.settle(may_be_spoilt=bool(leftovers), is_unrepaired=bool(harm.spoilt_state))
        return of_gradients.peak

    def _doubt_untaped(self, gradients: Sequence[Tensor], tape: Tape) -> None:
        """Else a replay of the update would take them for data."""
        reason = "it is in a gradient that came through ops which guard mode had not kept"
        for storage in (gradient.untyped_storage() for gradient in gradients if has_storage(gradient)):
            if (block := tape.block_of(storage)) is None or block.maker is None:
                self._doubts.setdefault(storage, Doubt(reason, max(tape.first_step - 1, 0)))

    def _tripped(
        self, probes: list[Probe], found: Iterator[Range], *, is_last: bool, is_idle: bool
    ) -> Iterator[tuple[Probe, Range]]:
        """`is_idle` says that the program has an optimizer, and is not about to use it."""
        session = self._session
        for probe in probes:
            own = [next(found) for _ in probe.tensors]
            worst = max(own, key=lambda range_: (range_.has_nan, range_.is_bad), default=Range())
            if probe.is_logged:
                with session.lock:
                    session.writer.add("steps", step=probe.entry.moment.step, time=session.now(), loss=own[0].low)
            if (
                probe.kind is Harm.LOSS
                and probe.entry.action.is_scaled
                and probe.entry.moment.step not in self._scaled_steps
            ):
                self._scaled_steps.append(probe.entry.moment.step)
            if probe.kind is Harm.SCALER:
                scale, found_inf = own
                self._is_scale_low = scale.high <= _LOW_SCALE
                session.facts["skipped_updates"] += bool(found_inf.high)
                if not found_inf.high:
                    self._tracer.recorder.tracker.scaler.update_taken()
                if found_inf.high and scale.high <= 1:
                    yield probe, worst
            elif worst.has_nan if probe.kind is Harm.CHOICE else worst.is_bad:
                is_single_loss = probe.kind is Harm.LOSS and probe.tensors[0].numel() == 1
                is_harm = is_single_loss and not (probe.entry.action.is_scaled or probe.entry.moment.is_allowed)
                is_followed_by_backward = probe.entry.moment.backward_passes < session.steps.backward_passes
                is_harm |= probe.kind is Harm.ERROR and (
                    is_last
                    or (
                        is_idle and not is_followed_by_backward and session.steps.is_in_training_loop(probe.entry.stack)
                    )
                )
                if is_harm or probe.entry.may_fail or self._has_patience((probe.entry.stack, probe.kind, worst.word)):
                    yield probe, worst

    def _has_patience(self, key: Hashable) -> bool:
        """Whether to replay for a use that has been harmless, or already reported, each time so far."""
        self._replays[key] += 1
        self._patience_used.append(key)
        if self._replays[key] <= _REPLAYS_OF_A_HARMLESS_USE:
            return True
        text = f"guard mode replays at most {_REPLAYS_OF_A_HARMLESS_USE} times for a non-finite value at one line"
        self._session.gap(
            GapId.REPLAY_LIMIT, f"{text}, and takes later ones there to be of the same kind", hides_harm=False
        )
        return False

    def _leftovers(self, live: list[tuple[Block, list[Tensor]]]) -> list[Leftover]:
        state = {
            id(inner.untyped_storage()): description
            for description, tensor in self._tracer.modules.holders()
            for inner in private.unwrapped(tensor)
            if inner.layout is torch.strided and not torch.nn.parameter.is_lazy(inner)
        }
        for slot in self._taper.tape.leaves:
            if slot.block is not None and (leaf := slot.tensor()) is not None:
                state.setdefault(id(slot.block.storage()), f"a parameter of shape {list(leaf.shape)}")
        found = zip(live, ranges([tensors for _, tensors in live]), strict=True)
        return [
            Leftover(block, block.maker, own, state.get(id(block.storage())))
            for (block, _), own in found
            if own.is_bad and block.maker
        ]

    def _is_news(self, leftover: Leftover, gradients: Sequence[Tensor]) -> bool:
        maker = leftover.maker
        if leftover.state and (leftover.range.has_nan or self._has_patience((leftover.key, leftover.state))):
            return True
        is_gradient = isinstance(maker.action, Backward) and (self._is_scale_low or not maker.action.is_scaled)
        return (is_gradient and bool(gradients)) or leftover.key not in self._as_before

    def _replay(self, tape: Tape, tripped: list[tuple[Probe, Range]], leftovers: list[Leftover]) -> None:
        session, recorder = self._session, self._tracer.recorder
        memories = recorder.memories
        confirmed = {probe.kind for probe, _ in tripped} | {Harm.STATE for leftover in leftovers if leftover.state}
        replay = Replay(self._tracer, tape, self._doubts, confirmed, {probe.entry for probe, _ in tripped})
        known = [(memory(), memory.writer, memory.taint) for memory in memories.tainted.values()]
        is_whole = bool(tripped) or any(entry.moment.has_begun for entry in tape.entries)
        replay.run(
            list(enumerate(tape.entries)) if is_whole else connected_to([item.block for item in leftovers], tape)
        )
        histories = [replay.history_of(leftover.block) for leftover in leftovers]
        reason = replay.why_not_recurred()

        with session.lock:
            memories.clear()
            for storage, writer, taint in known:
                if storage is not None and taint is not None:
                    give(memories, storage, writer, taint)
            self.end_tape()
            for leftover, history in zip(leftovers, histories, strict=True):
                self._remember(leftover, history, reason)
            recorder.tracker.state.sweep()
            for probe, range_ in tripped:
                if not session.has_fault and (replay.failure or not replay.has_recurred(probe.entry)):
                    is_tested = Harm.ERROR in confirmed
                    self._unexplained(
                        probe, range_, reason, has_recurred=replay.has_recurred(probe.entry), is_tested=is_tested
                    )
            for leftover, history in zip(leftovers, histories, strict=True):
                doubt = Doubt(reason, leftover.maker.moment.step) if history is None else _doubt_in(history[1])
                if leftover.state and doubt and leftover.range.has_nan and not session.has_fault:
                    with self._at(leftover.maker):
                        seen = f"NaN was written into {leftover.state}"
                        raise_alarm(
                            session, seen, doubt.reason, stops=leftover.maker.moment.has_begun, born_since=doubt.since
                        )
        self.is_state_tainted |= any(leftover.state and leftover.range.has_nan for leftover in leftovers)
        self._taper.is_resting = session.has_fault or any(alarm["stops"] for alarm in session.facts["alarms"])

    def _unexplained(self, probe: Probe, range_: Range, reason: str, *, has_recurred: bool, is_tested: bool) -> None:
        entry = probe.entry
        if entry.moment.is_allowed or (probe.kind is Harm.SCALER and has_recurred) or probe.kind is Harm.ERROR:
            return
        if (
            probe.kind is Harm.READ_OUT
            and entry.moment.step in self._scaled_steps
            and "world_size" in self._session.facts
        ):
            return  # such as the norm of gradients that overflowed on another rank, and that the scaler will discard
        is_certain = probe.kind is Harm.LOSS and probe.tensors[0].numel() == 1 and not entry.action.is_scaled
        is_certain = (is_certain and not is_tested) or probe.kind is Harm.GRADIENT
        with self._at(entry):
            raise_alarm(self._session, _SEEN[probe.kind].format(range_.word), reason, stops=is_certain)

    def _remember(self, leftover: Leftover, history: tuple[int, StorageTaint] | None, reason: str) -> None:
        """From now on the program's own storage has the history that the replay found for its shadow."""
        memories, maker = self._tracer.recorder.memories, leftover.maker
        if (storage := leftover.block.storage()) is None:
            return
        if history is None:
            self._doubts[storage] = Doubt(reason, maker.moment.step)
            forget(memories, storage)
        else:
            self._doubts.pop(storage, None)
            give(memories, storage, *history)
            self._as_before[leftover.key] = max(history[1].flows, key=by_blame)

    def _take_as_before(self, leftover: Leftover) -> None:
        """Good enough to tell that a mask is a mask again, but never to name an origin."""
        session, maker = self._session, leftover.maker
        if (earlier := self._as_before.get(leftover.key)) and (storage := leftover.block.storage()):
            with session.lock:
                flow = session.lineage.carry(earlier, earlier.seq, earlier.site, earlier.step, earlier.summary)
                flow.doubt = f"it is left from step {maker.moment.step}, which guard mode did not replay"
                give(self._tracer.recorder.memories, storage, flow.seq, StorageTaint([flow], is_fresh=False))

    @contextmanager
    def _at(self, entry: Entry) -> Iterator[None]:
        steps = self._session.steps
        now, steps.current = steps.current, entry.moment.step
        try:
            yield
        finally:
            steps.current = now


def _may_mask_gradients(tape: Tape) -> bool:
    since_backward = itertools.takewhile(lambda entry: not isinstance(entry.action, Backward), reversed(tape.entries))
    traits = (entry.action.op.traits for entry in since_backward if isinstance(entry.action, Taped))
    return any(own.masks or own.is_test for own in traits) or any(slot.hooks for slot in tape.slots.values())


def _judges_other_values(action: object) -> bool:
    """Whether it raises on a NaN that is not among its arguments, as the check after a factorisation does."""
    if isinstance(action, Backward):
        return action.detects_nan
    return isinstance(action, Taped) and action.op.kind is Kind.LINALG


def _doubt_in(taint: StorageTaint) -> Doubt | None:
    """Of a value whose cause is unknown, so that trace mode's checks take it for no harm."""
    roots = ([*flow.history()][-1] for flow in taint.flows)
    return next(
        (
            Doubt(root.doubt, root.doubt_since or 0)
            for root in roots
            if root.doubt and root.source.cause is Cause.EARLIER
        ),
        None,
    )


def _live_values(tape: Tape, left_out: set[int]) -> Iterator[tuple[Block, list[Tensor]]]:
    """What the taped ops made or wrote, and that is still there. `left_out` are the ids of tensors."""
    for block in list(tape.blocks.values()):
        if block.maker is None or (block.slots and id(block.slots[0].tensor()) in left_out):
            continue
        if (storage := block.storage()) is None or not 0 < storage.nbytes() <= _LARGEST_SCANNED:
            continue
        if not (block.dtype.is_floating_point or block.dtype.is_complex):
            continue
        if block.is_older:
            if not can_read(storage):
                continue
            layouts = (layout for layout in block.unchecked or () if storage.nbytes() >= block.size)
            yield block, [layout.over(storage) for layout in layouts]
        else:
            tensor = block.slots[0].tensor() if block.slots and block.slots[0].block else None
            is_whole = tensor is not None and tensor.nbytes == storage.nbytes() and tensor.untyped_storage() is storage
            yield block, [tensor if tensor is not None and is_whole else flat(storage, block.dtype)]
