"""Works out how the tensors differ that both runs give to one function."""

import math
from collections.abc import Callable
from dataclasses import replace

from opscope.analysis.diff.causes import is_weight
from opscope.analysis.diff.events import NONE
from opscope.analysis.diff.expressions import Expressions
from opscope.analysis.diff.functions.function import Function
from opscope.analysis.diff.ports.levels import Levels
from opscope.analysis.diff.ports.reason import Reason, only_one_runs
from opscope.analysis.diff.ports.twins import NEAR
from opscope.analysis.diff.results import Cause
from opscope.recording.vocabulary import Kind

_MOST_VISITED = 200
_ROLES = ("queries", "keys", "values")
_ORDER_HINT = "Look for a reshape where a transpose is needed, or for channels first against channels last."
_SQUARE_HINT = (
    "It is square, so no shape shows that. PyTorch keeps a Linear's weight as [out, in], and Flax and Keras as "
    "[in, out]."
)

_Pairs = list[tuple[int, int]]


class Operands:
    """Values within `bound` are the same. `explain` is asked about two earlier ops, if the trail leads to such."""

    def __init__(self, levels: Levels, terms: Expressions, bound: float, explain: Callable[[int, int], Reason]) -> None:
        self._levels, self._twins, self._events = levels, levels.twins, levels.events
        self._terms, self._bound, self._explain = terms, bound, explain

    def of(self, a: Function, b: Function) -> Reason | None:
        pairs = [(one, other) for one in a.operands for other in b.operands if self._is_same(one, other)]
        only_a = [one for one in a.operands if all(one != pair[0] for pair in pairs)]
        only_b = [other for other in b.operands if all(other != pair[1] for pair in pairs)]
        here = Reason(Cause.OPERANDS, a.key, b.key, "", (a.result, b.result))
        if only_a and only_b:
            size = self._events.size
            alike = ((one, other) for one in only_a for other in only_b if size[one] == size[other])
            one, other = next(alike, (only_a[0], only_b[0]))
            return self._other_operand(here, one, other, (self._reader(a, one), self._reader(b, other)))
        if only_a or only_b:
            run, function, extra = ("A", a, only_a[0]) if only_a else ("B", b, only_b[0])
            if function.is_product and function.operands[2:] == [extra]:
                return replace(here, explanation=f"Only {run} adds a bias here.")
            text = f"It is given different tensors: only {run} reads {self._origin(extra)}."
            return replace(here, explanation=text, a=self._reader(a, extra), b=self._reader(b, extra))
        if a.name == "matmul":
            return self._layout_of_product(here, [pair for pair in pairs if pair[0] in a.operands[:2]])
        roles = [(a.operands.index(one), b.operands.index(other)) for one, other in pairs]
        moved = [(ours, theirs) for ours, theirs in roles if ours != theirs]
        if moved and len(roles) == len(a.operands) == len(b.operands) and a.name in ("attention", "sub", "div"):
            is_named = a.name == "attention" and len(roles) == len(_ROLES)
            details = [f"The {_ROLES[one]} of A are the {_ROLES[other]} of B." for one, other in moved[:1] if is_named]
            return replace(here, explanation="It is given the same tensors in another order.", details=details)
        activations = [pair for pair in pairs if not a.is_product or pair[0] == a.operands[0]]
        return next(filter(None, (self.rearranged(*pair) for pair in activations)), None)

    def rearranged(self, a: int, b: int) -> Reason | None:
        """If they hold the same elements, and were given the same shape in different orders."""
        events, twins = self._events, self._twins
        for one in reversed(self._terms.moves_behind(a)):
            for other in reversed(self._terms.moves_behind(b)):
                is_alike = events.shape[one] == events.shape[other] and twins.likeness(one, other) <= self._bound
                if is_alike and twins.in_order(one, other) >= NEAR:
                    text = f"Both runs give the same elements the shape {events.dimensions(one)}, but in another order."
                    return Reason(Cause.LAYOUT, one, other, text, (one, other), [_ORDER_HINT])
        ours, theirs = ([extent for extent in events.dimensions(own) if extent != 1] for own in (a, b))
        if ours != theirs and sorted(ours) == sorted(theirs) and twins.in_order(a, b) <= self._bound:
            text = f"The same elements, in the same order, have the shape {ours} in A and {theirs} in B."
            return Reason(Cause.LAYOUT, a, b, text, (a, b), [_ORDER_HINT])
        return None

    def other_elements(self, a: int, b: int) -> Reason:
        text = "The runs pick or join different elements here: look at the indices, the slices and their order."
        return Reason(Cause.OPERANDS, a, b, text, (a, b))

    def unshared_behind(self, event: int) -> list[int]:
        """It and the tensors before it that the other run lacks. If it can, it omits those that lead to a twin."""
        for errors in (self._levels.least_error, self._twins.error):
            found, waiting = set[int](), [event]
            while waiting and len(found) < _MOST_VISITED:
                if (own := waiting.pop()) not in found and errors[own] > self._bound and self._events.size[own] > 1:
                    found.add(own)
                    waiting += self._events.inputs(own)
            if found:
                return sorted(found)
        return []

    def _reader(self, function: Function, operand: int) -> int:
        """The op that takes it in. A function that is spelt out may read its gain lines away from its main op."""
        events = self._events
        readers = function.ops.intersection(events.readers(operand).tolist())
        return function.key if function.key in readers else min(readers, default=function.key)

    def _is_same(self, a: int, b: int) -> bool:
        """One run may have broadcast it."""
        size = self._events.size
        ours, theirs = ([own for own in self._terms.moves_behind(op) if size[own] <= size[op]] for op in (a, b))
        pair = next(((one, other) for one in ours for other in theirs if size[one] == size[other]), None)
        if pair is None:
            return False
        # Two activations that are each other's twins are one quantity, whose error comes from further back.
        twins = self._twins
        are_twins = self._events.is_deep[pair[0]] and twins.likeness(*pair) <= min(
            2 * twins.error[list(pair)].min(), NEAR
        )
        return bool(are_twins or twins.likeness(*pair) <= self._bound)

    def _layout_of_product(self, here: Reason, factors: _Pairs) -> Reason | None:
        """A product of the same elements that is not even near can differ only in how they are arranged."""
        events = self._events
        if self._twins.likeness(*here.results) < NEAR:
            return None
        sources = [self._terms.moves_behind(one)[-1] for one, _ in factors]
        weights = [pair for pair, own in zip(factors, sources, strict=True) if not events.has_input[own]]
        weights = weights or [pair for pair in factors if events.from_gradient[pair[0]] or not events.is_deep[pair[0]]]
        for pair in factors:
            if pair not in weights[-1:] and (found := self.rearranged(*pair)):
                return found
        here = replace(here, cause=Cause.LAYOUT)
        if not weights:
            return replace(here, explanation="Both runs multiply the same tensors, along other axes.")
        side = math.isqrt(max(events.size[weights[-1][0]], 0))
        text = "The weight has the same elements in both runs, but is transposed in one"
        if any(events.dimensions(own)[-2:] == [side, side] for own in weights[-1]):
            return replace(here, explanation=f"{text}.", details=[_SQUARE_HINT])
        return replace(here, explanation=f"{text}, or reshaped where it needs a transpose.")

    def _other_operand(self, here: Reason, a: int, b: int, readers: tuple[int, int]) -> Reason:
        """The function is the same, and its `readers` are given `a` in one run and `b` in the other."""
        events, here = self._events, replace(here, a=readers[0], b=readers[1], results=(a, b))
        sides = self.unshared_behind(a), self.unshared_behind(b)
        entries = [[own for own in side if self._enters(own) or events.facts(own).draws] for side in sides]
        if all(entries):
            return self._other_entry(here, entries[0][-1], entries[1][-1])
        firsts = [self._first_computed(side) for side in sides]
        moves = [own != NONE and events.facts(own).only_moves for own in firsts]
        if all(moves):
            return self.other_elements(*firsts)
        if NONE not in firsts and not any(moves) and firsts[0] < here.a and firsts[1] < here.b:
            return self._explain(*firsts)
        if firsts.count(NONE) == 1 and not any(entries):
            run, ops = ("A", (firsts[0], here.b)) if firsts[1] == NONE else ("B", (here.a, firsts[1]))
            return only_one_runs(run, events.facts(max(firsts)).op, *ops, (a, b), [])
        text = f"It is given different tensors: A reads {self._origin(a)}; B reads {self._origin(b)}."
        return replace(here, explanation=text, details=[] if sides[1] else self._in_a(int(self._twins.partner[b])))

    def _first_computed(self, unshared: list[int]) -> int:
        """Or else the first that was picked out of something."""
        floats = [own for own in unshared if self._events.roundoff[own] and not self._enters(own)]
        return min(floats, key=lambda own: (self._events.facts(own).only_moves, own), default=NONE)

    def _other_entry(self, here: Reason, a: int, b: int) -> Reason:
        events = self._events
        drawn = [run for run, own in (("A", a), ("B", b)) if events.facts(own).draws]
        is_learnt = is_weight(events, a) or is_weight(events, b)
        if len(drawn) == 2 and not is_learnt:
            text = "It is given other random numbers. No seed makes two frameworks draw alike, so draw them in NumPy."
            return replace(here, cause=Cause.RANDOM, explanation=text)
        is_learnt |= bool(events.roundoff[a] and events.is_deep[events.inputs(here.a)].any())
        cause, noun = (Cause.WEIGHT, "a weight") if is_learnt else (Cause.INPUT, "an input")
        shapes = [events.dimensions(own) for own in here.results]
        text = f"It is given {noun} that differs, of shape {shapes[0]} in A and {shapes[1]} in B."
        details = [f"That is {self._origin(a)} in A, and {self._origin(b)} in B."]
        details += [f"In {run} it is drawn at random, and nothing is loaded over it." for run in drawn]
        return replace(here, cause=cause, explanation=text, details=details)

    def _enters(self, event: int) -> bool:
        facts = self._events.facts(event)
        is_source = not self._events.has_input[event] and facts.kind in (Kind.VIEW, Kind.FILL)
        return (facts.kind == Kind.INPUT or is_source) and self._events.min[event] < self._events.max[event]

    def _origin(self, event: int) -> str:
        source = self._terms.moves_behind(event)[-1]
        place = self._events.place(source)
        return f"the tensor from {place.partition(', ')[2]}" if self._enters(source) else f"the result of {place}"

    def _in_a(self, twin: int) -> list[str]:
        """What B's tensor is in A. A weight is known by its use, and an activation by what made it."""
        events, source = self._events, self._terms.moves_behind(twin)[-1] if twin != NONE else NONE
        if source == NONE:
            return []
        verb, ops = ("makes", [source]) if events.is_deep[source] else ("uses", self._terms.users(source))
        return [f"What B reads here, A {verb} in {events.facts(op).module or events.place(op)}." for op in ops[:1]]
