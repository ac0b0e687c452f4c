"""Sees a stopped program to its end: says what is being waited for, and ends a wait that never would end."""

import _thread
import atexit
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from os import _exit  # the real one: a child's first ends its recording
from typing import NoReturn

from opscope.capture.session import Session, warn
from opscope.recording.vocabulary import Ending
from opscope.runner.standstill import Standstill

POLL_SECONDS = 0.25
SILENT_SECONDS = 3.0
_REMINDER_SECONDS = 300.0
_MOST_MOVES_TOLD = 4


class Aftermath:
    def __init__(self, session: Session) -> None:
        self._session, self._standstill = session, Standstill(session)
        self._seen: dict[str, str] = {}
        self._said = [self._seen]
        self._looked_at = self._remind_at = -SILENT_SECONDS

    def watch(self, answer: Callable[[], int]) -> None:
        """For a process that is no rank. If the end is slow, `answer` is given before it, and returns the status."""
        session = self._session

        def run() -> None:
            time.sleep(SILENT_SECONDS)
            status = answer() if session.is_open else 0
            while session.is_open:
                if self.is_stuck() and not self.wake() and session.is_launcher:
                    self.leave(status)
                self.say_what_is_awaited()
                time.sleep(POLL_SECONDS)

        _thread.start_new_thread(run, ())

    def is_stuck(self) -> bool:
        return self._standstill.look()

    def say_what_is_awaited(self) -> None:
        """Again if it has moved on and stays there, and else only now and then."""
        now = time.monotonic()
        if now < self._looked_at + SILENT_SECONDS:
            return
        threads, before = self._standstill.thread_lines(), self._seen
        self._looked_at, self._seen = now, threads
        has_moved = threads == before != self._said[-1] and len(self._said) <= _MOST_MOVES_TOLD
        if threads and (has_moved or now > self._remind_at):
            self._said.append(threads)
            self._remind_at = now + _REMINDER_SECONDS
            warn(f"{self._whose}waiting for {_listed(threads)} to end. Ctrl-C gives that up.")

    def wake(self) -> bool:
        """Ends the program's wait on a lock, which only a real signal can do. False if that cannot be done."""
        main = threading.main_thread()
        is_heard = hasattr(signal, "pthread_kill") and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not (self._session.thread is main and is_heard and self._standstill.program_waits_on_a_lock):
            return False
        self._give_up()
        self._standstill.begin_again()
        signal.pthread_kill(main.ident or 0, signal.SIGINT)
        return True

    def leave(self, status: int) -> NoReturn:
        self._give_up()
        self._session.flush_final(Ending.STOPPED)
        _flush_streams()
        _exit(status)

    def _give_up(self) -> None:
        if threads := self._standstill.thread_lines():
            warn(f"{self._whose}gave up on {_listed(threads)}, blocked on something that has ended.")

    @property
    def _whose(self) -> str:
        return f"rank {self._session.rank}: " if self._session.is_rank else ""


def _listed(threads: dict[str, str]) -> str:
    return " and ".join(f"{name} at {line}" for name, line in threads.items())


def wind_down(*, was_stopped: bool, has_exit_handlers: bool = True) -> None:
    """The program's threads and exit handlers are part of it, and Python would run them only after our answer."""
    if was_stopped and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)
    _join_threads()
    if has_exit_handlers:
        atexit._run_exitfuncs()
    _flush_streams()


def _join_threads() -> None:
    """Until Ctrl-C, which Python since 3.13 does not raise from there but reports with a traceback."""
    report = sys.unraisablehook
    sys.unraisablehook = quiet = lambda failure: None if failure.exc_type is KeyboardInterrupt else report(failure)
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except KeyboardInterrupt:
        threading._shutdown = lambda: None  # type: ignore[attr-defined]  # or Python would wait again as it exits
    finally:
        if sys.unraisablehook is quiet:
            sys.unraisablehook = report


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
