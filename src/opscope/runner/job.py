"""Ends one rank of a job in such a way that no rank hangs or loses records, and the answer is given once.

The ranks share only the recording's folder, so they leave marks there. The first to stop or fail *halts* the job, and
answers for it once the others have come to rest. Those may be blocked in a collective for good, so a thread does all
this. If none halts the job, the last to finish answers.
"""

import _thread
import threading
import time
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from opscope.capture.session import Session
from opscope.capture.stop import FAULT, Stop
from opscope.capture.threads import current_frames
from opscope.recording.layout import (
    PROCESS,
    Mark,
    afresh,
    is_left,
    leave_mark,
    mark_mode,
    parts_in,
    read_json,
    write_json,
)
from opscope.recording.vocabulary import Ending
from opscope.runner.aftermath import Aftermath
from opscope.runner.departure import Departure
from opscope.runner.sigterm import Sigterm

# Answers for one attempt or for all, given the descriptions of their processes. Returns the exit status called for.
VerdictPrinter = Callable[[Session, int | None, list[dict[str, Any]]], int | None]

_POLL_SECONDS = 0.25
_STILL_SECONDS = 1.0  # a program that has not moved for this long is blocked
_SILENT_SECONDS = 3.0  # a rank that has not written for this long is gone
_BUSY_SECONDS = 60.0  # as for a replay
_FAILING_SECONDS = 2.0


def descriptions(folder: Path, attempts: Container[int] | None = None) -> dict[Path, dict[str, Any]]:
    parts = (part for attempt, _, part in parts_in(folder) if attempts is None or attempt in attempts)
    return {part: read_json(afresh(part / PROCESS)) or {} for part in parts}


def met_harm(facts: dict[str, Any]) -> bool:
    return bool(facts.get("rows", {}).get("harms") or facts.get("alarms"))


def was_checked(facts: dict[str, Any]) -> bool:
    return bool(facts.get("options", {}).get("checks"))


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and error.code in (0, None))


def await_ranks(folder: Path, attempt: int, size: int, own: Path | None = None) -> None:
    """Until every rank but one's `own` has written its ending, or is gone."""
    last: object = None
    heard_at = time.monotonic()
    deadline = heard_at + _BUSY_SECONDS + _SILENT_SECONDS
    while (now := time.monotonic()) < min(deadline, heard_at + _SILENT_SECONDS):
        peers = descriptions(folder, [attempt])
        going = {part: facts.get("updated") for part, facts in peers.items() if part != own and not facts.get("ending")}
        if not going and len(peers) >= size:
            return
        if going != last:
            last, heard_at = going, now
        time.sleep(_POLL_SECONDS / 2)


class Job:
    def __init__(self, session: Session, print_verdict: VerdictPrinter, aftermath: Aftermath) -> None:
        self._session, self._print_verdict = session, print_verdict
        self._attempts = range(session.attempt, session.attempt + 1)
        marks = Mark.STOP, Mark.HALT, Mark.OVER
        self._stop, self._halt, self._over = (mark.path(session.folder, session.attempt) for mark in marks)
        self._gives_verdict, self._claiming = False, threading.Lock()
        self._status: int | None = None
        self._closed, self._concluded, self._released = threading.Event(), threading.Event(), threading.Event()
        self._sigterm = Sigterm()
        self._departure = Departure(session, aftermath, self._sigterm)
        self._listen()
        session.when_stopping.append(self._announce_stop)
        _thread.start_new_thread(self._watch, ())

    def program_ended(self, failure: BaseException | None) -> BaseException | None:
        """Returns what the program is taken to have ended in. Losing a peer that was stopped is no fault of its own."""
        self._listen()  # the program may have had a handler of its own for a while
        if self._session.is_stopping:
            self._announce_stop()
        elif is_failure(failure) and not is_left(self._stop):
            self._claim_halt()
        if is_left(self._stop):
            self._session.outside_ending = Ending.STOPPED
            return Stop(FAULT) if is_failure(failure) else failure
        if is_failure(failure) and is_left(self._halt) and not self._gives_verdict:
            self._session.outside_ending = Ending.CUT_OFF
        return failure

    def finish_last(self) -> None:
        """Wait for the other ranks of a job that has not been halted, so that this one answers."""
        if not is_left(self._halt):
            self._await_peers()

    def _await_peers(self) -> None:
        session = self._session
        await_ranks(session.folder, session.attempt, session.facts["world_size"], session.part)

    def conclude(self) -> int | None:
        """The session is closed. Returns the exit status, if the answer calls for one."""
        self._closed.set()
        own = descriptions(self._session.folder, self._attempts)
        is_last = all(facts.get("ending") for facts in own.values())
        # Looked at second, since a halt is what makes the others write an ending early.
        if is_halted := self._is_halted():
            self._concluded.wait()
        self._released.set()
        # A rank that started late finishes a larger recording, and answers again.
        if is_last and not is_halted and leave_mark(self._over.with_name(f"{self._over.name}-{len(own)}")):
            return self._answer()
        return self._status

    def _listen(self) -> None:
        if self._session.is_launcher:
            self._sigterm.listen()

    def _announce_stop(self) -> None:
        leave_mark(self._stop)
        self._claim_halt()

    def _claim_halt(self) -> None:
        with self._claiming:
            # Where no mark can be left, as on a full disk, each rank answers for itself.
            self._gives_verdict |= leave_mark(self._halt) or not is_left(self._halt)

    def _is_halted(self) -> bool:
        return self._gives_verdict or is_left(self._halt)

    def _watch(self) -> None:
        try:
            while not (self._is_halted() or self._released.is_set()):
                if self._pause():
                    self._claim_halt()
            if not self._released.is_set():
                self._see_halt_through()
            if leaves_together := self._session.is_stopping and self._session.is_launcher:
                self._departure.wait(self._closed.is_set, self._status or FAULT)
        finally:
            self._departure.announce(None)
            self._concluded.set()
        while not (leaves_together or self._released.is_set()):
            if self._pause():
                self._session.flush_final(Ending.CUT_OFF)
                break
        if not leaves_together:
            self._sigterm.pass_on()

    def _see_halt_through(self) -> None:
        session = self._session
        self._departure.announce()
        self._come_to_rest()
        session.flush_final(Ending.STOPPED if is_left(self._stop) else Ending.CUT_OFF)
        with self._claiming:
            gives_verdict = self._gives_verdict
        if gives_verdict:
            self._await_peers()
            self._status = self._answer()
            with suppress(OSError):
                write_json(self._over, {"status": self._status}, mark_mode(self._over))
        else:
            # A launcher ends all ranks once one has exited, and might cut the one that answers short.
            deadline = time.monotonic() + 2 * _BUSY_SECONDS
            while not (is_left(self._over) or self._pause()) and time.monotonic() < deadline:
                pass
            if session.writer.failure and session.has_harm and (read_json(self._over) or {}).get("status") != FAULT:
                self._status = self._answer()  # from what only its memory holds
        if is_left(self._stop) or session.is_stopping:
            self._status = self._status or (read_json(self._over) or {}).get("status") or FAULT
            if not session.is_stopping:
                session.stop()

    def _come_to_rest(self) -> None:
        """Let the program run until it ends or is blocked, as it may be about to find the origin itself."""
        session, started = self._session, time.monotonic()
        first_step, still_since, last = session.steps.current, started, None
        # A replay may spend a while in a compiler.
        patience = _STILL_SECONDS * (3 if session.options.guards else 1)
        while not (self._closed.is_set() or self._sigterm.count) and session.steps.current < first_step + 2:
            now, frame = time.monotonic(), current_frames().get(session.thread.ident or 0)
            if (progress := (session.op_count, id(frame), frame and frame.f_lasti)) != last:
                last, still_since = progress, now
            del frame
            if now - still_since > patience or now - started > (
                _BUSY_SECONDS if is_left(self._stop) else _FAILING_SECONDS
            ):
                return
            self._sigterm.listen_for(_POLL_SECONDS / 5)

    def _answer(self) -> int | None:
        peers = descriptions(self._session.folder, self._attempts).values()
        return self._print_verdict(self._session, self._session.attempt, [self._session.outcome(), *peers])

    def _pause(self) -> bool:
        """Returns whether SIGTERM has come."""
        return self._sigterm.listen_for(_POLL_SECONDS)
