"""The source snapshots, with each op credited to every line of its stack."""

import os
from collections import defaultdict
from dataclasses import dataclass, field, replace

from opscope.analysis.inspection.index import Index, Process, Scope, matcher
from opscope.analysis.inspection.results import AnnotatedSource, Health, SourceFile, SourceLine
from opscope.analysis.inspection.tallies import Tally, site_tallies
from opscope.recording.errors import OpscopeError
from opscope.recording.phrases import file_name, suggestion
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Owner

_MOST_CANDIDATES = 5
_OWNER_ORDER: dict[str, int] = {owner: at for at, owner in enumerate(Owner)}


@dataclass
class _Credit:
    """What one line or one file made."""

    total: Tally = field(default_factory=Tally)
    names: dict[str, Health | None] = field(default_factory=dict)

    def add(self, name: str, tally: Tally) -> None:
        self.total.add(tally)
        if self.names.get(name) != "nan":
            self.names[name] = tally.health if tally.health in ("nan", "inf") else self.names.get(name)


def source_lines(index: Index, host: str, path: str) -> list[str]:
    files = [(process, file) for process in index.processes() for file in _files(process)]
    on_host = [(process, file) for process, file in files if file["host"] == host]
    if not on_host:
        hosts = ", ".join(sorted({str(file["host"]) for _, file in files}))
        raise OpscopeError(f"the recording has no source from the host {host!r}; its hosts are {hosts or 'none'}")
    process, file = _matching(on_host, path)[0]
    return process.lines(file["id"])


def annotate(index: Index, path: str, scope: Scope, tensors: bool, most: int | None) -> AnnotatedSource:
    """Without `tensors`, an op appears once, under the name of its first output."""
    copies = _matching([(process, file) for process in index.processes(scope.rank) for file in _files(process)], path)
    shown_process, shown = copies[0]
    texts = shown_process.lines(shown["id"])
    credits: defaultdict[int, _Credit] = defaultdict(_Credit)
    for process, file in copies:
        if process.lines(file["id"]) != texts:  # edited between attempts, so its line numbers mean other lines
            continue
        lines_of = places_of_stacks(process, f"file = {file['id']}")
        for site, tally in site_tallies(process, scope):
            if not (tensors and site["slot"] is None):
                for _, line in lines_of.get(site["stack"], ()):
                    credits[line].add(site["name"] if tensors or not site["slot"] else f"{site['node']}:0", tally)
    numbers = sorted({*range(1, len(texts) + 1), *credits})
    lines = [_line(at, texts[at - 1] if 0 < at <= len(texts) else "", credits.get(at), most) for at in numbers]
    return AnnotatedSource(shown["path"], shown["host"], bool(texts), lines)


def source_files(index: Index, path: str | None, scope: Scope) -> list[SourceFile]:
    is_wanted = matcher(path)
    found: dict[tuple[str, str], SourceFile] = {}
    credits: defaultdict[tuple[str, str], _Credit] = defaultdict(_Credit)
    nodes: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for process in index.processes(scope.rank):
        places, dumps = places_of_stacks(process, "true"), _dump_counts(process, scope)
        by_stack = defaultdict(list)
        for site, tally in site_tallies(process, scope):
            by_stack[site["stack"]].append((site, tally))
        for file in (file for file in _files(process) if is_wanted(file["path"])):
            key = file["host"], file["path"]
            entry = found.get(key) or SourceFile(file["path"], file["host"], file["owner"], 0, 0, 0, None, None)
            kept, first = entry.dumps, entry.first_line
            for stack, sites in by_stack.items():
                if lines := [line for file_id, line in places.get(stack, ()) if file_id == file["id"]]:
                    first = min(*lines, first or lines[0])
                    for site, tally in sites:
                        nodes[key].add(site["node"])
                        kept += dumps.get(site["id"], 0)
                        if site["slot"] is not None:
                            credits[key].add(site["name"], tally)
            counts = {"ops": len(nodes[key]), "tensors": len(credits[key].names), "dumps": kept}
            found[key] = replace(entry, **counts, first_line=first, health=credits[key].total.health)  # type: ignore[arg-type]
    # A file that is on no op's stack, such as one that only ran the backward pass, is listed unless a scope was given.
    listed = [file for file in found.values() if file.ops or scope == Scope(rank=scope.rank)]
    return sorted(listed, key=lambda file: (_OWNER_ORDER.get(file.owner, len(Owner)), file.file))


def _files(process: Process) -> list[Row]:
    return process.select("files", "true ORDER BY id", columns="id, host, path, owner")


def _matching(files: list[tuple[Process, Row]], wanted: str) -> list[tuple[Process, Row]]:
    """The copies of the one file that `wanted` names: by its whole path, or by an end that only it has."""
    paths = list(dict.fromkeys(file["path"] for _, file in files))
    ending = "/" + wanted.replace("\\", "/").removeprefix("./").lstrip("/")
    chosen = (
        [path for path in paths if path == wanted]
        or [path for path in paths if path.replace("\\", "/").endswith(ending)]
        or [path for path in paths if path == os.path.abspath(wanted)]
    )
    if not chosen:
        hint = suggestion(file_name(wanted), map(file_name, paths), "ls lists them")
        raise OpscopeError(f"the recording has no source file {wanted!r}; {hint}")
    if len(chosen) > 1:
        listed = ", ".join(chosen[:_MOST_CANDIDATES]) + (", ..." if len(chosen) > _MOST_CANDIDATES else "")
        raise OpscopeError(f"{wanted!r} could be any of {len(chosen)} files; give more of the path: {listed}")
    return [(process, file) for process, file in files if file["path"] == chosen[0]]


def places_of_stacks(process: Process, where: str) -> dict[int, set[tuple[int, int]]]:
    """For each stack, the distinct (file, line) of its frames, so that recursion counts an op once."""
    rows = process.reader.query(f"""
        SELECT DISTINCT stack, file, line
        FROM (SELECT id AS stack, unnest(frames) AS id FROM stacks WHERE {process.own})
        JOIN (SELECT id, file, line FROM frames WHERE {process.own} AND line IS NOT NULL AND {where}) USING (id)""")
    places = defaultdict(set)
    for row in rows:
        places[row["stack"]].add((row["file"], row["line"]))
    return places


def _dump_counts(process: Process, scope: Scope) -> dict[int, int]:
    if not process.has_rows("tensors"):
        return {}
    where = f"{scope.in_step} AND seq IN (SELECT seq FROM tensors WHERE {process.own}) GROUP BY site"
    return {row["site"]: row["count"] for row in process.select("events", where, columns="site, count(*) AS count")}


def _line(number: int, text: str, credit: _Credit | None, most: int | None) -> SourceLine:
    if credit is None:
        return SourceLine(number, text, [], 0, {}, None, None, None, None)
    names, total = credit.names, credit.total
    # A cap never hides a non-finite op behind healthy ones.
    chosen = set(sorted(names, key=lambda name: names[name] is None)[:most])
    ops = [name for name in names if name in chosen]
    non_finite = {name: health for name in ops if (health := names[name])}
    return SourceLine(
        number, text, ops, len(names) - len(ops), non_finite, total.health, total.min, total.max, total.time
    )
