"""One loss that was differentiated, with the values and weights that it was computed from."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property

from opscope.analysis.training.values import SUMS, Value, downstream, in_order, reachable
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind, Phase

_GATHERING = (Kind.VIEW, Kind.CAST, Kind.MOVE, Kind.SUM, Kind.MEAN)


@dataclass(eq=False)
class Weight:
    """`rows` are its own in the `weights` table, in order."""

    rows: list[Row] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)  # that those rows name

    @property
    def name(self) -> str:
        return str(self.rows[-1]["name"])

    @property
    def is_held(self) -> bool:
        """An optimizer holds it, or its gradient is asked for."""
        return any(row["held"] for row in self.rows)

    @property
    def is_declared(self) -> bool:
        return bool(self.rows[-1]["declared"])

    @property
    def has_gradient(self) -> bool | None:
        """In any pass of the run. None where the framework does not say."""
        told = [row["has_gradient"] for row in self.rows if row["has_gradient"] is not None]
        return any(told) if told else None

    @property
    def holder_stack(self) -> int | None:
        return next((row["holder_stack"] for row in self.rows[::-1] if row["holder_stack"] is not None), None)

    @cached_property
    def is_written(self) -> bool:
        """Since it was first seen. A value that a function passes on, or is given anew by NumPy, is still the same."""
        origins = [value.origin for value in self.values]
        computed = {own.seq for own in origins if own.op.phase != Phase.INPUT and own.primitive != "argument"}
        entered = {(own.low, own.high) for own in origins if own.op.phase == Phase.INPUT}
        return len(computed) + len(entered) > 1


class Pass:
    """`weights` are those of its step, by the values that hold them."""

    def __init__(self, mark: Value, weights: dict[Value, Weight]) -> None:
        self.mark, self.loss, self.step, self.weights = mark, mark.inputs[0], mark.step, weights

    def is_given(self, value: Value) -> bool:
        """Whether the pass takes it as it finds it: a weight, data that was there, or the result of an update."""
        return value.step != self.step or value in self.weights or value.op.phase == Phase.OPTIMIZER

    def inputs_of(self, value: Value) -> list[Value]:
        return [] if self.is_given(value) else value.inputs

    @cached_property
    def cone(self) -> set[Value]:
        return self.behind(self.loss)

    @cached_property
    def computed(self) -> list[Value]:
        return in_order(value for value in self.cone if not self.is_given(value))

    @cached_property
    def from_weights(self) -> set[Value]:
        return reachable(
            self.cone & self.weights.keys(), lambda value: (own for own in value.users if own in self.cone)
        )

    def behind(self, value: Value) -> set[Value]:
        """What it was computed from in this pass, and itself."""
        return reachable([value], self.inputs_of)

    def after(self, value: Value) -> set[Value]:
        """What was computed from it on the way to the loss."""
        return downstream(value, self.cone.__contains__)

    def has_layer_after(self, value: Value) -> bool:
        return any(own.op.is_layer and own.is_forward for own in self.after(value))

    @cached_property
    def terms(self) -> set[Value]:
        """The single numbers that are scaled and summed to give the loss."""
        return reachable([self.loss], self._terms_in)

    def _terms_in(self, value: Value) -> list[Value]:
        inputs = self.inputs_of(value)
        if value.kind in (Kind.MUL, Kind.DIV):
            varying = [own for own in inputs if not own.is_constant]
            scaled = [own for own in inputs if own in self.from_weights] or varying
            return scaled if len(scaled) == 1 and scaled[0].size == 1 else []
        is_sum = value.primitive == "neg" or (value.kind in SUMS and value.size == 1)
        return inputs if is_sum or (value.kind in _GATHERING and all(map(_holds_terms, inputs))) else []

    def is_data(self, value: Value) -> bool:
        return not (value in self.from_weights or value.is_activation or value.is_constant)

    @cached_property
    def differentiated(self) -> set[Value]:
        """The values that the gradient of the loss comes to."""
        return self.differentiated_without(())

    @cached_property
    def trained(self) -> set[Value]:
        """The values on its way to a weight."""
        on_the_way = self.differentiated

        def later(value: Value) -> list[Value]:
            return [own for own in value.users if own in on_the_way and own.op.passes_gradient]

        return reachable(on_the_way & self.weights.keys(), later) if self.weights else on_the_way

    def differentiated_without(self, blocked: Container[Value]) -> set[Value]:
        """If the `blocked` values passed none of it on."""
        found: set[Value] = set()
        pending = [(self.loss, self.mark.tracked is not None)]
        while pending:
            value, has_gradient = pending.pop()
            if value in found:
                continue
            found.add(value)
            if self.is_given(value) or value in blocked:
                continue
            inputs = value.differentiable_inputs()
            if value.tracked:
                pending += [(own, True) for own in inputs if own.seq in value.tracked]
            elif value.tracked is None or has_gradient:  # the second is a custom function, whose own ops are untracked
                pending += [(own, has_gradient) for own in inputs]
        return found


def _holds_terms(value: Value) -> bool:
    return value.size == 1 or value.primitive in ("stack", "pack") or value.origin.kind == Kind.INPUT
