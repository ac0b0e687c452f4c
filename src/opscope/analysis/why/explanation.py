"""What a mechanism has to say."""

from dataclasses import dataclass, field

from opscope.analysis.results import TrendPoint


@dataclass(frozen=True)
class Explanation:
    id: str
    text: str
    remedy: str | None = None
    details: list[str] = field(default_factory=list)
    trend: list[TrendPoint] = field(default_factory=list)
