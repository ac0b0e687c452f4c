"""A row for each process of a job."""

from opscope.analysis.inspection.index import Index, Process
from opscope.analysis.overview.allowance import Allowance
from opscope.analysis.overview.results import Rank

_MOST_RANKS = 1024


def list_ranks(index: Index, shown: Process, allowance: Allowance) -> list[Rank]:
    """None for a single process. Those that met harm or did not finish are the last to be left out."""
    if len(index.reader.parts) < 2:
        return []

    def by_process(figure: str, table: str) -> dict[tuple[int, int], float]:
        rows = index.reader.query(f"SELECT attempt, rank, {figure} AS figure FROM {table} GROUP BY ALL")
        return {(row["attempt"], row["rank"]): row["figure"] for row in rows}

    harms, losses = by_process("min(step)", "harms"), by_process("arg_max(loss, step)", "steps")
    origin = index.why.origin
    ranks = [
        Rank(
            *(key := (part.attempt, part.rank)),
            host=part.facts.get("host"),
            ops=part.facts.get("ops", 0),
            steps=part.facts.get("steps", 0),
            ending=part.facts.get("ending"),
            harm_step=int(harms[key]) if key in harms else None,
            loss=losses.get(key),
            is_origin=origin is not None and (origin.attempt, origin.rank) == key,
            is_shown=part is shown.part,
        )
        for part in index.reader.parts
    ]
    ranks.sort(key=lambda rank: (not rank.is_origin, not rank.is_shown, rank.harm_step is None, bool(rank.ending)))
    return sorted(allowance.first(ranks, _MOST_RANKS, "processes"), key=lambda rank: (rank.attempt, rank.rank))
