"""A non-finite event's place in the history of its elements, and what a deliberate value becomes in each op."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opscope.formats.structure import Site
from opscope.formats.tfdbg import abilities
from opscope.formats.tfdbg.measures import Measure
from opscope.recording.vocabulary import ELEMENTWISE, Cause, Kind, Phase


@dataclass(eq=False, slots=True)
class Flow:
    """`doubt` says why the origin cannot be told from here on, and `caveat` what was assumed of a birth.

    `is_absorbed` and `is_tested` are set on a birth once the program has made its value finite, or has checked for it.
    """

    seq: int
    site: Site
    measure: Measure
    parent: "Flow | None" = None
    cause: Cause | None = None
    inferred: bool = False
    doubt: str | None = None
    caveat: str | None = None
    others: Sequence["Flow"] = ()
    birth: "Flow" = field(init=False)
    is_deliberate: bool = field(init=False)
    is_idle_data: bool = field(init=False)
    is_absorbed: bool = False
    is_tested: bool = False

    def __post_init__(self) -> None:
        parent = None if self.cause else self.parent
        self.birth = parent.birth if parent else self
        self.is_deliberate = self.birth.cause == Cause.LITERAL
        # Missing data that has only been moved about.
        self.is_idle_data = self.cause == Cause.DATA or bool(
            parent
            and parent.is_idle_data
            and (self.site.node.kind == Kind.CAST or not abilities.computes(self.site.node))
        )

    @property
    def is_harmless(self) -> bool:
        return self.is_deliberate or self.is_idle_data


def turn(site: Site, measure: Measure, source: Measure, phase: Phase) -> Cause | None:
    """What an op makes of a deliberate value, if it does more than carry it. OUTSIDE means no telling."""
    node = site.node
    if not abilities.computes(node):
        return None
    if phase == Phase.BACKWARD:
        return Cause.GRADIENT
    if (measure.nan and not source.nan) or node.op == "Softmax":
        return Cause.CONVERTED
    if node.kind in abilities.MIXING:
        return Cause.SPREAD
    if measure.nan is None:
        return None if node.kind in (Kind.ADD, Kind.CAST) else Cause.OUTSIDE
    if source.nan and source.elements == 1 and node.kind in ELEMENTWISE - {Kind.CAST}:
        return Cause.SCALAR
    has_grown = abilities.bad_count(measure) > abilities.bad_count(source)
    return Cause.SPREAD if has_grown and node.kind not in ELEMENTWISE else None
