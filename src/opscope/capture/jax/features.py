"""Hooks that a release of JAX may lack. Each costs a gap, but only in a program that comes to need it."""

import enum
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from opscope.capture.failures import pass_on_signal
from opscope.capture.session import Session


class Need(enum.Enum):
    GRADIENT = enum.auto()
    NON_FINITE_VALUE = enum.auto()


class Features:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._missing: defaultdict[Need, list[tuple[str, bool, str]]] = defaultdict(list)

    @contextmanager
    def hooking(self, what: str, need: Need, *, hides_harm: bool) -> Iterator[None]:
        try:
            yield
        except (AttributeError, KeyError) as error:
            pass_on_signal(error)
            reason = f"it has no rule for {error}" if isinstance(error, KeyError) else str(error)
            self._missing[need].append((what, hides_harm, reason))

    def met(self, need: Need) -> None:
        for what, hides_harm, reason in self._missing.pop(need, ()) if self._missing else ():
            with self._session.feature("jax", what, hides_harm=hides_harm):
                raise AttributeError(reason)
