"""Runs each check on a recording of `opscope check`, and keeps one finding for each cause."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from opscope.analysis.catalog import Catalog
from opscope.analysis.checks.batch_mixing import batch_mixing
from opscope.analysis.checks.dead_units import dead_units
from opscope.analysis.checks.grad_clearing import grad_clearing
from opscope.analysis.checks.gradient_cut import gradient_cut
from opscope.analysis.checks.hidden_non_finite import hidden_non_finite
from opscope.analysis.checks.loss_broadcast import loss_broadcast
from opscope.analysis.checks.loss_spike import loss_spike
from opscope.analysis.checks.param_not_optimized import param_not_optimized
from opscope.analysis.checks.repeated_randomness import repeated_randomness
from opscope.analysis.checks.softmax_misuse import softmax_misuse
from opscope.analysis.checks.update_rounded_away import update_rounded_away
from opscope.analysis.checks.wrong_mode import wrong_mode
from opscope.analysis.results import Checked, Finding
from opscope.analysis.training.run import Run
from opscope.recording.errors import OpscopeError, surprises
from opscope.recording.parts import Part
from opscope.recording.reader import Reader

_SILENCER = re.compile(r"#\s*opscope\s*:\s*ignore\s*\[([^\]]*)\]", re.IGNORECASE)
_MOST_PROCESSES = 8


class Check(NamedTuple):
    find: Callable[[Run], Iterator[Finding]]
    most: int = 3  # 1, where its findings nearly always have one cause
    explained_by: str | None = None

    @property
    def id(self) -> str:
        return self.find.__name__


CHECKS = [
    Check(gradient_cut),
    Check(grad_clearing, most=1),
    Check(param_not_optimized, explained_by="grad_clearing"),
    Check(loss_broadcast),
    Check(softmax_misuse),
    Check(batch_mixing, most=1),
    Check(update_rounded_away, most=1),
    Check(dead_units, most=1),
    Check(wrong_mode, most=1),
    Check(repeated_randomness, most=1),
    Check(hidden_non_finite),
    Check(loss_spike, most=1, explained_by="hidden_non_finite"),
]


def look_for_findings(reader: Reader, parts: list[Part]) -> tuple[list[Finding], list[Checked]]:
    """The ranks of a job run one program, so the lowest stands for them all."""
    lowest = {part.attempt: part for part in sorted(parts, key=lambda part: -part.rank) if part.facts.get("ops")}
    findings: dict[tuple[str, str | None, int | None], Finding] = {}
    checked = {check.id: Checked(check.id, False, "no op was recorded") for check in CHECKS}
    for attempt in sorted(lowest)[:_MOST_PROCESSES]:
        run = Run(Catalog(reader, lowest[attempt]))
        for check in CHECKS:
            found, outcome = _look(run, check)
            if not any(key[0] == check.explained_by for key in findings):
                findings = {(own.id, own.file, own.line): own for own in found} | findings
            checked[check.id] = checked[check.id] if checked[check.id].looked else outcome
    if len(lowest) > _MOST_PROCESSES:
        checked = {
            id: replace(own, note=f"only in the first {_MOST_PROCESSES} attempts") if own.looked else own
            for id, own in checked.items()
        }
    order = list(checked)
    ranked = sorted(findings.values(), key=lambda own: (own.certainty != "certain", order.index(own.id), own.seq))
    return ranked, list(checked.values())


def _look(run: Run, check: Check) -> tuple[list[Finding], Checked]:
    run.left_out = None
    by_line: dict[tuple[str | None, int | None], Finding] = {}
    try:
        with surprises("the recording"):  # one check's failure must not cost the others, or the verdict
            for finding in check.find(run):
                by_line.setdefault((finding.file, finding.line), replace(finding, id=check.id))
    except OpscopeError as reason:
        return [], Checked(check.id, False, str(reason))
    heard = [finding for finding in by_line.values() if not _is_silenced(finding)]
    return heard[: check.most], Checked(check.id, True, run.left_out, len(by_line) - len(heard))


def _is_silenced(finding: Finding) -> bool:
    lists = (ids for line in (finding.source.lines if finding.source else ()) for ids in _SILENCER.findall(line))
    return any(finding.id in re.findall(r"\w+", ids.lower().replace("-", "_")) for ids in lists)
