"""What a mechanism has to say."""

from dataclasses import dataclass, field

from opscope.analysis.results import TrendPoint
from opscope.analysis.why.causes.leads import Clues


@dataclass(frozen=True)
class Explanation:
    id: str
    text: str
    remedy: str | None = None
    details: list[str] = field(default_factory=list)
    trend: list[TrendPoint] = field(default_factory=list)
    clues: Clues = field(default_factory=list)  # where to look for the causes
