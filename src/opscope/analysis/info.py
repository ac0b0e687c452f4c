"""What ran, and how much of it the recording holds."""

from opscope.analysis import coverage
from opscope.analysis.results import Attempt, RunInfo
from opscope.recording.reader import Reader


def run_info(reader: Reader) -> RunInfo:
    parts = reader.parts
    facts = parts[0].facts if parts else {}
    started, updated = facts.get("started"), facts.get("updated")
    is_whole = all(coverage.is_finished(part) and not part.damage for part in parts) and not coverage.missing_ranks(
        parts
    )
    leaders = {part.attempt: part.facts for part in reversed(parts)}
    return RunInfo(
        framework=facts.get("framework"),
        ops=sum(part.facts.get("ops", 0) for part in parts),
        steps=max((part.facts.get("steps", 0) for part in parts), default=0),
        ranks=sorted({part.rank for part in parts}),
        complete=bool(parts) and is_whole,
        gaps=[gap.text for gap in coverage.gaps(reader)],
        recording=str(reader.path),
        command=facts.get("command", []),
        command_masked=facts.get("command_masked", False),
        host=facts.get("host"),
        started=started,
        seconds=updated - started if started and updated else None,
        ending=facts.get("ending"),
        error=facts.get("error"),
        versions=facts.get("versions", {}),
        settings=facts.get("settings", {}),
        options=facts.get("options", {}),
        attempts=[Attempt(at, facts.get("command", []), facts.get("ending")) for at, facts in sorted(leaders.items())],
        **_last_run(reader),
    )


def _last_run(reader: Reader) -> dict[str, list[str]]:
    """The feeds and fetches of the last `Session.run`, which for a stopped program is the one that did harm."""
    if not any(part.segments.get("fetches") for part in reader.parts):
        return {"feeds": [], "fetches": []}
    last = "step = (SELECT max(step) FROM fetches)"
    return {
        table: list(dict.fromkeys(row["name"] for row in reader.query(f"SELECT name FROM {table} WHERE {last}")))
        for table in ("feeds", "fetches")
    }
