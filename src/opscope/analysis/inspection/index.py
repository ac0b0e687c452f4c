"""What inspection keeps about a recording between two updates: its processes, their sites, and the fault."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from opscope.analysis.catalog import Catalog, among
from opscope.analysis.inspection.outline import Outline
from opscope.analysis.results import Why
from opscope.analysis.why.dumps import why_in_dump
from opscope.analysis.why.verdict import why
from opscope.recording.errors import OpscopeError
from opscope.recording.parts import Part
from opscope.recording.reader import Reader, Row
from opscope.recording.records import Site
from opscope.recording.vocabulary import Phase

if TYPE_CHECKING:
    from opscope.analysis.inspection.tallies import Tally


NODE = "CASE WHEN slot IS NULL THEN name ELSE regexp_replace(name, ':[0-9]+$', '') END"


@dataclass(frozen=True)
class Scope:
    """A part of a recording. None means all. The last five are regexes, which match from the start."""

    step: int | None = None
    rank: int | None = None
    phase: str | None = None
    name: str | None = None
    exclude: str | None = None
    op: str | None = None
    module: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        if self.phase is not None and self.phase not in set(Phase):
            raise OpscopeError(f"the phase must be one of {', '.join(Phase)}, not {self.phase!r}")
        for pattern in (self.name, self.exclude, self.op, self.module, self.device):
            matcher(pattern)

    @property
    def in_step(self) -> str:
        return "true" if self.step is None else f"step = {int(self.step)}"

    @property
    def has_all_sites(self) -> bool:
        return self == Scope(self.step, self.rank)

    def choose(self, sites: Iterable[Row]) -> list[Row]:
        name, op, module, device = map(matcher, (self.name, self.op, self.module, self.device))
        excluded = matcher(self.exclude, default=False)
        return [
            site
            for site in sites
            if self.phase in (None, site["phase"])
            and (name(site["node"]) or name(site["name"]))
            and not (excluded(site["node"]) or excluded(site["name"]))
            and op(site["op"])
            and module(site["module"])
            and device(site["device"])
        ]


class Process(Catalog):
    def __init__(self, reader: Reader, part: Part) -> None:
        super().__init__(reader, part)
        self.tallies: dict[int | None, dict[int, Tally]] = {}

    @cached_property
    def sites(self) -> list[Row]:
        """The light columns of every site, in order of first use. There are few next to the events."""
        columns = f"id, name, {NODE} AS node, op, kind, slot, phase, module, device, stack"
        return self.select("sites", "true ORDER BY id", columns=columns)

    @cached_property
    def outline(self) -> Outline:
        return Outline(self)

    def load(self, table: str, keys: Iterable[int | None]) -> None:
        keys = list(keys)
        for seq in keys if table == "events" and self.part.is_foreign else ():
            if seq is not None and seq < 0 and (row := self.outline.row(seq)):
                self._cache[table, seq] = row
        super().load(table, keys)

    def condition(self, scope: Scope) -> str:
        """In SQL, the events of this process that are in `scope`."""
        sites = "true" if scope.has_all_sites else among("site", (site["id"] for site in scope.choose(self.sites)))
        return f"{self.own} AND {scope.in_step} AND {sites}"

    def has_rows(self, table: str) -> bool:
        return self.part.has_rows(table)


class Index:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._processes = {(part.attempt, part.rank): Process(reader, part) for part in reader.parts}

    @cached_property
    def why(self) -> Why:
        return self.why_in(None)

    def why_in(self, attempt: int | None) -> Why:
        return (why_in_dump if self.reader.source else why)(self.reader, attempt)

    @cached_property
    def fault(self) -> list[Site]:
        """Where the fault was born and where it did harm, as far as there is one."""
        if not any(process.has_rows("harms") for process in self._processes.values()):
            return []
        return [site for site in (self.why.origin, self.why.harm and self.why.harm.site) if site]

    def of(self, attempt: int, rank: int) -> Process:
        if (attempt, rank) not in self._processes:
            raise OpscopeError(f"the recording has no attempt {attempt} of rank {rank}")
        return self._processes[attempt, rank]

    def processes(self, rank: int | None = None, attempt: int | None = None) -> list[Process]:
        """Those asked for, the likeliest to be meant first: the fault's, then the latest attempt, by rank."""
        keys = [key for key in self._processes if attempt in (None, key[0]) and rank in (None, key[1])]
        if not keys and (rank, attempt) != (None, None):
            ranks = ", ".join(map(str, sorted({key[1] for key in self._processes})))
            wanted = f"rank {rank}" if attempt is None else f"attempt {attempt}"
            raise OpscopeError(f"the recording has no {wanted}; its ranks are {ranks or 'none'}")
        faulty = [(site.attempt, site.rank) for site in self.fault[:1]] if len(keys) > 1 else []
        return [self._processes[key] for key in sorted(keys, key=lambda key: (key not in faulty, -key[0], key[1]))]

    def names(self) -> list[str]:
        rows = self.reader.query("SELECT name FROM sites GROUP BY name ORDER BY min((attempt, rank, id))")
        return [row["name"] for row in rows]

    def tensors_in(self, scope: Scope) -> tuple[Reader, str]:
        """A reader, and in its SQL the events in `scope` that are tensors."""
        processes = self.processes(scope.rank)
        if len(processes) == 1:
            (only,) = processes
            silent = among("site", (row["id"] for row in only.select("sites", "slot IS NULL", columns="id")))
            return only.reader, f"{only.condition(scope)} AND NOT ({silent})"
        # The ranks of a job have much the same sites, so each kind of site is judged once.
        chosen, kind = "slot IS NOT NULL", "hash(name, slot, op, phase, module, device)"
        if not scope.has_all_sites:
            columns = f"name, {NODE} AS node, op, phase, module, device, {kind} AS key"
            keys = ",".join(
                str(site["key"]) for site in scope.choose(self.reader.query(f"SELECT DISTINCT {columns} FROM sites"))
            )
            chosen += f" AND {kind} IN (SELECT unnest(string_split('{keys}', ','))::UBIGINT)" if keys else " AND false"
        own = "true" if scope.rank is None else f"rank = {int(scope.rank)}"
        sites = f"SELECT attempt, rank, id FROM sites WHERE {own} AND {chosen}"
        return self.reader, f"{own} AND {scope.in_step} AND (attempt, rank, site) IN ({sites})"


def matcher(pattern: str | None, *, default: bool = True) -> Callable[[str | None], bool]:
    if pattern is None:
        return lambda text: default
    try:
        match = re.compile(pattern).match
    except (re.error, OverflowError, RecursionError) as error:
        raise OpscopeError(f"{pattern!r} is not a regular expression: {error}") from None
    return lambda text: text is not None and match(text) is not None
