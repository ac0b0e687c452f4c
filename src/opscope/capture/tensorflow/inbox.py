"""Work that TensorFlow's own threads hand in.

Such a thread must not wait for the session's lock without end: its holder may be destroying an iterator, which waits
for that very thread. So the work is queued, and done in order by whoever next has the lock.
"""

from collections import deque
from collections.abc import Callable

from opscope.capture.session import Session

_PATIENCE_SECONDS = 1


class Inbox:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._waiting: deque[Callable[[], None]] = deque()
        self._is_emptying = False

    def post(self, work: Callable[[], None]) -> None:
        self._waiting.append(work)
        if self._session.lock.acquire(timeout=_PATIENCE_SECONDS):
            try:
                self.empty()
            finally:
                self._session.lock.release()

    def empty(self) -> None:
        """Callers hold the session's lock."""
        if self._is_emptying:
            return
        self._is_emptying = True
        try:
            while self._waiting and self._session.is_open:
                with self._session.bookkeeping("a loop or a tf.data function"):
                    self._waiting.popleft()()
        finally:
            self._is_emptying = False
