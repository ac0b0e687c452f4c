"""Sums the events of each site in one scan, for the report and the views by line, by file and by cost."""

from collections.abc import Iterable
from dataclasses import dataclass

from opscope.analysis.inspection.events import BADNESS, HEALTHS
from opscope.analysis.inspection.index import Process, Scope, matcher
from opscope.analysis.inspection.results import Health, OpCost
from opscope.recording.errors import OpscopeError
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind

_COST_KEYS = {
    "node": lambda cost: cost.name,
    "op_type": lambda cost: cost.op,
    "start_time": lambda cost: cost.start or 0,
    "op_time": lambda cost: cost.time,
    "exec_time": lambda cost: cost.time,
    "line": lambda cost: (cost.file or "", cost.line or 0),
}


@dataclass(slots=True)
class Tally:
    """`badness` is an index into HEALTHS, or -1 where there was no tensor."""

    badness: int = -1
    min: float | None = None
    max: float | None = None
    time: int | None = None

    @property
    def health(self) -> Health | None:
        return HEALTHS[self.badness] if self.badness >= 0 else None

    def add(self, other: "Tally") -> None:
        self.badness = max(self.badness, other.badness)
        if other.min is not None and (self.min is None or other.min < self.min):
            self.min = other.min
        if other.max is not None and (self.max is None or other.max > self.max):
            self.max = other.max
        if other.time is not None:
            self.time = (self.time or 0) + other.time


def ranges(process: Process, step: int | None = None) -> str:
    """In SQL, the range of every run. Steps that the disk budget dropped were healthy, and their trends remain."""
    ends = "if(isfinite(min), min, NULL) AS min, if(isfinite(max), max, NULL) AS max"
    return f"""(
        SELECT site, seq, step, {ends}, {BADNESS} AS badness, NOT finite AS bad, duration
        FROM events WHERE {process.own} AND {Scope(step).in_step}
        UNION ALL SELECT site, NULL, last_step, {ends}, 0, false, NULL
        FROM trends WHERE {process.own} AND {step is None})"""


def site_sums(process: Process, columns: str, step: int | None = None) -> dict[int, Row]:
    """By site, the aggregates `columns` of its runs, beside those of a Tally."""
    rows = process.reader.query(f"""
        SELECT site, max(badness) AS badness, min(min) AS min, max(max) AS max, {columns}
        FROM {ranges(process, step)} GROUP BY site""")
    return {row.pop("site"): row for row in rows}


def has_values(site: Row, badness: int) -> bool:
    """Memory that is only allocated has none yet, nor has a view of it. They would mark each layer as not measured."""
    is_blank = site["kind"] == Kind.EMPTY or (site["kind"] == Kind.VIEW and HEALTHS[badness] == "unmeasured")
    return site["slot"] is not None and not is_blank


def site_tallies(process: Process, scope: Scope) -> list[tuple[Row, Tally]]:
    """The sites in `scope`. Over all steps, that includes those whose events are gone."""
    if scope.step not in process.tallies:
        rows = site_sums(process, "sum(duration)::BIGINT AS time", scope.step)
        process.tallies[scope.step] = {site: Tally(**row) for site, row in rows.items()}
    sums, found = process.tallies[scope.step], []
    for site in process.sites if scope.has_all_sites else scope.choose(process.sites):
        if scope.step is None or site["id"] in sums:
            # An op of a dump or a model that has no run says nothing about the health of its line.
            tally = sums.get(site["id"]) or Tally(-1 if process.part.is_foreign else HEALTHS.index("unmeasured"))
            found.append((site, tally if has_values(site, tally.badness) else Tally(time=tally.time)))
    return found


def profile(
    processes: Iterable[Process],
    scope: Scope,
    file: str | None,
    lines: range | None,
    time: tuple[float, float] | None,
    sort_by: str,
    reverse: bool,
) -> list[OpCost]:
    if sort_by not in _COST_KEYS:
        raise OpscopeError(f"cannot sort by {sort_by!r}; choose from {', '.join(_COST_KEYS)}")
    in_file = matcher(file)
    costs = [
        cost
        for process in processes
        for cost in _costs(process, scope)
        if in_file(cost.file)
        and (lines is None or (cost.line is not None and cost.line in lines))
        and (time is None or time[0] <= cost.time <= time[1])
    ]
    return sorted(costs, key=_COST_KEYS[sort_by], reverse=reverse)


def _costs(process: Process, scope: Scope) -> list[OpCost]:
    columns = "site, count(*) AS runs, min(time) AS start, sum(duration)::BIGINT AS time"
    where = f"{process.condition(scope)} AND duration IS NOT NULL GROUP BY site ORDER BY start"
    sites = {site["id"]: site for site in process.sites}
    by_node: dict[str, list[Row]] = {}
    for row in process.select("events", where, columns=columns):
        if row["site"] in sites:  # an op has a site for each dtype that it gave
            by_node.setdefault(sites[row["site"]]["node"], []).append(row)
    process.load_sites(rows[0]["site"] for rows in by_node.values())
    costs = []
    for node, rows in by_node.items():
        site = process.site({"site": rows[0]["site"], "step": 0, "seq": 0})
        runs, total = (sum(row[column] for row in rows) for column in ("runs", "time"))
        place = site.file, site.line, site.rank, site.phase, site.module, sites[rows[0]["site"]]["device"]
        costs.append(OpCost(node, site.op, *place, runs, rows[0]["start"], total))
    return costs
