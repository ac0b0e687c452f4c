"""Finds the functions that an op is a part of."""

import heapq
from collections.abc import Iterable

from opscope.analysis.diff.events import Events
from opscope.analysis.diff.expressions import Expressions
from opscope.analysis.diff.functions.activations import activation
from opscope.analysis.diff.functions.attention import attention, softmax
from opscope.analysis.diff.functions.calls import call
from opscope.analysis.diff.functions.function import Difference, Function
from opscope.analysis.diff.functions.normalisation import normalisation
from opscope.analysis.diff.functions.products import product
from opscope.analysis.diff.functions.rotary import rotary

# Each is given an op, and answers if that is the key to its function. The largest function comes first.
_RECOGNISERS = (attention, rotary, normalisation, softmax, activation, product)
_MOST_AHEAD, _MOST_BEHIND = 24, 3


class Recogniser:
    def __init__(self, events: Events) -> None:
        self.terms = Expressions(events)
        self._by_key: dict[int, list[Function | None]] = {}

    def around(self, event: int) -> list[Function]:
        """From the largest to the op's own call."""
        found = [self._with_key(key) for key in self._near(event)]
        by_size = (next((own for own in each if own and event in own.ops), None) for each in zip(*found, strict=True))
        return [*filter(None, by_size), call(self.terms, event)]

    def in_common(self, a: Iterable[int], b: Iterable[int]) -> list[tuple[Function, Function]]:
        """The functions that some of the ops `a` and some of the ops `b` are both a part of."""
        ours, theirs = ([function for event in side for function in self.around(event)] for side in (a, b))
        return [(one, other) for one in ours for other in theirs if one.name == other.name]

    def differences(self, a: Function, b: Function, *, estimates: bool = False) -> list[Difference]:
        """The options that both are known to have, with other values: those that are sure, or else the `estimates`."""
        events = self.terms.events
        shapes = [events.shape[function.operands[:1]].tolist() for function in (a, b)]
        # The number of an axis means the same only in the same layout. Attention's scores always end in the keys.
        names = [name for name in a.options if name != "axis" or a.name == "attention" or shapes[0] == shapes[1]]
        both = [Difference(name, a.options[name], b.options[name]) for name in names if name in b.options]
        roundoff = float(events.roundoff[[*a.ops, *b.ops]].max(initial=0))
        return [own for own in both if (own.a.is_estimate or own.b.is_estimate) == estimates and own.is_real(roundoff)]

    def _with_key(self, key: int) -> list[Function | None]:
        if key not in self._by_key:
            is_forward = not self.terms.events.facts(key).trains
            self._by_key[key] = [recognise(self.terms, key) if is_forward else None for recognise in _RECOGNISERS]
        return self._by_key[key]

    def _near(self, event: int) -> list[int]:
        found, waiting = dict[int, None](), [event]
        while waiting and len(found) < _MOST_AHEAD:
            if (ahead := heapq.heappop(waiting)) not in found:
                found[ahead] = None
                for user in self.terms.users(ahead):
                    heapq.heappush(waiting, user)
        # The key may also lie on another branch, as the root of a variance does when seen from the mean.
        found |= dict.fromkeys(source for op in list(found) for source in self.terms.sources(op))
        behind = [event]
        for _ in range(_MOST_BEHIND):
            behind = [source for op in behind for source in self.terms.sources(op)][:_MOST_AHEAD]
            found |= dict.fromkeys(behind)
        return list(found)
