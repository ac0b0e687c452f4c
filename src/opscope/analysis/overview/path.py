"""The nodes of the path from origin to harm, each with what was measured there."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from opscope.analysis.catalog import MissingRow, among
from opscope.analysis.inspection.events import health_of
from opscope.analysis.inspection.index import Index
from opscope.analysis.overview.allowance import Allowance
from opscope.analysis.overview.results import Role, Stop
from opscope.analysis.overview.stacks import StackTable
from opscope.analysis.results import PathSite
from opscope.recording.reader import Row
from opscope.recording.records import Site
from opscope.recording.vocabulary import Kind

_MOST_INPUTS, _MOST_VIEWS = 4, 8
_LONGEST_WHOLE, _STOPS_OF_A_CUT_PATH = 48, 24  # the middle of a longer one is layer after layer of the same


def path_stops(
    index: Index, path: Sequence[Site], origin: Site | None, stacks: StackTable, allowance: Allowance
) -> list[Stop]:
    """What the origin read, and then the path. A long path keeps its ends, and the ops at which the value changed."""
    by_interest = sorted(range(len(path)), key=lambda at: 0.5 if _note(path[at]) else min(at, len(path) - 1 - at))
    most = _LONGEST_WHOLE if len(path) <= _LONGEST_WHOLE else _STOPS_OF_A_CUT_PATH
    kept = sorted(allowance.first(by_interest, most, "ops in the middle of the path"))
    flows = _flows(index, path)
    inputs = _inputs(index, origin, flows[0]) if origin and path else []
    stops = [_stop(index, site, "input", None, stacks) for site in inputs]
    for at in kept:
        role: Role = "origin" if origin and at == 0 else "harm" if at == len(path) - 1 else "between"
        stop = _stop(index, path[at], role, flows[at], stacks)
        stops.append(replace(stop, after_break=True) if at and at - 1 not in kept else stop)
    return stops


def _note(site: Site) -> str | None:
    return site.note if isinstance(site, PathSite) else None


def _inputs(index: Index, origin: Site, flow: Row | None) -> list[Site]:
    """A view says little, and has no range, so the op that it is a view of stands for it."""
    process = index.of(origin.attempt, origin.rank)
    found: dict[int, Site] = {}
    for seq in ((process.event(origin.seq) or {}).get("inputs") or [])[:_MOST_INPUTS]:
        with suppress(MissingRow):
            event = process.row("events", seq)
            for _ in range(_MOST_VIEWS):
                is_view = process.row("sites", event["site"])["kind"] == Kind.VIEW and len(event["inputs"] or ()) == 1
                event = (is_view and process.event(event["inputs"][0])) or event
            if not _is_other_iteration(event, flow):
                found[event["seq"]] = process.site(event)
    return list(found.values())


def _flows(index: Index, path: Sequence[Site]) -> list[Row | None]:
    """The row of the flows table behind each site. In a compiled loop one event has a row for each iteration."""
    by_event: dict[tuple[int, int, int], list[Row]] = {}
    for key in {(site.attempt, site.rank) for site in path}:
        seqs = among("seq", (site.seq for site in path if (site.attempt, site.rank) == key))
        for row in index.of(*key).select("flows", f"{seqs} ORDER BY id"):
            by_event.setdefault((*key, row["seq"]), []).append(row)
    found: list[Row | None] = []
    later: Row | None = None
    for site in reversed(path):
        rows = by_event.get((site.attempt, site.rank, site.seq), [])
        later = next((row for row in rows if later and row["id"] == later["parent"]), rows[0] if rows else None)
        found.append(later)
    return found[::-1]


def _is_other_iteration(event: Row, flow: Row | None) -> bool:
    """An event in a compiled loop describes its first bad iteration, which need not be the one on the path."""
    return flow is not None and flow["iteration"] is not None and event["iteration"] not in (None, flow["iteration"])


def _stop(index: Index, site: Site, role: Role, flow: Row | None, stacks: StackTable) -> Stop:
    """The history of a flow outlives its event."""
    process = index.of(site.attempt, site.rank)
    event = process.event(site.seq)
    row = flow if event is None or _is_other_iteration(event, flow) else event
    links = (site.forward_op, site.note, site.after_break) if isinstance(site, PathSite) else (None, None, False)
    stop = Stop(Site(**{name: getattr(site, name) for name in Site.__dataclass_fields__}), role, *links)
    if row is None:
        return stop
    with suppress(MissingRow):
        known = process.row("sites", row["site"])
        stop = replace(stop, stack=stacks.number(process, known["stack"]), inside=process.called_frame(row["site"]))
        if known["slot"] is not None:
            stop = replace(stop, dtype=known["dtype"], shape=event["shape"] if event else None)
            stop = replace(stop, health=health_of({"finite": False} | row), min=row.get("min"), max=row.get("max"))
            stop = replace(stop, bad=(row["nan"], row["pos_inf"], row["neg_inf"]))
    return stop
