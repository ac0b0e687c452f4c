"""Limits the replays for a line whose non-finite values have been harmless, or already reported, each time so far."""

from collections import Counter
from collections.abc import Hashable

from opscope.capture.session import Session
from opscope.recording.vocabulary import GapId

_MOST_REPLAYS = 4


class Patience:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._replays: Counter[Hashable] = Counter()
        self._spent: list[Hashable] = []  # in this check

    def check_begins(self) -> None:
        self._spent = []

    def spend(self, key: Hashable) -> bool:
        """Whether there is a replay left for it."""
        self._replays[key] += 1
        self._spent.append(key)
        if self._replays[key] <= _MOST_REPLAYS:
            return True
        text = f"guard mode replays at most {_MOST_REPLAYS} times for a non-finite value at one line"
        self._session.gap(
            GapId.REPLAY_LIMIT, f"{text}, and takes later ones there to be of the same kind", hides_harm=False
        )
        return False

    def refund(self) -> None:
        """This check's replay does not count."""
        self._replays.subtract(self._spent)
