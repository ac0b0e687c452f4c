"""Ends one rank of a job in such a way that no rank hangs or loses records, and the answer is given once.

The ranks share only the recording's folder, so they leave marks there. The first to stop or fail *halts* the job, and
answers for it once the others have come to rest. Those may be blocked in a collective for good, so a thread does all
this. If none halts the job, the last to finish answers.
"""

import _thread
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from opscope.capture.session import Session
from opscope.capture.stop import Stop
from opscope.recording.layout import PROCESS, Mark, mark_mode, parts_in, read_json, write_json
from opscope.recording.vocabulary import Ending
from opscope.runner.aftermath import Aftermath
from opscope.runner.answer import FAULT
from opscope.runner.departure import Departure
from opscope.runner.sigterm import Sigterm

# Answers for one attempt or for all, told whether any process met harm. Returns the exit status that this calls for.
VerdictPrinter = Callable[[int | None, bool], int | None]

_POLL_SECONDS = 0.25
_STILL_SECONDS = 1.0  # a program that has not moved for this long is blocked
_SILENT_SECONDS = 3.0  # a rank that has not written for this long is gone
_BUSY_SECONDS = 60.0  # as for a replay
_FAILING_SECONDS = 2.0


def descriptions(folder: Path, attempts: range) -> dict[Path, dict[str, Any]]:
    return {part: read_json(part / PROCESS) or {} for attempt, _, part in parts_in(folder) if attempt in attempts}


def met_harm(facts: dict[str, Any]) -> bool:
    return bool(facts.get("rows", {}).get("harms") or facts.get("alarms"))


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and error.code in (0, None))


class Job:
    """Without `print_verdict`, the process that started the ranks gives the answer."""

    def __init__(self, session: Session, print_verdict: VerdictPrinter | None, aftermath: Aftermath) -> None:
        self._session, self._print_verdict = session, print_verdict
        self._attempts = range(session.attempt, session.attempt + 1)
        self._stop, self._halt, self._over = (mark.path(session.folder, session.attempt) for mark in Mark)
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
        elif is_failure(failure) and not self._stop.exists():
            self._claim_halt()
        if self._stop.exists():
            self._session.outside_ending = Ending.STOPPED
            return Stop(1) if is_failure(failure) else failure
        if is_failure(failure) and self._halt.exists() and not self._gives_verdict:
            self._session.outside_ending = Ending.CUT_OFF
        return failure

    def finish_last(self) -> None:
        """Wait for the other ranks of a job that has not been halted, so that this one answers."""
        if not self._halt.exists():
            self._await_peers()

    def _await_peers(self) -> None:
        """Until every other rank has written its ending, or is gone."""
        own, size = self._session.part, self._session.facts["world_size"]
        last: object = None
        heard_at = time.monotonic()
        deadline = heard_at + _BUSY_SECONDS + _SILENT_SECONDS
        while (now := time.monotonic()) < min(deadline, heard_at + _SILENT_SECONDS):
            peers = descriptions(self._session.folder, self._attempts)
            going = {part: facts.get("updated") for part, facts in peers.items() if not facts.get("ending")}
            going.pop(own, None)
            if not going and len(peers) >= size:
                return
            if going != last:
                last, heard_at = going, now
            time.sleep(_POLL_SECONDS / 2)

    def conclude(self) -> int | None:
        """The session is closed. Returns the exit status, if the answer calls for one."""
        self._closed.set()
        own = [part for attempt, _, part in parts_in(self._session.folder) if attempt in self._attempts]
        is_last = all((read_json(part / PROCESS) or {}).get("ending") for part in own)
        # Looked at second, since a halt is what makes the others write an ending early.
        if is_halted := self._is_halted():
            self._concluded.wait()
        self._released.set()
        # A rank that started late finishes a larger recording, and answers again.
        if is_last and not is_halted and _claim(self._over.with_name(f"{self._over.name}-{len(own)}")):
            return self._answer()
        return self._status

    def _listen(self) -> None:
        if self._session.is_launcher:
            self._sigterm.listen()

    def _announce_stop(self) -> None:
        _claim(self._stop)
        self._claim_halt()

    def _claim_halt(self) -> None:
        with self._claiming:
            # Where no mark can be left, as on a full disk, each rank answers for itself.
            self._gives_verdict |= _claim(self._halt) or not self._halt.exists()

    def _is_halted(self) -> bool:
        return self._gives_verdict or self._halt.exists()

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
        session.flush_final(Ending.STOPPED if self._stop.exists() else Ending.CUT_OFF)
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
            while not (self._over.exists() or self._pause()) and time.monotonic() < deadline:
                pass
            if session.writer.failure and session.has_harm and (read_json(self._over) or {}).get("status") != FAULT:
                self._status = self._answer()  # from what only its memory holds
        if self._stop.exists() or session.is_stopping:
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
            now, frame = time.monotonic(), sys._current_frames().get(session.thread.ident or 0)
            if (progress := (session.op_count, id(frame), frame and frame.f_lasti)) != last:
                last, still_since = progress, now
            del frame
            if now - still_since > patience or now - started > (
                _BUSY_SECONDS if self._stop.exists() else _FAILING_SECONDS
            ):
                return
            self._sigterm.listen_for(_POLL_SECONDS / 5)

    def _answer(self) -> int | None:
        if self._print_verdict is None:
            return None
        peers = descriptions(self._session.folder, self._attempts).values()
        return self._print_verdict(self._session.attempt, self._session.has_harm or any(map(met_harm, peers)))

    def _pause(self) -> bool:
        """Returns whether SIGTERM has come."""
        return self._sigterm.listen_for(_POLL_SECONDS)


def _claim(mark: Path) -> bool:
    try:
        mark.touch(mark_mode(mark), exist_ok=False)
    except OSError:
        return False
    return True
