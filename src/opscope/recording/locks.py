"""A lock for the program's own threads, where a signal's handler may raise at any moment."""

import _thread
import sys

if sys.version_info[:2] == (3, 14):

    class RLock(_thread.RLock):  # type: ignore[misc]
        """This Python runs handlers between an `__enter__` in C and its block, which would leave the lock held."""

        def __enter__(self) -> bool:
            held = self._recursion_count()
            try:
                return self.acquire()
            except BaseException:
                if self._recursion_count() > held:
                    self.release()
                raise

else:
    RLock = _thread.RLock
