"""Works out what differs at a pair of ops whose results do, though no earlier pair accounts for it."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from opscope.analysis.diff.events import NONE, Events
from opscope.analysis.diff.matching import Matching, State, is_same_op
from opscope.analysis.diff.relevance import JUMP, Relevance
from opscope.analysis.diff.results import Cause, Change
from opscope.recording.vocabulary import COMPILED, Kind, Phase

# These say where a result lives or what its types are, which is compared apart, or only name it.
_INCIDENTAL = re.compile(
    "device|layout|pin_memory|memory_format|non_blocking|shared_name|debug_name|weak_type|half_to_float|grad_[abxy]"
    "|T[a-z]*|(Src|Dst)T|U|Index|(.*_)?d?type"
)
_EXTENTS = {"size", "shape", "new_sizes"}
_LONGEST_KEY = 4
_NEARER = 3.0
_MOST_VISITED = 2000
_MOST_INPUTS = 64


class Root(NamedTuple):
    """`a` or `b` is NONE for an op that only the other run has. `shown` is the event of A whose pair first differs.

    `strays` are the unmatched ops that lead to it.
    """

    a: int
    b: int
    cause: Cause
    shown: int
    strays: tuple[int, ...] = ()


class _Inputs(NamedTuple):
    """The inputs of two ops: those that agree, and those of each that the other lacks."""

    pairs: list[tuple[int, int]]
    only_a: list[int]
    only_b: list[int]
    are_in_order: bool


class Roots:
    def __init__(self, matching: Matching, relevance: Relevance) -> None:
        self._matching, self._events, self._relevance = matching, matching.events, relevance

    def at(self, shown: int) -> Root:
        root = self._at(shown)
        events, ops = self._events, [own for own in (root.a, root.b, *root.strays) if own != NONE]
        # A run that has some other op of its own here is another program, whatever was compiled.
        sides = [[own for own in ops if events.in_b[own] == side] for side in (False, True)]
        a, b = (own[0] if own and all(events.facts(op).op == COMPILED for op in own) else NONE for own in sides)
        return root if a == b == NONE else Root(a, b, Cause.COMPILED, shown, root.strays)

    def _at(self, shown: int) -> Root:
        a, b = shown, int(self._matching.partner[shown])
        inputs = self._inputs(a, b)
        if self.has_own_reason(a):
            return Root(a, b, self._cause(a, b, inputs), shown)
        if self._overflows(a, b):
            return Root(a, b, Cause.DTYPE, shown)
        strays_a, strays_b = self._strays(inputs.only_a), self._strays(inputs.only_b)
        if not (strays_a or strays_b):
            if reshaped := self._where_shapes_part(a, b, inputs):
                return Root(*reshaped, Cause.SHAPE, shown)
            return Root(a, b, self._cause(a, b, inputs), shown)
        strays = (*strays_a, *strays_b)
        if strays_a and strays_b:
            a, b = self._junction(strays_a), self._junction(strays_b)
        elif is_same_op(self._events.facts(a), self._events.facts(b)):
            return self._one_sided(shown, strays, inputs.only_b if strays_a else inputs.only_a)
        return Root(a, b, self._cause(a, b, self._inputs(a, b)), shown, strays)

    def _overflows(self, a: int, b: int) -> bool:
        """Whether the same op, on finite inputs that are near, has run out of range in the narrower dtype."""
        events, one, other = self._events, self._events.facts(a), self._events.facts(b)
        if not (self._matching.tolerance and is_same_op(one, other) and one.dtype != other.dtype):
            return False
        is_unlike = math.isinf(self._matching.error[a]) and events.size[a] == events.size[b]
        is_given_any = any((counts[events.inputs(a) + events.inputs(b)] > 0).any() for counts in events.non_finite)
        return bool(
            is_unlike and not is_given_any and self._relevance.input_error[a] <= JUMP * events.roundoff[[a, b]].max()
        )

    def has_own_reason(self, a: int) -> bool:
        """Whether a real number that it was given differs, which no difference in its inputs would explain."""
        b = int(self._matching.partner[a])
        changes = self.changed_attributes(a, b) if is_same_op(self._events.facts(a), self._events.facts(b)) else []
        return any(isinstance(change.a, float) and isinstance(change.b, float) for change in changes)

    def changed_attributes(self, a: int, b: int) -> list[Change]:
        one, other = self._events.attributes(a), self._events.attributes(b)
        if self._events.facts(a).op != self._events.facts(b).op and len(one) == len(other):
            other = dict(zip(one, other.values(), strict=True))  # the form for lists has other names for them
        # A number that was rounded to the op's dtype is no other number.
        slack = 2 * max(self._events.roundoff[[a, b]]) if self._matching.tolerance else 0.0
        return [
            Change(name, one.get(name), other.get(name))
            for name in one | other
            if not is_incidental(name) and not _is_close(one.get(name), other.get(name), slack)
        ]

    def unlike_inputs(self, a: int, b: int) -> tuple[list[int], list[int]]:
        inputs = self._inputs(a, b)
        return inputs.only_a, inputs.only_b

    def _cause(self, a: int, b: int, inputs: _Inputs) -> Cause:
        events, is_exact = self._events, self._matching.tolerance is None
        one, other = events.facts(a), events.facts(b)
        changed = {change.name for change in self.changed_attributes(a, b)}
        if one.is_collective:
            return Cause.COLLECTIVE
        if not is_same_op(one, other):
            return Cause.OP
        if one.dtype != other.dtype and (is_exact or not (one.roundoff and other.roundoff)):
            return Cause.DTYPE
        if events.shape[a] != events.shape[b] and changed <= _EXTENTS and not (inputs.only_a or inputs.only_b):
            return Cause.SHAPE
        if one.kind == Kind.INPUT or (one.kind == Kind.VIEW and not (events.has_input[a] or events.lacks_input[a])):
            return self._cause_of_entry(a)
        makes_key = one.draws and not one.roundoff and events.size[a] <= _LONGEST_KEY
        if changed and not makes_key and not all("seed" in name for name in changed):
            return Cause.ATTRIBUTE
        if events.lacks_input[a] or events.lacks_input[b]:
            return Cause.EARLIER
        if one.draws and not events.roundoff[inputs.only_a].any():
            return Cause.WEIGHT if is_weight(events, a) else Cause.RANDOM
        if inputs.only_a or inputs.only_b or not inputs.are_in_order:
            return Cause.OPERANDS
        if one.dtype != other.dtype:
            return Cause.DTYPE if math.isinf(self._matching.error[a]) else Cause.AMPLIFIED
        is_rounded = any(events.fingerprint[left] != events.fingerprint[right] for left, right in inputs.pairs)
        return Cause.AMPLIFIED if is_rounded else Cause.KERNEL

    def _cause_of_entry(self, event: int) -> Cause:
        events = self._events
        first_step = events.step[events.count_a if events.in_b[event] else 0]
        catalog = events.catalog(event)
        is_fed = catalog.select("feeds", f"seq = {events.seq[event]}", columns="seq")
        if first_step and events.step[event] == first_step and not is_fed:
            return Cause.EARLIER
        return Cause.WEIGHT if is_weight(events, event) else Cause.INPUT

    def _one_sided(self, shown: int, strays: tuple[int, ...], instead: list[int]) -> Root:
        """Only one run has the `strays`. The other goes on with the inputs `instead`."""
        events, stray = self._events, self._junction(list(strays))
        facts, given = events.facts(stray), events.inputs(stray)
        other, cause = NONE, Cause.EXTRA_OP
        if facts.kind == Kind.CAST and given and events.facts(given[0]).dtype != facts.dtype:
            cause = Cause.DTYPE
        elif facts.only_moves and instead:
            goes_on = shown if events.in_b[stray] else int(self._matching.partner[shown])
            if (other := self._in_the_place_of(stray, instead[0], goes_on)) != NONE:
                is_reworded = is_same_op(facts, events.facts(other)) and self.changed_attributes(stray, other)
                cause = Cause.ATTRIBUTE if is_reworded else Cause.OP
        return Root(*((other, stray) if events.in_b[stray] else (stray, other)), cause, shown, strays)

    def _in_the_place_of(self, stray: int, given: int, goes_on: int) -> int:
        """The other run's way to lay the elements out: its op `given`, or rather the next if both runs share that."""
        events = self._events
        is_shared = any(
            events.shape[source] == events.shape[given] and self._matching.between([source], [given]).agrees[0]
            for source in events.inputs(stray)
        )
        return next(filter(self._rearranges, [goes_on, given] if is_shared else [given, goes_on]), NONE)

    def _rearranges(self, event: int) -> bool:
        events = self._events
        is_reshaped = any(events.shape[source] != events.shape[event] for source in events.inputs(event)[:1])
        return events.facts(event).only_moves and is_reshaped

    def _inputs(self, a: int, b: int) -> _Inputs:
        """With a tolerance, two inputs agree if they are much nearer than the results."""
        events, matching = self._events, self._matching
        left, right = self._measured_inputs(a), self._measured_inputs(b)
        apart = matching.between(np.repeat(left, len(right)), np.tile(right, len(left)))
        if matching.tolerance:
            agrees = apart.error * _NEARER <= min(matching.between([a], [b]).error[0], 1)
        else:  # a cast that loses nothing counts only if the result has another dtype too
            dtypes = [events.facts(one).dtype != events.facts(other).dtype for one in left for other in right]
            is_lossless = np.array(dtypes, bool) & (apart.error == 0) & (events.facts(a).dtype == events.facts(b).dtype)
            agrees = apart.agrees | is_lossless
        table = agrees.reshape(len(left), len(right))
        are_in_order = len(left) != len(right) or bool(table.diagonal().all())
        if are_in_order and len(left) == len(right):
            return _Inputs(list(zip(left, right, strict=True)), [], [], True)
        pairs = [(one, right[row.argmax()]) for one, row in zip(left, table, strict=True) if row.any()]
        only_a = [one for one, row in zip(left, table, strict=True) if not row.any()]
        only_b = [other for other, column in zip(right, table.T, strict=True) if not column.any()]
        return _Inputs(pairs, only_a, only_b, are_in_order)

    def _measured_inputs(self, event: int) -> list[int]:
        """An input with no value to compare stands for its own inputs."""
        found: list[int] = []
        waiting = self._events.inputs(event)[::-1]
        for _ in range(_MOST_VISITED):
            if not waiting or len(found) == _MOST_INPUTS:
                break
            if self._matching.state[source := waiting.pop()] == State.BLANK:
                waiting += self._events.inputs(source)[::-1]
            else:
                found.append(source)
        return found

    def _strays(self, inputs: list[int]) -> list[int]:
        """The ops behind these inputs that only their own run has, in order."""
        return sorted(event for event in self._uncompared_behind(inputs) if self._matching.state[event] == State.ALONE)

    def _uncompared_behind(self, ends: list[int]) -> set[int]:
        seen, waiting = set[int](), list(ends)
        while waiting and len(seen) < _MOST_VISITED:
            if (event := waiting.pop()) not in seen and not self._matching.is_compared[event]:
                seen.add(event)
                waiting += self._events.inputs(event)
        return seen

    def _junction(self, strays: list[int]) -> int:
        """Of the first to take in a tensor that the runs share, and not a key or a shape, the one with the largest."""
        events, state = self._events, self._matching.state

        def shared(event: int) -> int:
            sizes = [0]
            for source in self._measured_inputs(event):
                while state[source] == State.PASSES:
                    source = events.inputs(source)[0]
                if self._matching.is_compared[source] and events.roundoff[source]:
                    sizes.append(events.size[source])
            return max(sizes)

        sizes, follows = {event: shared(event) for event in strays}, set[int]()
        for event in sorted(self._uncompared_behind(strays)):
            if any(source in follows or sizes.get(source, 0) > 1 for source in events.inputs(event)):
                follows.add(event)
        firsts = [event for event in strays if event not in follows]
        return max(firsts, key=sizes.__getitem__) if any(sizes.values()) else strays[-1]

    def _where_shapes_part(self, a: int, b: int, inputs: _Inputs) -> tuple[int, int] | None:
        """The ops that first gave the same elements different shapes, if these two were handed such."""
        events, found = self._events, None
        pairs = inputs.pairs
        for _ in range(_MOST_VISITED):
            unlike = [(one, other) for one, other in pairs if events.shape[one] != events.shape[other]]
            if not unlike:
                break
            found = unlike[0]
            left, right = (events.inputs(event)[:1] for event in found)
            are_same = left and right and self._matching.between(left, right).agrees[0]
            pairs = [(left[0], right[0])] if are_same else []
        return found


def is_incidental(attribute: str) -> bool:
    return bool(_INCIDENTAL.fullmatch(attribute))


def is_weight(events: Events, event: int) -> bool:
    """Whether it initialises a model, or goes whole into an op that does, into a variable or into an update."""
    waiting = [event]
    for found in waiting:
        facts = events.facts(found)
        if facts.initialises or facts.phase == Phase.OPTIMIZER or facts.op == "AssignVariableOp":
            return True
        if len(waiting) < _MOST_INPUTS and (found == event or _only_scales(events, found)):
            readers = events.readers(found)
            waiting += readers[events.size[readers] == events.size[event]][:_MOST_INPUTS].tolist()
    return False


def _only_scales(events: Events, event: int) -> bool:
    facts = events.facts(event)
    is_unary = len(events.inputs(event)) == 1
    return is_unary and not facts.trains and (facts.only_moves or facts.kind == Kind.MUL)


def _is_close(one: Any, other: Any, slack: float) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=slack)
    return bool(one == other)
