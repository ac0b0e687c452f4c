"""Compares two recordings, process by process, and gives the verdict."""

from dataclasses import astuple
from typing import Any, NamedTuple

from opscope.analysis import coverage
from opscope.analysis.catalog import Catalog
from opscope.analysis.diff.distance import Tolerance
from opscope.analysis.diff.outcome import Outcome, spans
from opscope.analysis.diff.ports.kinship import is_port, usual_tolerance
from opscope.analysis.diff.processes import compare
from opscope.analysis.diff.results import Cause, Change, Counts, Diff, Parting
from opscope.recording.errors import OpscopeError
from opscope.recording.parts import Part
from opscope.recording.phrases import count
from opscope.recording.reader import Reader
from opscope.recording.records import Site
from opscope.recording.vocabulary import Ending, Phase

_ALL_STEPS = range(2**62)
_PASSES = {Phase.BACKWARD: "the backward pass", Phase.OPTIMIZER: "the update"}


class Run(NamedTuple):
    """A recording, or one `rank` of it."""

    reader: Reader
    rank: int | None = None

    def parts(self) -> dict[tuple[int, int], Part]:
        """By attempt and rank."""
        parts = [part for part in self.reader.parts if self.rank in (None, part.rank)]
        if not parts and self.rank is not None:
            ranks = sorted({part.rank for part in self.reader.parts})
            others = f", only {spans(ranks, 'rank')}" if ranks else ""
            raise OpscopeError(f"{self.reader.path} has no rank {self.rank}{others}")
        return {(part.attempt, part.rank if self.rank is None else 0): part for part in parts}

    def gaps(self, name: str) -> list[coverage.Gap]:
        return [gap._replace(text=f"in {name}, {gap.text}") for gap in coverage.gaps(self.reader)]


def diff(a: Run, b: Run, tolerance: Tolerance | None, steps: range | None) -> Diff:
    parts_a, parts_b = a.parts(), b.parts()
    if len(parts_a) == len(parts_b) == 1:
        parts_b = dict(zip(parts_a, parts_b.values(), strict=True))
    pairs = [(part, parts_b[key]) for key, part in parts_a.items() if key in parts_b]
    if tolerance is None and any(is_port(*pair) for pair in pairs):
        tolerance = usual_tolerance(a.reader, b.reader)
    outcomes = [
        compare(Catalog(a.reader, one), Catalog(b.reader, other), steps or _ALL_STEPS, tolerance)
        for one, other in pairs
    ]
    parted = [at for at, outcome in enumerate(outcomes) if outcome.partings]
    chosen = min(parted, key=lambda at: _earliness(outcomes[at].partings[0]), default=0)
    outcome = outcomes[chosen] if outcomes else Outcome(Counts(), [], [])

    doubts = [*_missing("A", parts_a, parts_b), *_missing("B", parts_b, parts_a)]
    for (one, other), each in zip(pairs, outcomes, strict=True):
        prefix = coverage.label([own for own, _ in pairs], one.attempt, {one.rank}) if len(pairs) > 1 else ""
        doubts += [prefix + doubt for doubt in (*each.doubts, *_endings(one, other))]
    gaps = [*a.gaps("A"), *b.gaps("B")]
    doubts += [gap.text for gap in gaps if gap.hides_harm]
    counts = Counts(*map(sum, zip(*(astuple(each.counts) for each in outcomes), strict=True)))
    first = outcome.partings[0] if parted else None
    notes = list(outcome.notes)
    if first and doubts:
        notes.append("not everything could be compared, so the runs may part sooner")
    if first and len(pairs) > 1:
        notes.append(f"the runs differ on {spans(sorted({pairs[at][0].rank for at in parted}), 'rank')}")
    has_ranks = len(a.reader.parts) > 1 or len(b.reader.parts) > 1
    return Diff(
        verdict="diverged" if first else "unknown" if doubts or not counts.compared else "same",
        first=first,
        summary=_where(first, has_ranks) if first else _agreement(outcome, counts, doubts, tolerance),
        a=str(a.reader.path),
        b=str(b.reader.path),
        rtol=tolerance.rtol if tolerance else None,
        atol=tolerance.atol if tolerance else None,
        others=outcome.partings[1:],
        path=outcome.path,
        growth=outcome.growth,
        settings=_settings(*pairs[chosen]) if pairs else [],
        counts=counts,
        gaps=list(dict.fromkeys([*doubts, *(gap.text for gap in gaps)])),
        notes=notes,
    )


def _site(parting: Parting) -> Site:
    site = parting.a or parting.b
    assert site is not None
    return site


def _earliness(parting: Parting) -> tuple[object, ...]:
    """A rank that only received the difference comes after one that made it, whatever their clocks say."""
    site = _site(parting)
    return site.attempt, site.step, parting.cause == Cause.COLLECTIVE, site.seq


def _missing(name: str, own: dict[tuple[int, int], Part], other: dict[tuple[int, int], Part]) -> list[str]:
    extra = [part for key, part in own.items() if key not in other]
    return [
        f"only {name} has {spans([part.rank for part in extra if part.attempt == attempt], 'rank')}"
        + (f" of attempt {attempt}" if attempt else "")
        for attempt in sorted({part.attempt for part in extra})
    ]


def _endings(a: Part, b: Part) -> list[str]:
    if a.facts.get("ending") == b.facts.get("ending"):
        return []
    words = {Ending.STOPPED: "was stopped at a fault", Ending.EXCEPTION: "ended in an exception"}
    runs = (("A", a.facts.get("ending")), ("B", b.facts.get("ending")))
    return [f"{name} {words[ending]}" for name, ending in runs if ending in words]


def _settings(a: Part, b: Part) -> list[Change]:
    def described(part: Part) -> dict[str, Any]:
        facts = part.facts
        own = {"framework": facts.get("framework"), "host": facts.get("host")}
        own["arguments"] = facts.get("command", [])[1:]
        return {**facts.get("settings", {}), **facts.get("versions", {}), **own}

    one, other = described(a), described(b)
    return [Change(name, one[name], other[name]) for name in one if name in other and one[name] != other[name]]


def _where(first: Parting, has_ranks: bool) -> str:
    site = _site(first)
    ranks = dict.fromkeys(str(each.rank) for each in (first.a, first.b) if each)
    on = f" on rank{'s' * (len(ranks) > 1)} {' and '.join(ranks)}" if has_ranks else ""
    parts = [text for phase, text in _PASSES.items() if phase == site.phase]
    within = " of ".join([*parts, f"module {site.module}"] if site.module else parts)
    return f"The runs part at step {site.step}{on}, at {site.op}{f' in {within}' if within else ''}."


def _agreement(outcome: Outcome, counts: Counts, doubts: list[str], tolerance: Tolerance | None) -> str:
    if not counts.compared:
        return f"Cannot tell whether the runs differ: {doubts[0] if doubts else 'no results could be compared'}."
    extent = count(counts.compared, "result") + (f" of {spans(outcome.steps, 'step')}" if outcome.steps else "")
    if doubts:
        return f"Cannot tell whether the runs are the same: {doubts[0]}. They do not part in {extent}."
    how = f"within rtol {tolerance.rtol:g} and atol {tolerance.atol:g}" if tolerance else "bit for bit"
    return f"The runs are the same, {how}, over {extent}."
