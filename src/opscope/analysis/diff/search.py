"""Goes from the results that differ to the ops at which the runs part."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from opscope.analysis.diff.alignment import combined
from opscope.analysis.diff.causes import Root, Roots
from opscope.analysis.diff.events import Array
from opscope.analysis.diff.matching import Matching, State, is_same_op
from opscope.analysis.diff.relevance import JUMP, SMALL_JUMP, Relevance
from opscope.analysis.diff.results import Cause
from opscope.recording.vocabulary import Phase

_MOST_TRIED = 2000
_MOST_OTHERS_TRIED = 50
_LONGEST_PATH = 20_000


class Search:
    """Events are those of run A, and stand for their pairs."""

    def __init__(self, matching: Matching, relevance: Relevance) -> None:
        self._matching, self._events, self._relevance = matching, matching.events, relevance
        self._roots = Roots(matching, relevance)
        self._differs = matching.differs & ~self._events.in_b

    def roots(self) -> Iterator[Root]:
        """The first op at which the runs part, then any later ones that the first does not account for."""
        if self._differs.any():
            yield from self._tolerant() if self._matching.tolerance else self._exact()

    def _exact(self) -> Iterator[Root]:
        events, matching, relevance = self._events, self._matching, self._relevance
        matters = self._differs & ~relevance.is_harmless
        lasts = matters & ~relevance.fades & ~relevance.fades[matching.partner]
        symptom = self._first_of(lasts, matters)
        if symptom is None:
            return
        yield self._roots.at(self._earliest_ancestor(symptom))
        is_caused = events.largest_input(events.spread(matching.differs, ~matching.is_compared[events.reader]))
        is_fresh = lasts & ~is_caused & ~is_caused[matching.partner]
        for event in islice(self._at_each_site(is_fresh), _MOST_OTHERS_TRIED):
            if not self._is_logging(event):
                yield self._roots.at(event)

    def _tolerant(self) -> Iterator[Root]:
        relevance = self._relevance
        matters = self._differs & ~relevance.is_harmless
        has_found, symptom = False, self._first_of(matters & relevance.is_outcome)
        for event in self._at_each_site(matters & (relevance.jump >= SMALL_JUMP), relevance.shows):
            if self._is_logging(event):
                continue
            root = self._roots.at(event)
            # A cast regroups the sums of gradients. Once results are past the tolerance, nothing shows that they heal.
            is_late = symptom is not None and symptom < event and self._events.facts(event).phase == Phase.BACKWARD
            if is_late and root.cause in (Cause.EXTRA_OP, Cause.OP, Cause.OPERANDS):
                continue
            if root.cause != Cause.AMPLIFIED:
                has_found = True
                yield root
            elif not has_found and relevance.shows[event] and relevance.lasts[event] and relevance.jump[event] >= JUMP:
                has_found = True
                yield self._change_behind(event) or root
        if has_found or symptom is None:
            return
        if change := self._change_behind(symptom):
            yield change
        elif (lasting := self._first_of(matters & relevance.is_outcome & relevance.lasts)) is not None:
            yield self._change_behind(lasting) or self._rounding_behind(lasting)

    def _rounding_behind(self, symptom: int) -> Root:
        jump = self._relevance.jump
        steepest = max(self._worst_path(symptom), key=lambda event: jump[event])
        drift = Root(symptom, int(self._matching.partner[symptom]), Cause.DRIFT, symptom)
        return self._roots.at(steepest) if jump[steepest] >= JUMP else drift

    def _first_of(self, *choices: Array) -> int | None:
        """What looks like logging comes last, and counts only in a program whose results are not its weights."""
        logged = None
        for chosen in choices:
            for event in self._at_each_site(chosen):
                if not self._is_logging(event):
                    return event
                logged = event if logged is None else logged
        return None if self._relevance.has_training else logged

    def _at_each_site(self, chosen: Array, apart: Array | None = None) -> Iterator[int]:
        """The first chosen event of each pair of sites, and of each value of `apart`, in order."""
        events, found = self._events, np.flatnonzero(chosen)
        keys = combined(events.site[found], events.site[self._matching.partner[found]])
        _, firsts = np.unique(keys if apart is None else combined(keys, apart[found]), return_index=True)
        return map(int, found[np.sort(firsts)[:_MOST_TRIED]])

    def _is_logging(self, a: int) -> bool:
        """Whether each run merely reports something else here."""
        b = int(self._matching.partner[a])
        one, other = self._events.facts(a), self._events.facts(b)
        if one.inner_texts == other.inner_texts or not self._events.is_aside[[a, b]].all():
            return False
        only_a, only_b = self._roots.unlike_inputs(a, b)
        if self._events.size[a] > 1 and (self._matching.state[only_a + only_b] == State.ALONE).any():
            return False
        return bool(only_a or only_b) or not is_same_op(one, other)

    def _earliest_ancestor(self, event: int) -> int:
        """Of the differing results that it was computed from, in either run."""
        events, matching = self._events, self._matching
        while not self._roots.has_own_reason(event):
            pair = np.zeros(events.count, bool)
            pair[[event, matching.partner[event]]] = True
            within = ~matching.agrees[events.source] & (events.step[events.reader] <= events.step[event])
            found = np.flatnonzero(events.spread(pair, within, backwards=True) & matching.differs)
            earliest = int(np.minimum(found, matching.partner[found]).min())
            if earliest == event:
                break
            event = earliest
        return event

    def _change_behind(self, event: int) -> Root | None:
        """The first change in the program from which the error grew, though it was within the tolerance there."""
        for earlier in reversed(self._worst_path(event)):
            if self._relevance.jump[earlier] >= SMALL_JUMP:
                root = self._roots.at(earlier)
                if root.cause not in (Cause.AMPLIFIED, Cause.KERNEL):
                    return root
        return None

    def _worst_path(self, event: int) -> list[int]:
        """The compared events met by going back through the input with the largest error, until that is rounding."""
        events, matching, carried = self._events, self._matching, self._relevance.carried_error
        path: list[int] = []
        for _ in range(_LONGEST_PATH):
            inputs = events.inputs(event)
            if matching.is_compared[event]:
                other = int(matching.partner[event])
                if matching.error[event] <= 2 * max(events.roundoff[event], events.roundoff[other]) and path:
                    break
                path.append(min(event, other))
                inputs += events.inputs(other)
            if not inputs:
                break
            event = max(inputs, key=lambda source: carried[source])
        return path
