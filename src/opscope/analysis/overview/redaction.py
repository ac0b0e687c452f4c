"""Takes the values out of an overview: elements, ranges, magnitudes and losses. Shapes, counts and positions stay."""

from collections.abc import Callable
from dataclasses import replace

from opscope.analysis import wording
from opscope.analysis.diff.results import Change, Diff, Parting
from opscope.analysis.inspection.index import Index
from opscope.analysis.overview.results import Overview
from opscope.recording.reader import Reader


def without_values(whole: Overview, index: Index) -> Overview:
    with wording.values_blanked():
        why = index.why_in(None)
    cut = _message_cutter(index.reader)
    why = replace(why, summary=cut(why.summary), gaps=list(map(cut, whole.why.gaps)), elements=[], trend=[])
    error = whole.info.error and cut(whole.info.error)
    return replace(
        whole,
        why=why,
        info=replace(whole.info, error=error, gaps=list(map(cut, whole.info.gaps))),
        has_values=False,
        path=[replace(stop, min=None, max=None) for stop in whole.path],
        heat_maps=[replace(grid, cells=None, min=None, max=None) for grid in whole.heat_maps if any(grid.bad)],
        origin=None,
        whole=None,
        training=replace(whole.training, charts=[]),
        modules=[],
        overflow=[],
        underflow=[],
        listings=[
            replace(listing, lines=[replace(line, magnitude=None) for line in listing.lines])
            for listing in whole.listings
        ],
        ops=[replace(op, min=None, max=None) for op in whole.ops],
        ranks=[replace(rank, loss=None) for rank in whole.ranks],
    )


def diff_without_values(compare: Callable[[], Diff], *readers: Reader) -> Diff:
    cut = _message_cutter(*readers)
    with wording.values_blanked():
        diff = compare()
        return replace(
            diff,
            summary=cut(diff.summary),
            first=diff.first and _parting_without_values(diff.first),
            others=[_parting_without_values(other) for other in diff.others],
            path=[replace(stage, error=None) for stage in diff.path],
            growth=[],
            gaps=list(map(cut, diff.gaps)),
        )


def _parting_without_values(parting: Parting) -> Parting:
    changes = [
        Change(row.name, *(side if side is None else wording.attribute(row.name, side) for side in (row.a, row.b)))
        for row in parting.changes
    ]
    return replace(parting, changes=changes, figures=[], error=None, input_error=None)


def _message_cutter(*readers: Reader) -> Callable[[str], str]:
    """What capture worded may quote an exception, whose message follows a colon and can quote a tensor."""
    facts = [part.facts for reader in readers for part in reader.parts]
    recorded = [own.get("error") or "" for own in facts]
    recorded += [gap["text"] for own in facts for gap in own.get("gaps", ())]
    recorded += [alarm["reason"] for own in facts for alarm in own.get("alarms", ())]
    recorded += [row["doubt"] or "" for reader in readers for row in reader.query("SELECT DISTINCT doubt FROM flows")]
    quotes = sorted({text for text in recorded if ": " in text}, key=len, reverse=True)

    def cut(text: str) -> str:
        for quote in quotes:
            lead = quote.partition(": ")[0]
            text = text.replace(quote, lead + ")" * (lead.count("(") - lead.count(")")))
        return text

    return cut
