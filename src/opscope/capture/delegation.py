"""A framework may do a thread's work on threads of its own, its *delegates*. They get that thread's local state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Delegation:
    """The state is written into each delegate's own, so that to read it costs no more than in any other thread."""

    def __init__(self) -> None:
        self.delegates: dict[int, list[dict[str, Any]]] = {}  # by thread, its side of each shared local
        self._shared: list[tuple[threading.local, tuple[str, ...]]] = []
        self._lent: list[dict[str, Any]] = []
        self._lending = threading.Lock()

    def share(self, local: threading.local, *names: str) -> None:
        """Its class must have a default for each of these."""
        self._shared.append((local, names))

    def join(self) -> None:
        """This thread is a delegate, and is already at work."""
        own = self.delegates[threading.get_ident()] = [vars(local) for local, _ in self._shared]
        for state, lent in zip(own, self._lent, strict=False):
            state.update(lent | state)

    @contextmanager
    def lent(self, **more: Any) -> Iterator[None]:
        """For as long as this thread waits. `more` goes into the first local. Of several threads, the first lends."""
        if not self._lending.acquire(blocking=False):
            yield
            return
        try:
            self._lent = [{name: getattr(local, name) for name in names} for local, names in self._shared]
            self._lent[0] |= more
            for own in list(self.delegates.values()):
                for state, lent in zip(own, self._lent, strict=True):
                    state.update(lent)
            yield
        finally:
            for own in list(self.delegates.values()):
                for state, lent in zip(own, self._lent, strict=False):
                    for name in lent:
                        state.pop(name, None)
            self._lent = []
            self._lending.release()
