"""One replay: traces a tape in a thread of its own, and passes what it learnt on to the program's tensors."""

import _thread
from collections.abc import Callable
from contextlib import suppress

import torch

from opscope.capture.failures import in_one_line
from opscope.capture.moment import Moment
from opscope.capture.rules.harm import Incident
from opscope.capture.torch import devices
from opscope.capture.torch.guard.comparison import has_reproduced
from opscope.capture.torch.guard.entries import Block, Entry
from opscope.capture.torch.guard.histories import Doubts
from opscope.capture.torch.guard.player import Player, is_distributed
from opscope.capture.torch.guard.shadows import Unreplayable, unrecorded
from opscope.capture.torch.guard.tape import Probe, Tape
from opscope.capture.torch.guard.tracer import Enough, Tracer
from opscope.capture.torch.ranges import ranges
from opscope.capture.torch.storages import flat
from opscope.capture.torch.taints import StorageTaint
from opscope.capture.torch.taps import Tap
from opscope.capture.torch.values import elements_of
from opscope.recording.vocabulary import Harm

_NOT_REPRODUCED = "the replay gave other values than the step did"
_ONLY_COMPILED = "it did not recur without torch.compile, so it happens only when compiled, or only sometimes"
_SOMETIMES = "as with a nondeterministic kernel, uninitialised memory or a write from outside PyTorch"


class Replay:
    """Only harm of the `confirmed` kinds is reported: eager kernels may overflow where the compiled ones did not."""

    def __init__(
        self,
        tracer: Tracer,
        tape: Tape,
        doubts: Doubts,
        confirmed: set[Harm],
        watched: set[Entry],
        is_steered: bool = False,
    ) -> None:
        self.failure = tape.flaw
        self._tracer, self._tape, self._confirmed = tracer, tape, confirmed
        self._player = Player(tracer, tape, doubts, watched, is_steered)
        self.needs_steering = False  # it went wrong, but not as the compiled code did, and has reported nothing
        self._withheld: list[tuple[Moment, Incident]] = []

    def run(self, entries: list[Entry], probes: list[Probe]) -> None:
        """What it finds is reported once it has been compared with the step, and with a doubt if the two differ."""
        if self.failure:
            return
        tracer, session, tracker = self._tracer, self._tracer.session, self._tracer.recorder.tracker
        steps, mark, discarded = session.steps, session.lineage.mark(), session.facts.get("discarded", [])
        before = steps.held, session.facts["skipped_updates"]
        steps.held = True
        try:
            with tracer.current.using(self._player.shadows), tracker.harm.only(self._confirmed, self._withhold):
                _in_new_thread(lambda: self._trace(entries), _streams_of(self._tape))
        finally:
            steps.held, session.facts["skipped_updates"] = before
            tracker.state.changed()
            tracer.recorder.survey.replay_ended()
        doubt = self._doubt(probes)
        if self.failure and self._player.steered is not None:  # so that nothing has been confirmed
            doubt = self.why_not_recurred()
        with session.lock:
            if doubt:
                session.lineage.doubt_since(mark, doubt, entries[0].moment.step)
                session.facts["discarded"] = discarded
            is_plain = self._tape.has_graphs and self._player.steered is None and not self.failure
            self.needs_steering = bool(is_plain and doubt and self._withheld)
            for moment, incident in () if self.needs_steering else self._withheld:
                with tracer.at(moment):
                    tracker.harm.release(incident)

    def has_recurred(self, entry: Entry) -> bool:
        """Whether a watched entry had a non-finite argument in the replay too."""
        return entry in self._player.given and any(own.is_bad for own in self._player.given[entry][0])

    def history_of(self, block: Block) -> tuple[int, StorageTaint] | None:
        """The event that last wrote the block's shadow, and the taint sources in it, if it is non-finite too."""
        shadows, memories = self._player.shadows, self._tracer.recorder.memories
        whole = shadows.storages.get(block)
        with unrecorded():
            parts = [
                elements_of(shadow) for slot in block.slots or () if (shadow := shadows.tensors.get(slot)) is not None
            ]
            storages = [part.untyped_storage() for part in parts if part is not None]
            for storage in storages if whole is None else [whole, *storages]:
                memory = memories.by_storage.get(id(storage))
                if memory and memory.taint and memory.taint.flows and ranges([[flat(storage, block.dtype)]])[0].is_bad:
                    is_alike = storage.nbytes() == block.size
                    return memory.writer, memory.taint.copy() if is_alike else StorageTaint(
                        memory.taint.flows[:1], None, False
                    )
        return None

    def why_not_recurred(self) -> str:
        tape, has_lost_graph = self._tape, self._player.shadows.has_lost_graph
        if self.failure and self._player.steered is not None:
            return f"{_ONLY_COMPILED}, and it could not be compiled with probes: {self.failure}"
        if self.failure:
            return f"the step could not be replayed: {self.failure}"
        if has_lost_graph:
            return "it did not recur in the replay, which had to leave out a part of the backward pass"
        if is_distributed() and torch.distributed.get_world_size() > 1:
            reason = "it did not recur when this rank replayed the step alone, so it came from another rank"
            return reason + (", or happens only when compiled" if tape.has_graphs else "")
        if tape.has_graphs:
            return _ONLY_COMPILED
        return f"it did not recur in the replay, so it happens only sometimes, {_SOMETIMES}"

    def _doubt(self, probes: list[Probe]) -> str | None:
        try:
            if has_reproduced(self._player, self._tape, probes):
                return None
        except RuntimeError as error:  # such as running out of memory
            return f"the replay could not be compared with the step: {in_one_line(error)}"
        if self._tape.has_graphs:
            return f"{_NOT_REPRODUCED}, perhaps because it ran without torch.compile"
        return f"{_NOT_REPRODUCED}, {_SOMETIMES}"

    def _withhold(self, incident: Incident) -> None:
        session = self._tracer.session
        self._withheld.append((self._tracer.recorder.tracker.clock.now(), incident))
        if incident.stops and not session.options.keep_going:
            self._tracer.mode.has_enough = session.needs_attention = True

    def _trace(self, entries: list[Entry]) -> None:
        locator, mode, tap = self._tracer.locator, self._tracer.mode, Tap(self._tracer.mode)
        locator.taped, mode.has_enough = entries[0].stack, False
        locator.begin_counting_nodes()
        tap.turn_on()
        try:
            # The threads of the devices know nothing of this one, and one of them may be waiting for it.
            with torch.autograd.set_multithreading_enabled(False):
                with suppress(Enough):
                    self._player.play_all(entries)
                for steered in self._player.steered or ():
                    steered.confirm()
        except Exception as error:
            self.failure = str(error) if isinstance(error, Unreplayable) else in_one_line(error)
        finally:
            tap.step_aside()


def _streams_of(tape: Tape) -> list[torch.Stream]:
    """The current one of each device in use. That of the current device comes last, as to set one sets its device."""
    storages = (block.storage() for block in list(tape.blocks.values()))
    streams = devices.current_streams({storage.device for storage in storages if storage is not None})
    return sorted(streams, key=lambda stream: stream == torch.accelerator.current_stream())


def _in_new_thread(work: Callable[[], None], streams: list[torch.Stream]) -> None:
    """There it is free of the program's modes, autocast, transforms and hooks, and of the op that is running."""
    done = _thread.allocate_lock()
    done.acquire()

    def run() -> None:
        try:
            for stream in streams:
                torch.accelerator.set_stream(stream)
            work()
        finally:
            done.release()

    _thread.start_new_thread(run, ())
    done.acquire()
