"""What a recording lacks, and whether that could hide harm."""

from collections import defaultdict
from typing import NamedTuple

from opscope.analysis import wording
from opscope.recording.parts import Part
from opscope.recording.reader import Reader


class Gap(NamedTuple):
    text: str
    hides_harm: bool


def is_finished(part: Part) -> bool:
    """Another tool's file does not say, so only damage counts against it."""
    return part.is_foreign or part.facts.get("ending") is not None


def missing_ranks(parts: list[Part]) -> dict[int, set[int]]:
    """For each attempt that has any, the ranks of its job that left no part."""
    missing: dict[int, set[int]] = {}
    for attempt in sorted({part.attempt for part in parts}):
        own = [part for part in parts if part.attempt == attempt]
        size = max(part.facts.get("world_size", 0) for part in own)
        if ranks := set(range(size)) - {part.rank for part in own}:
            missing[attempt] = ranks
    return missing


def gaps(reader: Reader, only_attempt: int | None = None) -> list[Gap]:
    """Lost processes come first. What several ranks lack alike is said once."""
    parts = [part for part in reader.parts if only_attempt in (None, part.attempt)]
    if not parts:
        return [Gap("the recording is incomplete: no process has written to it, and none may have run a model", True)]
    ranks_by_gap: defaultdict[tuple[int, Gap], set[int]] = defaultdict(set)
    for attempt, ranks in (missing := missing_ranks(parts)).items():
        ranks_by_gap[attempt, Gap("nothing was recorded: it did not start, or wrote to another folder", True)] = ranks
    for find in (_losses, _noted):
        for part in parts:
            for gap in find(part):
                ranks_by_gap[part.attempt, gap].add(part.rank)
    return [
        gap._replace(text=label(parts, attempt, ranks, names_ranks=bool(missing)) + gap.text)
        for (attempt, gap), ranks in ranks_by_gap.items()
    ]


def label(parts: list[Part], attempt: int, ranks: set[int], *, names_ranks: bool = False) -> str:
    """Such as `attempt 1, rank 2: `, with only as much as tells these processes from the other `parts`."""
    words = [f"attempt {attempt}"] if any(part.attempt != attempt for part in parts) else []
    words += [wording.ranks(ranks)] if names_ranks or any(part.rank for part in parts) else []
    return f"{', '.join(words)}: " if words else ""


def _losses(part: Part) -> list[Gap]:
    killed = [] if is_finished(part) else ["the run is incomplete: it was killed, or is still going"]
    return [Gap(text, True) for text in (*part.damage, *killed)]


def _noted(part: Part) -> list[Gap]:
    return [Gap(gap["text"], gap["hides_harm"]) for gap in part.facts.get("gaps", ())]
