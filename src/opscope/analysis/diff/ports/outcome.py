"""Compares the process of a model with that of its port."""

from dataclasses import dataclass

import numpy as np

from opscope.analysis.diff import growth
from opscope.analysis.diff.distance import Tolerance
from opscope.analysis.diff.events import Array, Events
from opscope.analysis.diff.functions.recogniser import Recogniser
from opscope.analysis.diff.outcome import MOST_PARTINGS, Outcome, without_values
from opscope.analysis.diff.parting import figures
from opscope.analysis.diff.ports.levels import RELATED, Levels
from opscope.analysis.diff.ports.search import Finding, PortSearch
from opscope.analysis.diff.ports.twins import Twins
from opscope.analysis.diff.results import Cause, Counts, Parting
from opscope.recording.phrases import count
from opscope.recording.vocabulary import Kind

_MOST_NOTES = 3


@dataclass
class _Pairs:
    events: Events
    partner: Array
    error: Array
    is_compared: Array
    agrees: Array
    differs: Array


def compare_port(events: Events, tolerance: Tolerance) -> Outcome:
    if not all(np.isfinite(events.sketch[0][side]).any() for side in (events.in_b, ~events.in_b)):
        return Outcome(Counts(), [], ["a port is compared by its values, so both runs need --detail stats"])
    levels = Levels(Twins(events, tolerance))
    search, pairs = PortSearch(levels, Recogniser(events)), _pairs(levels)
    in_a, is_compared = ~events.in_b, pairs.is_compared
    sides = (in_a & is_compared, in_a & is_compared, in_a & pairs.differs, in_a & ~is_compared, ~in_a & ~is_compared)
    steps = np.unique(events.step[in_a & is_compared]).tolist()
    outcome = Outcome(Counts(*(int(chosen.sum()) for chosen in sides)), steps, without_values(events, tolerance))
    if partings := search.partings():
        outcome.partings = [_parting(events, each) for each in _distinct(partings)]
        start = partings[0].reason.results[0]
        outcome.path = growth.path_from(pairs, start) if is_compared[start] else []
        outcome.growth = growth.over_steps(pairs, int(events.step[start]))
    else:
        doubts, outcome.notes = _not_shared(levels)
        outcome.doubts += doubts
        outcome.growth = growth.over_steps(pairs, 0)
        if rearranged := int((in_a & levels.twins.is_rearranged & levels.computes).sum()):
            outcome.notes.append(
                f"{count(rearranged, 'result')} had another layout in B, so only norm, mean and range were compared"
            )
    said = {parting.explanation for parting in outcome.partings}
    slight = {reason.explanation: reason for reason in search.slight_changes()[::-1] if reason.explanation not in said}
    outcome.notes += [
        f"the runs differ within the tolerance at {events.place(reason.b)} in B. {text.removesuffix('.')}"
        for text, reason in sorted(slight.items(), key=lambda item: item[1].a)[:_MOST_NOTES]
    ]
    return outcome


def _distinct(partings: list[Finding]) -> list[Finding]:
    """The first, and later options that differ. The same slip in each layer is one."""
    found = {partings[0].reason.explanation: partings[0]}
    for each in partings:
        if each.reason.cause == Cause.ATTRIBUTE and each.reason.changes:
            found.setdefault(each.reason.explanation, each)
    return list(found.values())[:MOST_PARTINGS]


def _pairs(levels: Levels) -> _Pairs:
    """A near twin on the way to one that agrees is some other quantity, such as a variance without its epsilon."""
    twins, is_beyond = levels.twins, levels.is_beyond
    differs = ~twins.agrees & (twins.error < RELATED) & is_beyond & is_beyond[twins.partner] & twins.is_telling
    is_compared = twins.agrees | differs
    return _Pairs(
        levels.events, twins.partner, np.where(is_compared, twins.error, 0), is_compared, twins.agrees, differs
    )


def _parting(events: Events, finding: Finding) -> Parting:
    reason = finding.reason
    return Parting(
        a=None if reason.lacks == "A" else events.record(reason.a),
        b=None if reason.lacks == "B" else events.record(reason.b),
        cause=reason.cause,
        explanation=reason.explanation,
        details=reason.details,
        changes=reason.changes,
        figures=[] if reason.may_be_unlike and finding.error is None else figures(events, *reason.results),
        error=finding.error,
        input_error=finding.before,
        source_a=events.excerpts(reason.a),
        source_b=events.excerpts(reason.b),
    )


def _not_shared(levels: Levels) -> tuple[list[str], list[str]]:
    """Why the runs cannot be called the same, though they part nowhere, and what was passed over as logging."""
    events, twins = levels.events, levels.twins
    is_proof = levels.computes & twins.agrees & (events.is_deep if events.is_deep.any() else True)
    if not is_proof.any():
        return ["the runs compute no value in common, so give both the same weights and the same batch"], []
    # A pass that builds a model from random weights shares at most the batch.
    shared_inputs = np.bincount(events.reader[levels.is_anchored[events.source]], minlength=events.count)
    is_real = is_proof | (events.are(lambda site: site.kind == Kind.MATMUL) & (shared_inputs > 1))
    is_real = events.spread(is_real, (events.roundoff > 0)[events.reader])
    is_lone = levels.computes & levels.is_beyond & is_real & ~events.are(lambda site: site.initialises)
    is_lone &= ~np.isin(events.site, events.site[levels.computes & ~levels.is_beyond & events.from_gradient])
    # What only leads to a statistic is logging, and what a gradient has used is judged by that gradient.
    is_kept = (events.size >= events.largest_input(events.size).clip(2)) & levels.is_last & (events.min != events.max)
    if any(site.trains for site in events.sites):
        is_kept &= events.from_gradient | ~events.is_aside
    is_kept |= events.are(lambda site: site.makes_activation) & ~events.from_gradient
    counts = events.spread(is_lone & is_kept, is_lone[events.source] | ~levels.computes[events.source], backwards=True)
    is_metric = events.spread(is_real, ~is_real[events.reader]) & ~is_real & ~twins.agrees & (events.roundoff > 0)
    is_logged = is_lone | (is_metric & events.are(lambda site: not (site.only_moves or site.slot)))
    is_logged &= levels.is_last & (events.size == 1) & ~events.from_gradient
    doubts = [
        f"only {run} has the result of {events.place(event)} in step {events.step[event]}, and what follows from it"
        for run, event in _first_of_each(events, is_lone & counts)
    ]
    return doubts, [
        f"only {run} has the number from {events.place(event)}, which is taken for logging"
        for run, event in _first_of_each(events, is_logged)
    ]


def _first_of_each(events: Events, chosen: Array) -> list[tuple[str, int]]:
    sides = ("A", ~events.in_b), ("B", events.in_b)
    return [(run, event) for run, side in sides for event in np.flatnonzero(chosen & side)[:1].tolist()]
