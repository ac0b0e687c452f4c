"""Walks back from harm along the flows of the offending elements, and decides which op is to blame."""

from dataclasses import dataclass

from opscope.analysis.catalog import Catalog
from opscope.recording.reader import Row
from opscope.recording.vocabulary import DELIBERATE, Cause, Harm, Kind


@dataclass(frozen=True)
class Origin:
    """`history` runs from the first non-finite value to the harm, and `history[at]` is the one to blame.

    `cause` is None where a deliberate value did harm unchanged. `at` is then that value's last op, or is past the end
    of `history` if the harm itself is the first op to make something of it.
    """

    history: list[Row]
    at: int
    cause: Cause | None

    @property
    def root(self) -> Row:
        return self.history[0]


def find_origin(catalog: Catalog, harm: Row) -> Origin:
    catalog.load("flows", (row["id"] for row in catalog.select("flows", columns="id")))
    history = [catalog.row("flows", harm["flow"])]
    while (parent := history[-1]["parent"]) is not None and parent < history[-1]["id"]:
        history.append(catalog.row("flows", parent))
    history.reverse()
    catalog.load_sites(flow["site"] for flow in history)
    births = [(at, Cause(flow["cause"])) for at, flow in enumerate(history) if flow["cause"] in tuple(Cause)]
    if not births or births[0][0] != 0:
        return Origin(history, 0, Cause.OUTSIDE)
    if _blames_root(catalog, history, births, harm):
        return Origin(history, *births[0])

    at, cause = births[-1]
    reduced = [birth for birth in births if birth[1] == Cause.REDUCED]
    if reduced and cause in (Cause.REDUCED, Cause.SPREAD) and harm["kind"] != Harm.CHOICE:
        return Origin(history, *reduced[0])
    if cause in DELIBERATE:
        return Origin(history, len(history) - (harm["kind"] != Harm.CHOICE), None)
    return Origin(history, at, cause)


def _blames_root(catalog: Catalog, history: list[Row], births: list[tuple[int, Cause]], harm: Row) -> bool:
    """Whether the first non-finite value was itself unintended."""
    root, cause = history[0], births[0][1]
    if cause not in (Cause.DATA, Cause.EARLIER):
        return cause not in (Cause.LITERAL, Cause.ALLOWED)
    if harm["kind"] == Harm.ERROR and len(births) == 1:
        return True  # the program's own check refused the data
    # For data, capture has judged the very elements that were first used.
    is_judged = cause == Cause.DATA and len(births) > 1 and births[1][1] != Cause.REDUCED
    was_harmless = root["masked_by"] is not None or root["absorbed_by"] is not None
    if births[1][1] != Cause.USED if is_judged else was_harmless:
        return False
    # Only -inf, taken straight to a softmax, is a mask that was built outside the framework.
    turn = catalog.row("sites", history[births[1][0]]["site"])["kind"] if len(births) > 1 else None
    is_mask = not root["nan"] and not root["pos_inf"] and turn in (Kind.SOFTMAX, Kind.ATTENTION, Kind.LOGSUMEXP)
    return not is_mask
