"""What differs at one place of a port."""

from dataclasses import dataclass, field

from opscope.analysis.diff.causes import is_incidental
from opscope.analysis.diff.events import Events
from opscope.analysis.diff.results import Cause, Change
from opscope.analysis.wording import attribute

_MOST_ARGUMENTS = 8


@dataclass(frozen=True)
class Reason:
    """`a` and `b` are the ops to show. The run that `lacks` the op goes on with its own. `results` are compared.

    If they `may_be_unlike`, each is some stage of a longer computation, and the same one only if they are near.
    """

    cause: Cause
    a: int
    b: int
    explanation: str
    results: tuple[int, int]
    details: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    lacks: str | None = None
    may_be_unlike: bool = False


def arguments(events: Events, a: int, b: int) -> list[str]:
    """Those of each op, in its own framework's words."""
    found = []
    for run, op in (("A", a), ("B", b)):
        given = [(name, value) for name, value in events.attributes(op).items() if not is_incidental(name)]
        if words := [f"{name} = {attribute(name, value)}" for name, value in given[:_MOST_ARGUMENTS]]:
            found.append(f"In {run}, {events.facts(op).op} has {', '.join(words)}.")
    return found


def only_one_runs(run: str, names: str, a: int, b: int, results: tuple[int, int], details: list[str]) -> Reason:
    lacks = "B" if run == "A" else "A"
    return Reason(Cause.EXTRA_OP, a, b, f"Only {run} runs {names} here.", results, details, lacks=lacks)
