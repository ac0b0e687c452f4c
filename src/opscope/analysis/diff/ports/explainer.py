"""Works out what differs at a fork."""

from opscope.analysis.diff.functions.function import MODE_HINT, Difference, Function
from opscope.analysis.diff.functions.recogniser import Recogniser
from opscope.analysis.diff.parting import PLAIN
from opscope.analysis.diff.ports.forks import Fork
from opscope.analysis.diff.ports.levels import Levels
from opscope.analysis.diff.ports.operands import Operands
from opscope.analysis.diff.ports.reason import Reason, arguments, only_one_runs
from opscope.analysis.diff.ports.training import in_loss, in_training
from opscope.analysis.diff.ports.twins import NEAR
from opscope.analysis.diff.relevance import JUMP
from opscope.analysis.diff.results import Cause, Change

_MOST_EXTRA = 3
_ARITHMETIC = ("add", "sub", "mul", "div", "sum", "mean", "exp", "log", "sqrt", "rsqrt", "pow", "argmax", "argmin")
_ACTIVATIONS = ("gelu", "silu", "relu", "tanh", "sigmoid")
_WHOLE_LAYERS = ("transformerencoderlayerfwd", "multiheadattention")
_DTYPE_HINT = "If that is meant, give a tolerance that suits the narrower dtype."
# What is left to differ once the values and the known options agree.
_SUSPECTS = {
    "attention": "Look at which scores the mask hides, at any bias on them, and at which heads share keys.",
    "convolution": "Look at the order of the kernel's axes, which differs between frameworks.",
    "normalisation": "Look at which elements are normalised together.",
    "rotary embedding": "The angles agree. Look at whether it pairs neighbours or the two halves, and at the signs.",
}


class Explainer:
    def __init__(self, levels: Levels, recogniser: Recogniser) -> None:
        self._levels, self._events, self._recogniser = levels, levels.events, recogniser

    def at(self, fork: Fork) -> Reason:
        if self._events.from_gradient[fork.a]:
            return in_training(self._recogniser.terms, fork.a, fork.b[0])
        # A function that is spelt out begins with several ops at once, of which A's first need not be B's.
        common = self._recogniser.in_common([fork.a], fork.b)
        if not common:
            return self._other_functions(fork)
        a, b = common[0]
        return (
            self._options(a, b, self._recogniser.differences(a, b))
            or self.operands(fork.bound).of(a, b)
            or self._options(a, b, self._recogniser.differences(a, b, estimates=True))
            or self._next_options(a, b)
            or self._narrower(a, b)
            or self._unexplained(a, b)
        )

    def operands(self, bound: float) -> Operands:
        return Operands(self._levels, self._recogniser.terms, bound, lambda a, b: self.at(Fork(a, [b], bound)))

    def _options(self, a: Function, b: Function, found: list[Difference]) -> Reason | None:
        if not found:
            return None
        text, changes = " ".join(each.sentence for each in found), [each.change for each in found]
        hints = [each.a.hint for each in found if each.a.hint]
        return Reason(Cause.ATTRIBUTE, found[0].a.event, found[0].b.event, text, (a.result, b.result), hints, changes)

    def _next_options(self, a: Function, b: Function) -> Reason | None:
        """A result may lack a twin only for its layout, and then the function after it is the one that differs."""
        recogniser = self._recogniser
        if self._levels.twins.likeness(a.result, b.result) < NEAR:
            return None
        users = [recogniser.terms.users(function.result)[:_MOST_EXTRA] for function in (a, b)]
        for one, other in recogniser.in_common(*users)[:1]:
            found = recogniser.differences(one, other) or recogniser.differences(one, other, estimates=True)
            return self._options(one, other, found)
        return None

    def _narrower(self, a: Function, b: Function) -> Reason | None:
        """If one run computes it in a dtype whose rounding accounts for the error."""
        events = self._events
        ops = [max([own.key, *sorted(own.ops), *own.operands], key=lambda op: events.roundoff[op]) for own in (a, b)]
        ours, theirs = events.roundoff[ops]
        if ours == theirs or self._levels.twins.likeness(a.result, b.result) > JUMP * max(ours, theirs):
            return None
        change = Change("dtype", *(events.facts(op).dtype for op in ops))
        text = f"The dtype is {change.a} in A and {change.b} in B, and its rounding accounts for the difference."
        return Reason(Cause.DTYPE, a.key, b.key, text, (a.result, b.result), [_DTYPE_HINT], [change])

    def _other_functions(self, fork: Fork) -> Reason:
        events, a, b = self._events, fork.a, fork.b[0]
        ours, theirs = self._onwards(a, fork.bound), self._onwards(b, fork.bound)
        extra_a, extra_b = _before(ours, theirs[0].name), _before(theirs, ours[0].name)
        # An attention that is spelt out in some unknown way begins with a product too, but with one of two activations.
        is_spelt = any(
            own.is_product and events.is_deep[own.operands[:2]].all() and "attention" in (one.name for one in extra)
            for own, extra in ((theirs[0], extra_a), (ours[0], extra_b))
        )
        if bool(extra_a) != bool(extra_b) and not is_spelt:
            extra = extra_a or extra_b
            drops = any(events.facts(own).draws for own in self.operands(fork.bound).unshared_behind(extra[-1].result))
            # What the extra ops make is compared with what the other run goes on with.
            other = (theirs if extra_a else ours)[0]
            made, instead = extra[-1].result, next(iter(other.operands), other.result)
            run, results = ("A", (made, instead)) if extra_a else ("B", (instead, made))
            return only_one_runs(run, self._names(extra), a, b, results, [MODE_HINT] * drops)
        names = self._names(extra_a or ours[:1]), self._names(extra_b or theirs[:1])
        if {ours[0].name, theirs[0].name}.isdisjoint(_ACTIVATIONS) and (loss := in_loss(self._recogniser.terms, a, b)):
            return loss
        text = f"A runs {names[0]} where B runs {names[1]}."
        details = [] if ours[0].is_product or theirs[0].is_product else arguments(events, a, b)
        details += [
            f"{run} runs this whole layer as one op. To compare what is inside it, record with gradients enabled."
            for run, side in (("A", ours), ("B", theirs))
            if side[0].name in _WHOLE_LAYERS
        ]
        return Reason(Cause.OP, a, b, text, (ours[0].result, theirs[0].result), details, [Change("op", *names)])

    def _onwards(self, event: int, bound: float) -> list[Function]:
        """The function that it is a part of, and the next few, up to a product."""
        # A function whose main op still agrees is not what differs, though its last op may be.
        *known, own = self._recogniser.around(event)
        found = [next((each for each in known if each.key >= event or self._levels.level[each.key] > bound), own)]
        while len(found) <= _MOST_EXTRA and not found[-1].is_product:
            users = [user for user in self._recogniser.terms.users(found[-1].result) if user not in found[-1].ops]
            if not users:
                break
            found.append(self._recogniser.around(users[0])[0])
        return found

    def _names(self, functions: list[Function]) -> str:
        """A function that is spelt out goes by its own name, and not by that of its first op."""
        ops = [self._events.facts(own.key).op for own in functions]
        is_called = [len(own.ops) == 1 or self._recogniser.terms.name(own.key) == own.name for own in functions]
        return ", ".join(op if called else own.name for own, op, called in zip(functions, ops, is_called, strict=True))

    def _unexplained(self, a: Function, b: Function) -> Reason:
        results = a.result, b.result
        if a.name in _ARITHMETIC and self._events.size[a.result] == self._events.size[b.result]:
            return Reason(Cause.AMPLIFIED, a.key, b.key, PLAIN[Cause.AMPLIFIED], results)
        text = f"Both runs give the same values to the {a.name}, so an option of it differs, or the way it is computed."
        details = [_SUSPECTS[a.name]] if a.name in _SUSPECTS else arguments(self._events, a.key, b.key)
        return Reason(Cause.KERNEL, a.key, b.key, text, results, details)


def _before(functions: list[Function], name: str) -> list[Function]:
    """Those before the first of that name, if there is one."""
    names = [function.name for function in functions]
    return functions[: names.index(name)] if name in names else []
