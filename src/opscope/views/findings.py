"""Draws what `opscope check` found, and what it looked for."""

from collections.abc import Iterator

from rich.text import Text

from opscope.analysis.results import Checked, Finding
from opscope.recording.phrases import count, place
from opscope.views.prose import draw_excerpt, wrapped
from opscope.views.text import plain


def draw_findings(findings: list[Finding], checks: list[Checked], width: int | None) -> Iterator[Text]:
    for finding in findings:
        style = "bold red" if finding.certainty == "certain" else "bold yellow"
        yield Text()
        yield from wrapped(plain(f"{finding.id} ({finding.certainty}) at {_where(finding)}", style), width, "")
        yield from draw_excerpt(finding.source) if finding.source else ()
        yield from wrapped(plain(finding.text), width)
        yield from wrapped(plain(finding.remedy, "green"), width)
    if checks:
        yield Text()
        for sentence in coverage_sentences(findings, checks):
            yield from wrapped(plain(sentence, "dim" if findings else ""), width, "")


def _where(finding: Finding) -> str:
    library = finding.library_frame
    is_deeper = library and (library.file, library.line) != (finding.file, finding.line)
    inside = f", in {place(library.file, library.line)}" if library and is_deeper else ""
    return place(finding.file, finding.line) + inside


def coverage_sentences(findings: list[Finding], checks: list[Checked]) -> Iterator[str]:
    found = {finding.id for finding in findings}
    if quiet := [own.id for own in checks if own.looked and own.id not in found]:
        yield f"{'Also checked' if findings else 'No findings. Checked'}: {', '.join(quiet)}."
    for looked, heading in ((True, "Checked in part"), (False, "Not checked")):
        for note in dict.fromkeys(own.note for own in checks if own.looked == looked and own.note):
            ids = ", ".join(own.id for own in checks if (own.looked, own.note) == (looked, note))
            yield f"{heading}: {ids} ({note})."
    if silenced := [own for own in checks if own.silenced]:
        total = count(sum(own.silenced for own in silenced), "finding")
        yield f"Comments silence {total}: {', '.join(own.id for own in silenced)}."
    if findings:
        yield f"If a finding is meant, end its line with: # opscope: ignore[{findings[0].id}]"
