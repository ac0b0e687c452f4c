"""Walks back from harm along the flows of the offending elements, and decides which op is to blame."""

import itertools
from dataclasses import dataclass

from opscope.analysis.catalog import Catalog
from opscope.analysis.why.crossings import cross
from opscope.recording.reader import Row
from opscope.recording.vocabulary import DELIBERATE, Cause, Harm, Kind

_MOST_CROSSINGS = 200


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

    @property
    def has_crossed(self) -> bool:
        """Whether it came through an exchange between processes."""
        return any(map(is_arrival, self.history))


def is_arrival(flow: Row) -> bool:
    return flow["channel"] is not None


def local_history(catalog: Catalog, end: int) -> list[Row]:
    """The flows of one process that lead to the flow `end`, oldest first."""
    catalog.load("flows", (row["id"] for row in catalog.select("flows", columns="id")))
    history = [catalog.row("flows", end)]
    while (parent := history[-1]["parent"]) is not None and parent < history[-1]["id"]:
        history.append(catalog.row("flows", parent))
    return history[::-1]


def _whole_history(catalog: Catalog, end: int) -> list[Row]:
    """Across processes. A `received` birth whose sender is found is a birth no more, unless it made Inf a NaN."""
    history = local_history(catalog, end)
    for _ in range(_MOST_CROSSINGS):
        if (arrival := history[0])["cause"] != Cause.RECEIVED:
            return history
        sent, doubt = cross(catalog.of(arrival), arrival)
        if sent is None:
            return [arrival | {"doubt": doubt or arrival["doubt"]}, *history[1:]]
        cause = Cause.CONVERTED if arrival["nan"] and sent["nan"] == 0 else None
        history = [*local_history(catalog.of(sent), sent["flow"]), arrival | {"cause": cause}, *history[1:]]
    return [history[0] | {"doubt": f"it crossed between processes more than {_MOST_CROSSINGS} times"}, *history[1:]]


def find_origin(catalog: Catalog, harm: Row) -> Origin:
    history = _whole_history(catalog, harm["flow"])
    for own, flows in itertools.groupby(history, catalog.of):
        own.load_sites(flow["site"] for flow in flows)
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
    # For data, capture has judged the very elements that were first used, unless that was in another process.
    arrivals = [flow for flow in history[: births[1][0] + 1 if len(births) > 1 else None] if is_arrival(flow)]
    is_judged = cause == Cause.DATA and len(births) > 1 and births[1][1] != Cause.REDUCED and not arrivals
    was_harmless = any(flow["masked_by"] is not None or flow["absorbed_by"] is not None for flow in (root, *arrivals))
    if births[1][1] != Cause.USED if is_judged else was_harmless:
        return False
    # Only -inf, taken straight to a softmax, is a mask that was built outside the framework.
    turn = catalog.site_row(history[births[1][0]])["kind"] if len(births) > 1 else None
    is_mask = not root["nan"] and not root["pos_inf"] and turn in (Kind.SOFTMAX, Kind.ATTENTION, Kind.LOGSUMEXP)
    return not is_mask
