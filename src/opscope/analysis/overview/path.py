"""The nodes of the path from origin to harm, each with what was measured there."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from opscope.analysis.catalog import MissingRow, among
from opscope.analysis.inspection.events import load_events
from opscope.analysis.inspection.index import Index, Process
from opscope.analysis.overview.allowance import Allowance
from opscope.analysis.overview.results import Role, Stop
from opscope.analysis.overview.stacks import StackTable
from opscope.analysis.results import PathSite
from opscope.recording.records import Site
from opscope.recording.vocabulary import Kind

_MOST_INPUTS, _MOST_VIEWS = 4, 8
_MOST_STOPS = 48


def path_stops(
    index: Index, path: Sequence[Site], origin: Site | None, stacks: StackTable, allowance: Allowance
) -> list[Stop]:
    """What the origin read, and then the path. A long path keeps its ends, and the ops at which the value changed."""
    by_interest = sorted(range(len(path)), key=lambda at: 0.5 if _note(path[at]) else min(at, len(path) - 1 - at))
    kept = sorted(allowance.first(by_interest, _MOST_STOPS, "ops in the middle of the path"))
    stops = [_stop(index, site, "input", stacks) for site in _inputs(index, origin)] if origin else []
    for at in kept:
        role: Role = "origin" if origin and at == 0 else "harm" if at == len(path) - 1 else "between"
        stop = _stop(index, path[at], role, stacks)
        stops.append(replace(stop, after_break=True) if at and at - 1 not in kept else stop)
    return stops


def _note(site: Site) -> str | None:
    return site.note if isinstance(site, PathSite) else None


def _inputs(index: Index, origin: Site) -> list[Site]:
    """A view says little, and has no range, so the op that it is a view of stands for it."""
    process = index.of(origin.attempt, origin.rank)
    found: dict[int, Site] = {}
    for seq in ((process.event(origin.seq) or {}).get("inputs") or [])[:_MOST_INPUTS]:
        with suppress(MissingRow):
            event = process.row("events", seq)
            for _ in range(_MOST_VIEWS):
                is_view = process.row("sites", event["site"])["kind"] == Kind.VIEW and len(event["inputs"] or ()) == 1
                event = (is_view and process.event(event["inputs"][0])) or event
            found[event["seq"]] = process.site(event)
    return list(found.values())


def _stop(index: Index, site: Site, role: Role, stacks: StackTable) -> Stop:
    process = index.of(site.attempt, site.rank)
    links = (site.forward_op, site.note, site.after_break) if isinstance(site, PathSite) else (None, None, False)
    bare = Site(**{name: getattr(site, name) for name in Site.__dataclass_fields__})
    stop = Stop(bare, role, *links, None, None, None, (None, None, None), None, None, _stack(process, site, stacks))
    if (event := load_events(process, [site.seq]).get(site.seq)) is None:
        return stop
    bad = event.nan, event.pos_inf, event.neg_inf
    return replace(
        stop, dtype=event.dtype, shape=event.shape, health=event.health, bad=bad, min=event.min, max=event.max
    )


def _stack(process: Process, site: Site, stacks: StackTable) -> int | None:
    """The history of a flow outlives its event."""
    event = process.event(site.seq)
    for row in [event] if event else process.select("flows", among("seq", [site.seq])):
        with suppress(MissingRow):
            return stacks.number(process, process.row("sites", row["site"])["stack"])
    return None
