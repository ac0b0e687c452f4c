"""The verdict on a retry. It passes only a step that is known to be the saved one, but for the user's changes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from opscope.analysis.results import Why
from opscope.analysis.why.verdict import why
from opscope.recording.phrases import place
from opscope.recording.reader import Reader, Row
from opscope.recording.records import Site
from opscope.recording.saved_step import Findings

_TOLERANCE = 2e-2  # of the largest magnitude: another machine, or a replay, rounds otherwise
_OPS = """
    SELECT e.seq, s.op, s.kind, s.phase, s.module, s.dtype, e.shape, e.min, e.max,
        e.nan + e.pos_inf + e.neg_inf AS bad, coalesce(e.attributes, s.attributes) AS attributes, f.path, r.line
    FROM events e JOIN sites s ON (s.attempt, s.rank, s.id) = (e.attempt, e.rank, e.site)
    LEFT JOIN stacks k ON (k.attempt, k.rank, k.id) = (s.attempt, s.rank, s.stack)
    LEFT JOIN frames r ON (r.attempt, r.rank, r.id) = (k.attempt, k.rank, k.user_frame)
    LEFT JOIN files f ON (f.attempt, f.rank, f.id) = (r.attempt, r.rank, r.file)
    WHERE e.attempt = ? AND e.rank = ? AND e.step = ? AND e.seq >= ? AND s.phase != 'input' ORDER BY e.seq
"""
# A replay may have these in another number or order.
_UNCOMPARED = ("input", "empty", "view", "read", "move", "cast")


@dataclass(frozen=True)
class Retried:
    """`answer` is that of `why` for the retried step, if it did harm."""

    verdict: Literal["fault", "healthy", "unknown"]
    summary: str
    notes: list[str] = field(default_factory=list)
    answer: Why | None = None


def judge(recorded: Reader, retried: Reader, findings: Findings) -> Retried:
    before, now = why(recorded, findings.attempt), why(retried)
    step = f"step {before.harm.site.step}" if before.harm and before.harm.site else "the step"
    notes, harm = list(dict.fromkeys(findings.notes)), now if now.verdict == "fault" else None

    def unknown(reason: str) -> Retried:
        return Retried("unknown", f"Cannot tell whether {step} still does harm, because {reason}.", notes, harm)

    if reason := next(iter(findings.lacks + findings.masks * bool(harm)), None):
        return unknown(reason)
    doubts = [*_departures(recorded, retried, findings), *findings.doubts]
    if harm:
        is_same = _is_same_place(before.origin, now.origin, findings)
        if not findings.passes and not is_same:
            return unknown("the program did harm before it came to that step")
        if doubts and not is_same and not (now.mechanism_id == "bad_data" and findings.passes):
            return unknown(doubts[0])
        if findings.has_changed and not findings.edit_ran and not findings.has_new_values:
            notes.append("No edited line ran within the step, and what earlier steps did is in the saved state.")
        how = ", on the same line" if is_same else ""
        return Retried("fault", f"{step.capitalize()} still does harm{how}.", notes, harm)
    if now.verdict != "healthy":
        return unknown(now.summary.partition("because ")[2].rstrip(".") or "the retry could not be checked")
    if before.origin is None:
        return unknown("the recording does not explain its harm, which may show only sometimes or only when compiled")
    if before.harm and before.harm.kind == "stall":
        return unknown("the fault was a run of skipped updates, which one step cannot show")
    if reason := next(iter(findings.doubts + doubts), None):
        return unknown(reason)
    if not findings.has_changed:
        return unknown("the fault did not recur, though neither the code nor its settings have changed")
    return Retried("healthy", f"{step.capitalize()} now does no harm.", notes + now.details)


def _is_same_place(before: Site | None, now: Site | None, findings: Findings) -> bool:
    if before is None or now is None:
        return False
    return _today(findings, before.file, before.line) == (now.file, now.line) and before.phase == now.phase


def _today(findings: Findings, path: str | None, line: int | None) -> tuple[str | None, int | None]:
    path = findings.paths.get(path or "", path)
    return path, findings.lines.get(path or "", {}).get(str(line), line)


def _departures(recorded: Reader, retried: Reader, findings: Findings) -> Iterator[str]:
    """Up to the first change of the user's, the two steps must run the same ops, with the same results."""
    for old_step, step, start in () if findings.has_new_values else findings.passes:
        olds = recorded.query(_OPS, [findings.attempt, findings.rank, old_step, 0])
        olds = [own for own in olds if own["kind"] not in _UNCOMPARED]
        for own in olds:
            own["path"], own["line"] = _today(findings, own["path"], own["line"])
        waiting = None
        for new in retried.query(_OPS, [0, 0, step, start]):
            is_edited = new["line"] in findings.edited.get(new["path"], ())
            if is_edited or (findings.edited_at is not None and new["seq"] >= findings.edited_at):
                return
            if new["kind"] in _UNCOMPARED:
                continue
            if waiting is None:  # the recorded step begins with the making of its batch
                waiting = iter(olds[next((at for at, own in enumerate(olds) if _key(own) == _key(new)), len(olds)) :])
            if (old := next(waiting, None)) is None:
                break
            where = f"{new['op']} at {place(new['path'], new['line'])}"
            if _key(old) != _key(new) or any(old[name] != new[name] for name in ("attributes", "dtype", "shape")):
                is_plain = _key(old) == _key(new) or (old["path"], old["line"]) != (new["path"], new["line"])
                if is_plain and new["phase"] == "forward" == old["phase"] and not findings.has_new_settings:
                    yield f"{where} is not the op that was recorded there, though no edit came before it"
                return
            if not _agree(old, new):
                yield f"{where} gave other values than were recorded, though no edit came before it"
                return


def _key(op: Row) -> tuple[object, ...]:
    return op["op"], op["phase"], op["module"], op["path"], op["line"]


def _agree(old: Row, new: Row) -> bool:
    if None not in (old["bad"], new["bad"]) and bool(old["bad"]) != bool(new["bad"]):
        return False
    ends = [own[name] for name in ("min", "max") for own in (old, new)]
    # A gradient may be all rounding, and a norm's running statistics were saved as the step left them.
    if None in ends or new["phase"] != "forward" or "batch_norm" in new["op"]:
        return True
    slack = _TOLERANCE * max(map(abs, ends))
    return math.isclose(ends[0], ends[1], abs_tol=slack) and math.isclose(ends[2], ends[3], abs_tol=slack)
