"""Lets a thread hear SIGTERM, which a launcher sends to the other ranks when one has died.

A handler in Python would never run while the program is blocked in a collective, and the program could see it.
faulthandler's is in C, writes to a pipe, and gives way to any handler that the program sets.
"""

import faulthandler
import functools
import os
import select
import signal
import time


class Sigterm:
    def __init__(self) -> None:
        self.count = 0
        self._pipe: tuple[int, int] | None = None

    def listen(self) -> None:
        """Unless the program deals with it."""
        if hasattr(faulthandler, "register") and _is_default():
            _forget_in_forks()
            self._pipe = self._pipe or os.pipe()
            faulthandler.unregister(signal.SIGTERM)
            faulthandler.register(signal.SIGTERM, self._pipe[1], all_threads=False)

    def listen_for(self, seconds: float) -> bool:
        """Returns whether it has come, now or before."""
        if self._pipe is None:
            time.sleep(seconds)
        elif select.select(self._pipe[:1], [], [], seconds)[0]:
            # faulthandler writes a stack each time, in many pieces, under one heading.
            self.count += os.read(self._pipe[0], 2**16).count(b"(most recent call first)") or not self.count
        return bool(self.count)

    def pass_on(self) -> None:
        """Stop listening, and end the process if it has come."""
        if self._pipe is not None:
            _forget()
            if self.listen_for(0):
                os.kill(os.getpid(), signal.SIGTERM)


def _is_default() -> bool:
    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def _forget() -> None:
    if _is_default():
        faulthandler.unregister(signal.SIGTERM)


@functools.cache
def _forget_in_forks() -> None:
    os.register_at_fork(after_in_child=_forget)
