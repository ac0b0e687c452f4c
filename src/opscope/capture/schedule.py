"""When the checks take a close look at something that repeats: often at first, and then ever more rarely."""

_FIRST_RUNS = 5
_GROWTH = 1.25  # so the looks fall on no fixed period of the program's
_LONGEST_WAIT = 257


class Schedule:
    def __init__(self, first_runs: int = _FIRST_RUNS) -> None:
        self._first_runs, self._runs, self._next = first_runs, 0, 0

    def skips(self) -> bool:
        """Counts one run, unless it is due."""
        is_early = self._runs < self._next
        self._runs += is_early
        return is_early

    def is_due(self) -> bool:
        """Counts one run."""
        if self.skips():
            return False
        run, self._runs = self._runs, self._runs + 1
        wait = 1 if run < self._first_runs else round(run * (_GROWTH - 1)) + 1
        self._next = run + min(wait, _LONGEST_WAIT)
        return True
