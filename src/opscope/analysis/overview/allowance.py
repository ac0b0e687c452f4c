"""How much an overview may hold, and what it had to leave out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

Item = TypeVar("Item")


@dataclass
class Allowance:
    """`share` scales every limit, for the rare recording whose report would still be too large."""

    share: float = 1.0
    left_out: list[str] = field(default_factory=list)

    def of(self, most: int) -> int:
        return max(round(most * self.share), 2)

    def first(self, items: Sequence[Item], most: int, what: str) -> list[Item]:
        """The items that fit. `what` follows the count of the others, as in `12 of 40 modules`."""
        kept = list(items[: self.of(most)])
        if len(kept) < len(items):
            self.left_out.append(f"{len(items) - len(kept):,} of {len(items):,} {what}")
        return kept
