"""What is known about the values of one tensor."""

from typing import NamedTuple


class Summary(NamedTuple):
    """Counts of non-finite elements, and the range of the finite ones. None means not measured."""

    nan: int | None = None
    pos_inf: int | None = None
    neg_inf: int | None = None
    min: float | None = None
    max: float | None = None

    @property
    def bad(self) -> int:
        return (self.nan or 0) + (self.pos_inf or 0) + (self.neg_inf or 0)


UNMEASURED = Summary()
FINITE = Summary(0, 0, 0)
