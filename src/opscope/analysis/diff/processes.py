"""Compares one process of run A with one of run B."""

import numpy as np

from opscope.analysis.catalog import Catalog
from opscope.analysis.diff import growth
from opscope.analysis.diff.causes import Root
from opscope.analysis.diff.distance import Tolerance
from opscope.analysis.diff.events import Array, Events
from opscope.analysis.diff.matching import Matching, State
from opscope.analysis.diff.outcome import MOST_PARTINGS, Outcome, spans, without_values
from opscope.analysis.diff.parting import Narrator
from opscope.analysis.diff.ports.kinship import Kinship, is_port
from opscope.analysis.diff.ports.outcome import compare_port
from opscope.analysis.diff.relevance import Relevance
from opscope.analysis.diff.results import Cause, Counts
from opscope.analysis.diff.search import Search
from opscope.analysis.wording import percent
from opscope.recording.phrases import count
from opscope.recording.vocabulary import Phase

_INHERITED = (Cause.DTYPE, Cause.RANDOM, Cause.WEIGHT, Cause.INPUT, Cause.COLLECTIVE, Cause.EARLIER, Cause.KERNEL)
# Ops are paired wrongly where a program loads its weights in another order, or spells a function in other ops.
_FROM_OTHER_LOADING = (Cause.WEIGHT, Cause.INPUT, Cause.OPERANDS)
_FROM_OTHER_SPELLING = (Cause.OP, Cause.EXTRA_OP, Cause.OPERANDS, Cause.SHAPE)


def compare(a: Catalog, b: Catalog, steps: range, tolerance: Tolerance | None) -> Outcome:
    if guarded := [run for run, catalog in (("A", a), ("B", b)) if catalog.part.is_guarded]:
        # A replay begins in the middle of the program, so its first ops would be taken for a difference.
        doubts = [f"{run} was recorded in guard mode, and diff needs trace mode" for run in guarded]
        return Outcome(Counts(), [], doubts)
    events = Events(a, b, steps)
    if tolerance and is_port(a.part, b.part):
        return compare_port(events, tolerance)
    matching = Matching(events, tolerance)
    if tolerance is None or not (kinship := Kinship(matching)).has_values:
        return _op_by_op(matching)
    if kinship.is_rewritten and not any(kinship.keeps_its_ops):
        return compare_port(events, tolerance)
    outcome = _op_by_op(matching)
    cause = outcome.partings[0].cause if outcome.partings else None
    if kinship.is_rewritten and (cause in _FROM_OTHER_LOADING or not (cause or all(kinship.keeps_its_ops))):
        return compare_port(events, tolerance)
    if cause in _FROM_OTHER_SPELLING and not all(kinship.keeps_its_ops):
        by_value = compare_port(events, tolerance)
        # Naming the two ops that move the elements says as much as calling it a layout.
        if by_value.partings and (cause, by_value.partings[0].cause) != (Cause.OP, Cause.LAYOUT):
            return by_value
    return outcome


def _op_by_op(matching: Matching) -> Outcome:
    events = matching.events
    relevance = Relevance(matching)
    narrator = Narrator(matching, relevance)
    outcome = Outcome(matching.counts(), np.unique(events.step[matching.in_both]).tolist(), _not_compared(matching))
    if roots := _distinct(Search(matching, relevance), events):
        outcome.partings = [narrator.parting(root) for root in roots]
        outcome.path = growth.path_from(matching, roots[0].shown)
        outcome.growth = growth.over_steps(matching, int(events.step[roots[0].shown]))
        outcome.notes = _passed_over(matching, relevance, roots[0].shown)
    else:
        outcome.doubts += _not_matched(matching, relevance)
        outcome.notes = _passed_over(matching, relevance, events.count_a)
        outcome.notes += _lone_draws(matching)
        if matching.error.any() and matching.tolerance:
            outcome.growth = growth.over_steps(matching, 0)
    return outcome


def _distinct(search: Search, events: Events) -> list[Root]:
    """One for each line, and one for all the draws, say, that follow from a single seed."""
    found: dict[object, Root] = {}
    for root in search.roots():
        event = max(root.a, root.b)
        facts, site = events.facts(event), events.record(event)
        # Once values have parted, they no longer correct a wrong pair.
        is_rewritten = root.cause == Cause.OP and facts.inner_texts != events.facts(root.a).inner_texts
        is_unsure = is_rewritten or root.cause == Cause.OPERANDS
        if not (found and (is_unsure or facts.phase == Phase.BACKWARD or root.cause == Cause.EARLIER)):
            place = site.file, site.line, site.library_frame
            found.setdefault(root.cause if root.cause in _INHERITED else place, root)
        if len(found) == MOST_PARTINGS:
            break
    return list(found.values())


def _not_compared(matching: Matching) -> list[str]:
    events, doubts = matching.events, []
    for run, is_own in (("A", ~events.in_b), ("B", events.in_b)):
        if own_steps := np.unique(events.step[is_own & ~matching.in_both & ~matching.is_ahead]).tolist():
            doubts.append(f"only {run} has {spans(own_steps, 'step')}")
    return doubts + without_values(events, matching.tolerance)


def _not_matched(matching: Matching, relevance: Relevance) -> list[str]:
    events, doubts = matching.events, []
    if len(strays := relevance.unaccounted()):
        run = "AB"[bool(events.in_b[strays[0]])]
        doubts.append(f"only {run} runs {events.place(strays[0])}, and nothing that both runs compute depends on it")
    computes = matching.in_both & events.is_measured & ~events.are(lambda site: site.only_moves) & ~events.is_read_out
    shares = [(matching.is_compared & side).sum() / side.sum() for side in _sides(events, computes) if side.any()]
    if matching.in_both.any() and max(shares, default=0) < 0.5:
        doubts.append("most of the ops could not be matched with one of the other run, or have no values")
    return doubts


def _lone_draws(matching: Matching) -> list[str]:
    """Dropout that one run has left on can stay within a wide tolerance."""
    events = matching.events
    is_lone = (matching.state == State.ALONE) & matching.in_both & events.has_reader & (events.size > 1)
    lone = np.flatnonzero(is_lone & events.are(lambda site: site.draws and site.module and not site.builds))
    return [
        f"only {'AB'[bool(events.in_b[event])]} draws at {events.place(event)}, as after a missing eval()"
        for event in lone[:1]
    ]


def _sides(events: Events, chosen: Array) -> tuple[Array, Array]:
    return chosen & ~events.in_b, chosen & events.in_b


def _passed_over(matching: Matching, relevance: Relevance, end: int) -> list[str]:
    """The differences before the event `end` of run A, which did not decide the verdict."""
    found = np.flatnonzero(matching.state[:end] == State.DIFFERS)
    if not len(found):
        return []
    notes, is_harmless = [], relevance.is_harmless[found]
    earlier = "earlier " * (end < matching.events.count_a)
    if len(harmless := found[is_harmless]):
        notes.append(
            f"{count(len(harmless), earlier + 'result')} differed but went unused, or led to results that agree; "
            f"the first is {matching.events.place(harmless[0])} in A"
        )
    if len(rest := found[~is_harmless]):
        worst = rest[matching.error[rest].argmax()]
        why = "passed the tolerance by rounding" if matching.tolerance else "differed without lasting"
        size = f" by {percent(matching.error[worst])}" if np.isfinite(matching.error[worst]) else ""
        notes.append(
            f"{count(len(rest), earlier + 'result')} {why}, or only in logging; "
            f"{matching.events.place(worst)} in A differs most{size}"
        )
    return notes
