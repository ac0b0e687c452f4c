"""The verdict on a recording, and which process's harm tells the story."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

from opscope.analysis import coverage, wording
from opscope.analysis.catalog import Catalog, MissingRow
from opscope.analysis.findings import look_for_findings
from opscope.analysis.results import Why
from opscope.analysis.why import guarded
from opscope.analysis.why.fault import explain_harm
from opscope.analysis.why.out_of_range import with_index
from opscope.recording.errors import OpscopeError
from opscope.recording.parts import Part
from opscope.recording.phrases import count
from opscope.recording.reader import Reader
from opscope.recording.records import Site
from opscope.recording.vocabulary import Cause, Ending

_MOST_LOOSE_ENDS = 4
_MOST_NAMED = 4
_MOST_EXPLAINED = 6  # of the processes that met harm, which after an all-reduce is all of them
# Each process's first harm. One whose history is all its own tells the story most directly.
_FIRST_HARMS = """
    SELECT DISTINCT ON (attempt, rank) attempt, rank, stops, step,
        (attempt, rank) IN (SELECT (attempt, rank) FROM flows WHERE channel IS NOT NULL) AS has_received
    FROM harms ORDER BY attempt, stops DESC, step, has_received, rank, id
"""
_BORN_ALIKE = """
    SELECT DISTINCT f.rank FROM flows f JOIN sites s ON (s.attempt, s.rank, s.id) = (f.attempt, f.rank, f.site)
    WHERE f.attempt = ? AND f.rank != ? AND f.step = ? AND s.name = ? AND f.cause != 'received'
"""
# A process also writes the history of whatever it sends, which is for the receiver to deal with.
_LOOSE_ENDS = """
    cause = 'computed' AND nan > 0 AND masked_by IS NULL AND absorbed_by IS NULL
    AND id NOT IN (SELECT birth FROM flows WHERE id IN (SELECT flow FROM sends))
"""


def why(reader: Reader, attempt: int | None = None) -> Why:
    """Of several attempts, the first fault is told: a restart may only have inherited it from a checkpoint."""
    parts = [part for part in reader.parts if attempt in (None, part.attempt)]
    if attempt is not None and not parts:
        raise OpscopeError(f"the recording has no attempt {attempt}")
    answer = _verdict(reader, parts, attempt)
    if any(part.facts.get("options", {}).get("checks") for part in parts):
        findings, checks = look_for_findings(reader, parts)
        if findings and answer.verdict == "healthy":
            harmless = answer.summary.replace("Healthy: no", "No").removesuffix(".")
            answer = replace(answer, summary=f"{harmless}, but the checks have {count(len(findings), 'finding')}.")
        return replace(answer, findings=findings, checks=checks)
    return answer


def _verdict(reader: Reader, parts: list[Part], attempt: int | None) -> Why:
    found = _best_answer(reader, parts)
    details = [] if found else _worth_a_look(reader, parts)
    gaps = coverage.gaps(reader, attempt)  # only now, as reading a large recording is what finds damage in it
    if found:
        details = found.details + _among_attempts(parts, found.origin) + _state_at_the_stop(parts)
        return replace(found, details=details, gaps=found.gaps + [gap.text for gap in gaps])
    # Among ranks, an exception may be no more than the echo of a peer that was killed.
    is_job = any(part.rank for part in parts)
    gaps = gaps + _bad_endings(parts) if is_job else _bad_endings(parts) + gaps
    if not any(gap.hides_harm for gap in gaps):
        gaps += _unexplained_endings(reader, parts)
    texts = [gap.text for gap in gaps]
    if reason := next((gap.text for gap in gaps if gap.hides_harm), None):
        because = "because of" if reason.startswith(("rank", "attempt")) else "because"
        summary = f"No harm was seen, but cannot tell, {because} {reason}."
        answer = Why("unknown", gaps=texts, summary=summary, details=details)
        failed = (part for part in parts if part.facts.get("ending") == Ending.EXCEPTION)
        with suppress(MissingRow):
            return next((own for part in failed if (own := with_index(answer, Catalog(reader, part))).causes), answer)
        return answer
    steps, ops = max(part.facts.get("steps", 0) for part in parts), sum(part.facts.get("ops", 0) for part in parts)
    extent = "guard mode" if parts[0].is_guarded else count(ops, "op")
    ranks = f" on {count(len({part.rank for part in parts}), 'rank')}" if is_job else ""
    attempts = len({part.attempt for part in parts})
    length = f"{count(attempts, 'attempt')} of up to " * (attempts > 1) + count(steps, "step")
    summary = f"Healthy: no NaN or Inf did harm in {length}{ranks} ({extent})."
    return Why("healthy", gaps=texts, summary=summary, details=details)


def _among_attempts(parts: list[Part], origin: Site | None) -> list[str]:
    """Which command this was, where they differ as in a sweep, and which others went wrong."""
    if origin is None:
        return []
    commands = {part.attempt: shlex.join(part.facts.get("command", ())) for part in parts}
    texts = [f"Attempt {origin.attempt} ran: {commands[origin.attempt]}"] * (len(set(commands.values())) > 1)
    if others := sorted({part.attempt for part in parts if part.met_harm} - {origin.attempt}):
        texts.append(f"There was harm in {wording.ranks(others, 'attempt')} too; add --attempt {others[0]} to see it.")
    return texts


def _state_at_the_stop(parts: list[Part]) -> list[str]:
    """Whether a checkpoint that was written after the stop can be trusted."""
    restored, spoilt = (
        list(dict.fromkeys(name for part in parts for name in part.facts.get(fact, ())))
        for fact in ("restored", "spoilt")
    )
    texts = [f"The stop put back the earlier values of {_some(restored)}."] if restored else []
    return texts + ([f"Do not save the model as it is: the step has spoilt {_some(spoilt)}."] if spoilt else [])


def _some(names: list[str]) -> str:
    shown, rest = names[:_MOST_NAMED], len(names) - _MOST_NAMED
    *first, last = [*shown, count(rest, "other tensor")] if rest > 0 else shown
    return f"{', '.join(first)} and {last}" if first else last


def _bad_endings(parts: list[Part]) -> list[coverage.Gap]:
    if failed := next((part for part in parts if part.facts.get("ending") == Ending.EXCEPTION), None):
        text = f"the program ended in an exception ({failed.facts.get('error')})"
        return [coverage.Gap(coverage.label(parts, failed.attempt, {failed.rank}) + text, True)]
    if cut := [part for part in parts if part.facts.get("ending") == Ending.CUT_OFF]:
        ranks = {part.rank for part in cut if part.attempt == cut[0].attempt}
        return [coverage.Gap(coverage.label(parts, cut[0].attempt, ranks) + "the program was ended from outside", True)]
    return []


def _unexplained_endings(reader: Reader, parts: list[Part]) -> list[coverage.Gap]:
    endings = {ending for part in parts if (ending := part.facts.get("ending")) is not None}
    if Ending.STOPPED in endings and not any(part.met_harm for part in reader.parts):
        return [coverage.Gap("opscope stopped the program, but the recording lacks the harm that it saw", True)]
    unknown = sorted(endings - set(Ending))
    return [coverage.Gap(f"the program ended in an unknown way ({ending})", True) for ending in unknown[:1]]


def _worth_a_look(reader: Reader, parts: list[Part]) -> list[str]:
    """What falls short of harm, but that someone who is hunting a NaN would want to know."""
    ends = {part.facts["stopped_after"] for part in parts if "stopped_after" in part.facts}
    texts = [f"--stop-after ended the program after {count(steps, 'step')}." for steps in sorted(ends)]
    if skipped := max((part.facts.get("skipped_updates", 0) for part in parts), default=0):
        texts.append(f"The loss scaler skipped {count(skipped, 'update')} with non-finite gradients.")
    for part in [part for part in parts if part.facts.get("discarded")][:1]:
        for entry in part.facts["discarded"][:_MOST_LOOSE_ENDS]:
            times = "once" if entry["count"] == 1 else count(entry["count"], "time")
            text = f"The program discarded a non-finite value {times}"
            text += f", at {PurePath(entry['file']).name}:{entry['line']}."
            with suppress(MissingRow):
                born = wording.op_and_line(Catalog(reader, part), entry["site"])
                text += f" The first came from {born} at step {entry['step']}."
            texts.append(text)
    for part in [part for part in parts if part.has_rows("flows")][:_MOST_LOOSE_ENDS]:
        catalog = Catalog(reader, part)
        with suppress(MissingRow):
            where = _LOOSE_ENDS if part.facts.get("exchanges") else f"cause != '{Cause.OUT_OF_RANGE}'"
            for flow in catalog.select("flows", f"{where} ORDER BY id LIMIT {_MOST_LOOSE_ENDS}"):
                born = f"{wording.non_finite_word(flow)} from {wording.op_and_line(catalog, flow['site'])}"
                texts.append(
                    f"Worth a look: {born} at step {flow['step']} was never masked, though it met no check for harm."
                )
    return list(dict.fromkeys(texts))


def _best_answer(reader: Reader, parts: list[Part]) -> Why | None:
    """What stops a run comes before what is only reported, and an answer that names an origin before any other."""
    by_key = {(part.attempt, part.rank): part for part in parts}
    harmed = reader.query(_FIRST_HARMS) if any(part.has_rows("harms") for part in parts) else []
    harmed = [row for row in harmed if (row["attempt"], row["rank"]) in by_key]
    answers: list[tuple[tuple[int, ...], Why]] = []
    catalog = None
    for first in harmed:
        catalog = catalog.of(first) if catalog else Catalog(reader, by_key[first["attempt"], first["rank"]])
        if answer := _answer(catalog):
            born = answer.origin.step if answer.origin else first["step"]
            answers.append(((answer.origin is None, first["attempt"], not first["stops"], born), answer))
        if len(answers) == _MOST_EXPLAINED:
            break
    for part in parts:
        if answer := guarded.unexplained(part):
            answers.append(((True, part.attempt, 2), answer))
    if not answers:
        return None
    best = min(answers, key=lambda answer: answer[0])[1]
    return replace(best, details=best.details + _same_elsewhere(reader, best.origin)) if best.origin else best


def _same_elsewhere(reader: Reader, origin: Site) -> list[str]:
    """Whether one rank alone went wrong says whether to suspect its data or the model that they share."""
    if not any(part.rank for part in reader.parts):
        return []
    rows = reader.query(_BORN_ALIKE, [origin.attempt, origin.rank, origin.step, origin.name])
    others = {row["rank"] for row in rows}
    return [f"The same op went wrong in that step on {wording.ranks(others)} too."] if others else []


def _answer(catalog: Catalog) -> Why | None:
    """The answer for one process, if it met harm."""
    harms = catalog.select("harms", "true ORDER BY stops DESC, id")
    return next(filter(None, (explain_harm(catalog, harm, harms[at + 1 :]) for at, harm in enumerate(harms))), None)
