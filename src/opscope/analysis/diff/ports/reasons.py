"""Works out what differs at a fork."""

import math
from dataclasses import dataclass, field, replace

from opscope.analysis.diff.causes import is_incidental, is_weight
from opscope.analysis.diff.events import NONE
from opscope.analysis.diff.functions.function import Difference, Function, differences
from opscope.analysis.diff.functions.recogniser import Recogniser
from opscope.analysis.diff.parting import MODE_HINT, PLAIN
from opscope.analysis.diff.ports.forks import Fork
from opscope.analysis.diff.ports.levels import RELATED, Levels
from opscope.analysis.diff.results import Cause, Change
from opscope.analysis.wording import attribute
from opscope.recording.vocabulary import Kind

_MOST_EXTRA = 3
_MOST_VISITED = 200
_MOST_ARGUMENTS = 8
_ARITHMETIC = ("add", "sub", "mul", "div", "sum", "mean", "exp", "log", "sqrt", "rsqrt", "pow", "argmax", "argmin")


@dataclass(frozen=True)
class Reason:
    """`a` and `b` are the ops to show. The run that `lacks` the op goes on with its own. `results` are compared."""

    cause: Cause
    a: int
    b: int
    explanation: str
    results: tuple[int, int]
    details: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    lacks: str | None = None


class Reasons:
    def __init__(self, levels: Levels) -> None:
        self._levels, self._twins, self._events = levels, levels.twins, levels.events
        self._recogniser = Recogniser(levels.events)
        self._terms = self._recogniser.terms

    def at(self, fork: Fork) -> Reason:
        # A function that is spelt out begins with several ops at once, of which A's first need not be B's.
        common = self._recogniser.in_common([fork.a], fork.b)
        if not common:
            return self._other_functions(fork.a, fork.b[0])
        a, b = common[0]
        return (
            self._options(a, b, differences(a, b, self._levels.rounding))
            or self._operands(a, b, fork.bound)
            or self._options(a, b, differences(a, b, self._levels.rounding, estimates=True))
            or self._unexplained(a, b)
        )

    def rearranged(self, a: int, b: int, bound: float) -> Reason | None:
        """If they hold the same elements, and were given the same shape in different orders."""
        events, twins = self._events, self._twins
        for one in reversed(self._terms.moves_behind(a)):
            for other in reversed(self._terms.moves_behind(b)):
                is_alike = events.shape[one] == events.shape[other] and twins.likeness(one, other) <= bound
                if is_alike and twins.in_order(one, other) > bound:
                    text = f"Both runs give the same elements the shape {events.dimensions(one)}, but in another order."
                    hint = (
                        "Look for a reshape where a transpose is needed, or for channels first against channels last."
                    )
                    return Reason(Cause.LAYOUT, one, other, text, (one, other), [hint])
        return None

    def other_elements(self, a: int, b: int, results: tuple[int, int]) -> Reason:
        text = "The runs pick or join different elements here."
        return Reason(Cause.OPERANDS, a, b, text, results, self._arguments(a, b))

    def _options(self, a: Function, b: Function, found: list[Difference]) -> Reason | None:
        if not self._is_laid_out_alike(a, b):
            found = [each for each in found if each.name != "axis"]
        if not found:
            return None
        text, changes = " ".join(each.sentence for each in found), [each.change for each in found]
        hints = [MODE_HINT] * (found[0].name == "training")
        return Reason(Cause.ATTRIBUTE, found[0].a.event, found[0].b.event, text, (a.result, b.result), hints, changes)

    def _is_laid_out_alike(self, a: Function, b: Function) -> bool:
        """Only then does the number of an axis mean the same in both. Attention's scores always end in the keys."""
        shapes = [self._events.shape[function.operands[:1]].tolist() for function in (a, b)]
        return a.name == "attention" or shapes[0] == shapes[1]

    def _operands(self, a: Function, b: Function, bound: float) -> Reason | None:
        pairs = [(one, other) for one in a.operands for other in b.operands if self._is_same(one, other, bound)]
        only_a = [one for one in a.operands if all(one != pair[0] for pair in pairs)]
        only_b = [other for other in b.operands if all(other != pair[1] for pair in pairs)]
        here = Reason(Cause.OPERANDS, a.key, b.key, "", (a.result, b.result))
        if only_a and only_b:
            size = self._events.size
            one, other = next(((x, y) for x in only_a for y in only_b if size[x] == size[y]), (only_a[0], only_b[0]))
            return self._other_operand(here, one, other, bound)
        if only_a or only_b:
            run, function, (extra, *_) = ("A", a, only_a) if only_a else ("B", b, only_b)
            if a.name in ("matmul", "convolution") and function.operands[2:] == [extra]:
                return replace(here, explanation=f"Only {run} adds a bias here.")
            return replace(here, explanation=f"It is given different tensors: only {run} reads {self._origin(extra)}.")
        if a.name == "matmul":
            return self._layout_of_product(here, a, pairs, bound)
        roles = [(a.operands.index(one), b.operands.index(other)) for one, other in pairs]
        is_swapped = len(roles) == len(a.operands) and any(ours != theirs for ours, theirs in roles)
        if is_swapped and a.name in ("attention", "sub", "div"):
            names = (
                ("queries", "keys", "values")
                if a.name == "attention" and len(a.operands) == len(b.operands) == 3
                else ()
            )
            moved = [
                f"The {names[ours]} of A are the {names[theirs]} of B."
                for ours, theirs in roles
                if names and ours != theirs
            ]
            return replace(here, explanation="It is given the same tensors in another order.", details=moved[:1])
        activations = [pair for pair in pairs if a.name != "convolution" or pair[0] == a.operands[0]]
        return next(filter(None, (self.rearranged(*pair, bound) for pair in activations)), None)

    def _is_same(self, a: int, b: int, bound: float) -> bool:
        """One run may have broadcast it."""
        size = self._events.size
        ours, theirs = ([own for own in self._terms.moves_behind(op) if size[own] <= size[op]] for op in (a, b))
        pair = next(((one, other) for one in ours for other in theirs if size[one] == size[other]), None)
        return pair is not None and self._twins.likeness(*pair) <= bound

    def _layout_of_product(
        self, here: Reason, a: Function, pairs: list[tuple[int, int]], bound: float
    ) -> Reason | None:
        """A product of the same elements that is not even near can differ only in how they are arranged."""
        if self._levels.level[a.key] < RELATED / 10 or self._twins.likeness(*here.results) < RELATED:
            return None
        is_deep, factors = self._twins.is_deep, [pair for pair in pairs if pair[0] in a.operands[:2]]
        is_computed = [self._events.has_input[self._terms.moves_behind(one)[-1]] for one, _ in factors]
        weights = [pair for pair, computed in zip(factors, is_computed, strict=True) if not computed]
        weights = weights or [pair for pair in factors if self._events.from_gradient[pair[0]] or not is_deep[pair[0]]]
        for pair in factors:
            if pair not in weights[-1:] and (found := self.rearranged(*pair, bound)):
                return found
        if not weights:
            return replace(
                here, cause=Cause.LAYOUT, explanation="Both runs multiply the same tensors, along other axes."
            )
        size = int(self._events.size[weights[-1][0]])
        is_square = any(self._events.dimensions(own)[-2:] == [math.isqrt(size)] * 2 for own in weights[-1])
        how = (
            "it is transposed in one of them"
            if is_square
            else "it is transposed in one, or reshaped where it needs a transpose"
        )
        hint = "It is square, so no shape shows that. PyTorch keeps a Linear's weight as [out, in], and Flax and Keras as [in, out]."
        text = f"The weight has the same elements in both runs, but {how}."
        return replace(here, cause=Cause.LAYOUT, explanation=text, details=[hint] * is_square)

    def _other_operand(self, here: Reason, a: int, b: int, bound: float) -> Reason:
        """The ops are the same, and one is given `a` where the other is given `b`."""
        events, ours, theirs = self._events, self._unshared_behind(a, bound), self._unshared_behind(b, bound)
        if any(events.facts(own).draws for own in ours) and any(events.facts(own).draws for own in theirs):
            return replace(here, cause=Cause.RANDOM, explanation="It is given other random numbers.", results=(a, b))
        entries = [[own for own in side if self._enters(own)] for side in (ours, theirs)]
        if all(entries):
            return self._other_entry(here, entries[0][-1], entries[1][-1])
        floats = [[own for own in side if events.roundoff[own] and not self._enters(own)] for side in (ours, theirs)]
        if all(floats):
            one, other = (min(side, key=lambda own: (events.facts(own).only_moves, own)) for side in floats)
            if events.facts(one).only_moves and events.facts(other).only_moves:
                return self.other_elements(one, other, (a, b))
            if (one, other) < (here.a, here.b) and not (events.facts(one).only_moves or events.facts(other).only_moves):
                return self.at(Fork(one, [other], bound))
        elif any(floats) and not any(entries):
            extra = min(floats[0] or floats[1], key=lambda own: (events.facts(own).only_moves, own))
            return self._only(*((extra, here.b, "B") if floats[0] else (here.a, extra, "A")), [extra], (a, b))
        text = f"It is given different tensors: A reads {self._origin(a)}; B reads {self._origin(b)}."
        uses = [] if theirs else self._use_of(int(self._twins.partner[b]))
        return replace(
            here, explanation=text, results=(a, b), details=[f"What B reads here, A uses in {use}." for use in uses]
        )

    def _other_entry(self, here: Reason, a: int, b: int) -> Reason:
        events = self._events
        meets_activation = any(self._twins.is_deep[own] for own in events.inputs(here.a))
        is_learnt = events.roundoff[a] and (meets_activation or is_weight(events, a) or is_weight(events, b))
        cause, noun = (Cause.WEIGHT, "a weight") if is_learnt else (Cause.INPUT, "an input")
        text = f"It is given {noun} that differs, of shape {events.dimensions(a)} in A and {events.dimensions(b)} in B."
        where = f"That is {self._origin(a)} in A, and {self._origin(b)} in B."
        return replace(here, cause=cause, explanation=text, results=(a, b), details=[where])

    def _enters(self, event: int) -> bool:
        facts = self._events.facts(event)
        is_source = not self._events.has_input[event] and facts.kind in (Kind.VIEW, Kind.FILL)
        return (facts.kind == Kind.INPUT or is_source) and self._events.min[event] < self._events.max[event]

    def _unshared_behind(self, event: int, bound: float) -> list[int]:
        found, waiting = set[int](), [event]
        while waiting and len(found) < _MOST_VISITED:
            if (own := waiting.pop()) not in found and self._twins.error[own] > bound and self._events.size[own] > 1:
                found.add(own)
                waiting += self._events.inputs(own)
        return sorted(found)

    def _origin(self, event: int) -> str:
        source = self._terms.moves_behind(event)[-1]
        place = self._events.place(source)
        return f"the tensor from {place.partition(', ')[2]}" if self._enters(source) else f"the result of {place}"

    def _use_of(self, event: int) -> list[str]:
        """Where a value is first computed with, which names a weight better than where it was loaded."""
        users = self._terms.users(self._terms.moves_behind(event)[-1]) if event != NONE else []
        return [self._events.record(user).module or self._events.place(user) for user in users[:1]]

    def _other_functions(self, a: int, b: int) -> Reason:
        ours, theirs = self._onwards(a), self._onwards(b)
        extra_a, extra_b = _before(ours, theirs[0].name), _before(theirs, ours[0].name)
        results = ours[0].result, theirs[0].result
        if extra_a and not extra_b:
            return self._only(a, b, "B", [function.key for function in extra_a], results)
        if extra_b and not extra_a:
            return self._only(a, b, "A", [function.key for function in extra_b], results)
        names = [
            self._names([own.key for own in extra or side[:1]]) for extra, side in ((extra_a, ours), (extra_b, theirs))
        ]
        text = f"A runs {names[0]} where B runs {names[1]}."
        return Reason(Cause.OP, a, b, text, results, self._arguments(a, b), [Change("op", *names)])

    def _onwards(self, event: int) -> list[Function]:
        """The function that it is a part of, and the next few, up to a product."""
        found = [self._recogniser.around(event)[0]]
        while len(found) <= _MOST_EXTRA and found[-1].name not in ("matmul", "convolution"):
            if not (users := [user for user in self._terms.users(found[-1].result) if user not in found[-1].ops]):
                break
            found.append(self._recogniser.around(users[0])[0])
        return found

    def _only(self, a: int, b: int, lacks: str, ops: list[int], results: tuple[int, int]) -> Reason:
        run, events = "A" if lacks == "B" else "B", self._events
        drops = any(events.facts(own).draws for op in ops for own in self._unshared_behind(op, RELATED))
        text = f"Only {run} runs {self._names(ops)} here."
        return Reason(Cause.EXTRA_OP, a, b, text, results, [MODE_HINT] * drops, lacks=lacks)

    def _names(self, ops: list[int]) -> str:
        """A function that is spelt out goes by its own name, and not by that of its first op."""
        functions = [self._recogniser.around(op)[0] for op in ops]
        return ", ".join(own.name if len(own.ops) > 1 else self._events.facts(own.key).op for own in functions)

    def _unexplained(self, a: Function, b: Function) -> Reason:
        results = a.result, b.result
        if a.name in _ARITHMETIC and self._events.size[a.result] == self._events.size[b.result]:
            return Reason(Cause.AMPLIFIED, a.key, b.key, PLAIN[Cause.AMPLIFIED], results)
        text = f"Both runs give {a.name} the same values, so an option of it differs, or the way it is computed."
        details = self._arguments(a.key, b.key)
        if a.name == "attention":
            details.insert(0, "Its scale and axis agree. Look at which scores the mask hides, and at any bias on them.")
        elif a.name == "convolution":
            details.insert(0, "Look at the order of the kernel's axes, which differs between frameworks.")
        return Reason(Cause.KERNEL, a.key, b.key, text, results, details)

    def _arguments(self, *ops: int) -> list[str]:
        found = []
        for run, op in zip("AB", ops, strict=True):
            given = [(name, value) for name, value in self._events.attributes(op).items() if not is_incidental(name)]
            if words := [f"{name} = {attribute(name, value)}" for name, value in given[:_MOST_ARGUMENTS]]:
                found.append(f"In {run}, {self._events.facts(op).op} has {', '.join(words)}.")
        return found


def _before(functions: list[Function], name: str) -> list[Function]:
    """Those before the first of that name, if there is one."""
    names = [function.name for function in functions]
    return functions[: names.index(name)] if name in names else []
