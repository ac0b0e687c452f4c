"""Takes the values out of an overview: elements, ranges, magnitudes and losses. Shapes, counts and positions stay."""

import re
from collections.abc import Iterable
from dataclasses import replace

from opscope.analysis.diff.results import Change, Diff, Parting
from opscope.analysis.overview.results import Overview

_HIDDEN = "…"
# Any number is a value unless it is known not to be. A value is never written as a bare 0 or 1, but as 0.0 or 1.0.
_NUMBERS = re.compile(
    r"""(?P<kept>
        \[-?\d+(?:,\ -?\d+)*\]
      | \b(?:step|rank|attempt|iteration|module|largest\ \w+\ is)\ \d[\d.e+]*
      | (?:\d[\d,]*\ of\ )?\d[\d,]*\ (?:element|step|op|update|rank|class|NaN|[+-]Inf)
      | [^\W\d][\w.@/:]*
      | (?<!to\ )-?[01](?![\d]|[.,]\d|e[-+]?\d|\ to\ )
    ) | [-+]?\d(?:[\d,]*\d)?(?:\.\d+)?(?:e[-+]?\d+)?""",
    re.VERBOSE,
)
_FRACTIONS = re.compile(r"(?<![\w.])-?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]?\d+)(?!\.?\w)")


def without_numbers(text: str) -> str:
    return _NUMBERS.sub(lambda match: match["kept"] or _HIDDEN, text)


def without_values(whole: Overview, errors: Iterable[str]) -> Overview:
    """An exception's message can quote a tensor, so only its type stays. Gaps count rows and steps in whole numbers."""
    errors = sorted(set(errors), key=len, reverse=True)

    def without_errors(text: str) -> str:
        for error in errors:
            text = text.replace(error, re.split(r"[^\w.]", error)[0])
        return _FRACTIONS.sub(_HIDDEN, text)

    why = replace(
        whole.why,
        summary=without_errors(whole.why.summary),
        mechanism=whole.why.mechanism and without_numbers(whole.why.mechanism),
        details=[without_numbers(detail) for detail in whole.why.details],
        gaps=[without_errors(gap) for gap in whole.why.gaps],
        elements=[],
        trend=[],
    )
    error = whole.info.error and without_errors(whole.info.error)
    return replace(
        whole,
        why=why,
        info=replace(whole.info, error=error, gaps=[without_errors(gap) for gap in whole.info.gaps]),
        has_values=False,
        path=[replace(stop, min=None, max=None) for stop in whole.path],
        heat_maps=[replace(grid, cells=None, min=None, max=None) for grid in whole.heat_maps if any(grid.bad)],
        origin=None,
        whole=None,
        loss=None,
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


def diff_without_values(diff: Diff) -> Diff:
    return replace(
        diff,
        summary=without_numbers(diff.summary),
        first=diff.first and _parting_without_values(diff.first),
        others=[_parting_without_values(other) for other in diff.others],
        path=[replace(stage, error=None) for stage in diff.path],
        growth=[],
        gaps=[without_numbers(gap) for gap in diff.gaps],
        notes=[without_numbers(note) for note in diff.notes],
    )


def _parting_without_values(parting: Parting) -> Parting:
    """A number among an op's attributes may have been read out of a tensor."""
    changes = [
        Change(change.name, *(side if side is None else without_numbers(str(side)) for side in (change.a, change.b)))
        for change in parting.changes
    ]
    explanation, details = without_numbers(parting.explanation), list(map(without_numbers, parting.details))
    return replace(
        parting, explanation=explanation, details=details, changes=changes, figures=[], error=None, input_error=None
    )
