"""Decides which event a name means: that of the step asked for, else of the fault's step, else the last."""

import itertools
from collections.abc import Iterator

from opscope.analysis.catalog import among
from opscope.analysis.inspection.events import load_events, select_events
from opscope.analysis.inspection.index import NODE, Index, Process
from opscope.analysis.inspection.results import Event, Feed
from opscope.recording.errors import OpscopeError
from opscope.recording.phrases import suggestion
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Phase

_MOST_LISTED = 4


def by_seq(index: Index, seq: int, rank: int | None, attempt: int | None) -> Event:
    for process in index.processes(rank, attempt)[:1]:
        if event := load_events(process, [seq]).get(seq):
            return event
    raise OpscopeError(f"the recording has no event {seq}")


def by_name(
    index: Index, name: str, step: int | None, rank: int | None, attempt: int | None, number: int | None
) -> Event:
    """The name of an op stands for its first output."""
    named = ((process, sites) for process in index.processes(rank, attempt) if (sites := sites_named(process, name)))
    if (first := next(named, None)) is None:
        raise OpscopeError(f"no tensor or op is named {name!r}; {suggestion(name, index.names(), 'lt lists them')}")
    likely = [site.step for site in index.fault] if step is None else [step]
    for process, sites in itertools.chain([first], named):
        own = among("site", (site["id"] for site in sites if site["slot"] == sites[0]["slot"]))
        for candidate in _steps_to_try(process, own, likely, or_last=step is None):
            if runs := process.select("events", f"{own} AND step = {candidate} ORDER BY seq", columns="seq, finite"):
                seq = _choose_run(index, process, runs, number, f"{name} ran at step {candidate}")
                return by_seq(index, seq, process.part.rank, process.part.attempt)
    process, sites = first
    if unrun := _never_run(process, name, sites):
        return unrun
    own = among("site", (site["id"] for site in sites))
    (span,) = process.select("events", own, columns="min(step) AS first, max(step) AS last")
    if span["last"] is None:
        raise OpscopeError(f"{name} ran, but the recording no longer holds its events (ri lists the gaps)")
    steps = f"step {span['last']}" if span["first"] == span["last"] else f"steps {span['first']} to {span['last']}"
    raise OpscopeError(f"{name} is not recorded at step {step}; it is in {steps}")


def sites_named(process: Process, name: str) -> list[Row]:
    """The sites of a tensor, or of all the outputs of an op, by slot."""
    name = name.encode(errors="backslashreplace").decode()
    sites = process.select(
        "sites", f"(name = $1 OR {NODE} = $1) ORDER BY name != $1, slot, id", name, columns="id, slot"
    )
    if sites or not process.part.is_foreign or "@" not in name:
        return sites
    # A node's name is unique only within its graph, so a dump or a model also takes NODE@FUNCTION.
    name, _, graph = name.rpartition("@")
    return [site for site in sites_named(process, name) if process.outline.graph_name(site["id"]) == graph]


def _never_run(process: Process, name: str, sites: list[Row]) -> Event | None:
    """The op of a dump or a model that has no recorded run."""
    if not process.part.is_foreign:
        return None
    outline, keys = process.outline, [site["id"] for site in sites if site["slot"] == sites[0]["slot"]]
    if any(outline.seq_of(key) >= 0 for key in keys):
        return None
    by_graph = {outline.graph_name(key) or "": key for key in keys if key in outline.nodes}
    if len(by_graph) > 1 and "" not in by_graph:
        listed = ", ".join(f"{name}@{graph}" for graph in list(by_graph)[:_MOST_LISTED])
        raise OpscopeError(f"{len(by_graph)} functions have a node {name!r}; choose one, such as {listed}")
    seq = -1 - by_graph.get("", keys[0])
    return load_events(process, [seq]).get(seq)


def runs_in_step(process: Process, event: Event) -> list[int]:
    own = among("site", (site["id"] for site in sites_named(process, event.name) if site["slot"] == event.slot))
    return [row["seq"] for row in process.select("events", f"{own} AND step = {event.step} ORDER BY 1", columns="seq")]


def outputs_of(process: Process, event: Event) -> list[Event]:
    """The events of the same run of the same op. They share their start time."""
    sites = sites_named(process, event.node)
    if len({site["slot"] for site in sites}) == 1:
        return [event]
    if process.part.is_foreign and (event.seq < 0 or event.call is not None):
        return _traced_outputs(process, event, sites)
    own = among("site", (site["id"] for site in sites))
    same_run = " AND ".join(
        f"{column} IS NULL" if value is None else f"{column} = {value}"
        for column, value in (("step", event.step), ("time", event.time), ("call", event.call))
    )
    return select_events(process, f"{own} AND {same_run} ORDER BY seq")


def _traced_outputs(process: Process, event: Event, sites: list[Row]) -> list[Event]:
    """In a dump each output has a time of its own, or no trace at all."""
    nodes = process.outline.nodes
    graph = nodes[process.row("events", event.seq)["site"]].graph
    keys = [site["id"] for site in sites if site["id"] in nodes and nodes[site["id"]].graph == graph]
    same_call = f"call = {event.call} AND coalesce(iteration, 0) = {event.iteration or 0}"
    runs = [] if event.seq < 0 else process.select("events", f"{among('site', keys)} AND {same_call}")
    seqs = {key: process.outline.seq_of(key) if event.seq < 0 else -1 - key for key in keys}
    seqs |= {run["site"]: run["seq"] for run in runs}
    events = load_events(process, seqs.values())
    return [events[seq] for seq in seqs.values()]


def feeds(index: Index, step: int | None, rank: int | None) -> list[Feed]:
    """What the root module was given in one step, and then the other tensors that came in from outside."""
    for process in index.processes(rank)[:1]:
        entering = among("site", (row["id"] for row in process.select("sites", "phase = ?", Phase.INPUT, columns="id")))
        for candidate in [site.step for site in index.fault] if step is None else [step]:
            if found := _feeds_at(process, entering, int(candidate), _failing_batch(index, process, int(candidate))):
                return found
        if step is None:
            lasts = [_last_step(process, "feeds", "true"), _last_step(process, "events", entering)]
            return _feeds_at(
                process, entering, (last := max(own or 0 for own in lasts)), _failing_batch(index, process, last)
            )
    return []


def feed_named(index: Index, name: str, step: int | None, rank: int | None, number: int | None) -> Event:
    found = feeds(index, step, rank)
    if matching := [feed for feed in found if name in (feed.feed, feed.name, feed.node)]:
        if not 0 <= (number or 0) < len(matching):
            raise OpscopeError(f"{name} was fed {len(matching)} time(s) in the step, so -n goes to {len(matching) - 1}")
        return matching[number or 0]
    if any(site["phase"] == Phase.INPUT and name in (site["name"], site["node"]) for site in _sites(index, rank)):
        return by_name(index, name, step, rank, None, number)
    names = [feed.feed or feed.name for feed in found]
    raise OpscopeError(f"{name!r} is not an input of the step; {suggestion(name, names, 'pf alone lists them')}")


def _sites(index: Index, rank: int | None) -> list[Row]:
    return [site for process in index.processes(rank) for site in process.sites]


def _failing_batch(index: Index, process: Process, step: int) -> dict[str, int]:
    """The tensors that a loader gave for the step in which the fault was born, whenever it fetched them."""
    why = index.why if process.has_rows("batches") else None
    site = why and (why.origin or next(iter(why.causes), None))
    is_its = site and site.step == step and index.of(site.attempt, site.rank) is process
    return why.batch.tensors if why and why.batch and is_its else {}


def _feeds_at(process: Process, entering: str, step: int, batch: dict[str, int]) -> list[Feed]:
    fed = process.select("feeds", f"step = {step}")
    fed += [{"name": name, "seq": seq} for name, seq in batch.items() if name not in {row["name"] for row in fed}]
    events = load_events(process, (row["seq"] for row in fed if row["seq"] is not None))
    found = [Feed(**vars(events[row["seq"]]), feed=row["name"]) for row in fed if row["seq"] in events]
    others = select_events(process, f"{entering} AND step = {step} ORDER BY seq")
    return found + [Feed(**vars(event), feed=None) for event in others if event.seq not in events]


def _last_step(process: Process, table: str, where: str) -> int | None:
    last: int | None = process.select(table, where, columns="max(step) AS step")[0]["step"]
    return last


def _steps_to_try(process: Process, own: str, likely: list[int], *, or_last: bool) -> Iterator[int]:
    yield from map(int, dict.fromkeys(likely))
    if or_last:
        # Most names are in the last steps, and a query that says so reads only the last segments.
        recent = f"{own} AND step >= {int(process.part.facts.get('steps', 0)) - 2}"
        for where in (recent, own):
            if (last := _last_step(process, "events", where)) is not None:
                yield last


def _choose_run(index: Index, process: Process, runs: list[Row], number: int | None, what: str) -> int:
    """Unless `number` says, the run that is the fault's origin, else the first that is not finite, else the last."""
    if number is not None:
        if not 0 <= number < len(runs):
            raise OpscopeError(f"{what} {len(runs)} time(s), so -n goes from 0 to {len(runs) - 1}")
        return int(runs[number]["seq"])
    if len(runs) == 1:
        return int(runs[0]["seq"])
    blamed = [site.seq for site in index.fault[:1] if index.of(site.attempt, site.rank) is process]
    choices = [run for run in runs if run["seq"] in blamed] or [run for run in runs if run["finite"] is False]
    return int((choices or runs[-1:])[0]["seq"])
