"""Whether this thread is within `opscope.allow()`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Allowance(threading.local):
    depth = 0

    @contextmanager
    def extended(self, is_allowed: bool) -> Iterator[None]:
        """For the replay of an op that may have been traced within `opscope.allow()`."""
        self.depth += is_allowed
        try:
            yield
        finally:
            self.depth -= is_allowed


allowance = _Allowance()
