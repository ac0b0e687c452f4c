"""Wakes a program that opscope has stopped, but that waits for something that will now never come."""

import _thread
import signal
import threading
import time
from collections.abc import Callable

_PATIENCE_SECONDS = 3


def interrupt_if_still(is_stuck: Callable[[], bool]) -> None:
    """Send the main thread a Ctrl-C if `is_stuck` holds in a few seconds. Only a real signal ends a wait on a lock."""

    def watch() -> None:
        time.sleep(_PATIENCE_SECONDS)
        if is_stuck() and (main := threading.main_thread().ident) is not None:
            signal.pthread_kill(main, signal.SIGINT)

    if hasattr(signal, "pthread_kill"):
        _thread.start_new_thread(watch, ())
