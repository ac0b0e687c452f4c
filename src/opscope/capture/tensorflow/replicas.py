"""A `tf.distribute` strategy runs each replica in a thread of its own, and what they do together in the caller's.

Each of them then works for a thread that waits, so its stack is grafted onto that one's.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.context import Context

Function = Callable[..., Any]


class Replicas:
    def __init__(self, context: Context) -> None:
        self._session, self._locator, self._thread = context.session, context.locator, context.locator.thread

    def install(self, undo: ExitStack) -> None:
        private.hook(undo, private.START_REPLICA, self._start)
        private.hook(undo, private.MERGE_REPLICAS, self._merge)

    def _start(self, start: Function, replica: Any) -> None:
        thread, run = self._thread, replica.run
        with self._session.bookkeeping("a replica"):
            number, count = private.replica_number(replica)
            waiting, module, is_hidden = self._locator.here(), thread.module, thread.is_hidden

            def run_grafted() -> None:
                thread.waiting, thread.module, thread.is_hidden = waiting, module, is_hidden
                thread.replica, thread.is_replica = number if count > 1 else None, True
                del replica.run  # a cycle, which would keep the replica's tensors alive
                run()

            replica.run = run_grafted
            if not number:
                self._session.steps.acts_for[replica] = threading.current_thread()
        start(replica)

    def _merge(self, merge: Function, runtime: Any, function: Function, /, *args: Any) -> Any:
        thread, waiting = self._thread, None
        with self._session.bookkeeping("a replica"):
            waiting = self._locator.here()

        def run_grafted(*args: Any, **kwargs: Any) -> Any:
            before, thread.waiting = thread.waiting, waiting
            try:
                return function(*args, **kwargs)
            finally:
                thread.waiting = before

        return merge(runtime, run_grafted, *args)
