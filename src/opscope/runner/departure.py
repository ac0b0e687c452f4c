"""Lets the ranks of a stopped job leave together, since a launcher kills them all as soon as one has exited.

Each rank keeps a mark that says whether it is still at work, as on a checkpoint, or blocked. Once none is at work,
those that have finished hang up, which wakes a peer that waits for them in a collective, so that it too cleans up.
"""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from opscope.capture.session import Session, warn
from opscope.recording.layout import mark_mode
from opscope.runner.aftermath import POLL_SECONDS, SILENT_SECONDS, Aftermath
from opscope.runner.sigterm import Sigterm

_WORKING, _BLOCKED = "working", "blocked"
_GONE_SECONDS = 30.0  # ranks that have not touched their marks for this long were killed
_GRACE_SECONDS = 2.0  # for a blocked rank to be woken by a peer's hanging up, and then by its own


class Departure:
    def __init__(self, session: Session, aftermath: Aftermath, sigterm: Sigterm) -> None:
        self._session, self._aftermath, self._sigterm = session, aftermath, sigterm
        self._mark: Path | None = None
        self._heard: tuple[float, float] = (0.0, 0.0)  # the latest touch of a peer's mark, and when it was noticed
        self._has_hung_up = self._has_spoken = False

    def announce(self, state: str | None = _WORKING) -> None:
        """The new mark comes before the old one goes."""
        old, self._mark = self._mark, self._path(state, str(self._session.rank)) if state else None
        with suppress(OSError):
            if self._mark:
                self._mark.touch(mark_mode(self._mark))
            if old and old != self._mark:
                old.unlink()

    def wait(self, has_finished: Callable[[], bool], status: int) -> None:
        """Returns when this rank has finished and may exit. One that stays blocked is ended here, with `status`."""
        aftermath, sigterm = self._aftermath, self._sigterm
        started = worked_at = time.monotonic()
        while True:
            is_finished = has_finished()
            is_blocked = not is_finished and aftermath.is_stuck()
            self.announce(None if is_finished else _BLOCKED if is_blocked else _WORKING)
            now, is_slow = time.monotonic(), time.monotonic() > started + SILENT_SECONDS
            if not (is_finished or is_blocked):
                worked_at = now
                if sigterm.count > 1:  # the first is the launcher's reflex
                    aftermath.leave(status)
                if is_slow:
                    aftermath.say_what_is_awaited()
            elif (working := self._peers(_WORKING)) and not sigterm.count:
                worked_at = now
                if is_slow and not self._has_spoken and is_finished:
                    self._has_spoken = True
                    warn(f"rank {self._session.rank}: waiting for rank {min(working)}, which is still at work.")
            elif is_finished:
                if sigterm.count or not self._peers(_BLOCKED):
                    return
                self._hang_up()
            elif now > worked_at + _GRACE_SECONDS and not aftermath.wake():
                if now > worked_at + 2 * _GRACE_SECONDS:
                    self.announce(None)
                    aftermath.leave(status)
                self._hang_up()
            sigterm.listen_for(POLL_SECONDS)

    def _peers(self, state: str) -> list[int]:
        touched = {}
        for mark in self._session.folder.glob(self._path(state, "[0-9]*").name):
            with suppress(OSError, ValueError):
                touched[int(mark.name.rpartition("-")[2])] = mark.stat().st_mtime
        touched.pop(self._session.rank, None)
        if (latest := max(touched.values(), default=0.0)) > self._heard[0]:
            self._heard = latest, time.monotonic()
        return list(touched) if time.monotonic() < self._heard[1] + _GONE_SECONDS else []

    def _path(self, state: str, rank: str) -> Path:
        return self._session.folder / f".attempt-{self._session.attempt}.{state}-{rank}"

    def _hang_up(self) -> None:
        """Ends its network connections, as exiting would. No backend has a call that does so."""
        if self._has_hung_up:
            return
        self._has_hung_up = True
        inherited = _open_files(os.getppid()).values()
        for descriptor, file in _open_files(os.getpid()).items():
            if descriptor > 2 and file.startswith("socket:") and file not in inherited:
                with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                    if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getpeername():
                        connection.shutdown(socket.SHUT_RDWR)


def _open_files(pid: int) -> dict[int, str]:
    """Empty, except on Linux."""
    files = {}
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            files[int(link.name)] = os.readlink(link)
    return files
