"""Writes what no op shows: which values are weights, who holds them, and in which mode a model is called."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from opscope.capture.session import Session
from opscope.capture.stacks import Stack


@dataclass(eq=False, slots=True)
class Weight:
    id: int
    name: str
    stack: Stack | None = None  # where it was defined
    holder_stack: Stack | None = None  # where its optimizer was built, or its gradient is asked for
    is_held: bool = False
    is_declared: bool = False  # as a trainable parameter, unlike an input whose gradient is taken
    has_gradient: bool | None = False  # in any pass so far. None where only the dataflow can tell


class ModelNotes:
    """Callers hold the session's lock."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._weights: dict[Hashable, Weight] = {}
        self._modes: set[Hashable] = set()
        self._layers: set[tuple[str, Stack]] = set()

    def weight(self, key: Hashable, name: str) -> Weight:
        return self._weights.setdefault(key, Weight(len(self._weights), name))

    def write_weight(self, weight: Weight, seq: int | None, *, is_final: bool = False) -> None:
        """The event `seq` holds its value now. A final one is what the next step would have found."""
        self._session.writer.add(
            "weights",
            weight=weight.id,
            name=weight.name,
            step=self._session.steps.current + is_final,
            seq=seq,
            stack=weight.stack and weight.stack.id,
            holder_stack=weight.holder_stack and weight.holder_stack.id,
            held=weight.is_held,
            declared=weight.is_declared,
            has_gradient=weight.has_gradient,
        )

    def write_layer(self, module: str, stack: Stack) -> None:
        """Where it was defined."""
        if (module, stack) not in self._layers:
            self._layers.add((module, stack))
            self._session.writer.add("layers", module=module, stack=stack.id)

    def write_mode(
        self,
        model: str,
        layer: str,
        stack: Stack,
        *,
        is_training: bool,
        is_traced: bool = False,
        set_stack: Stack | None = None,
        weights: Iterable[Weight] | None = None,
    ) -> None:
        """A model that is being differentiated has a `layer` that has a mode, such as dropout."""
        step = self._session.steps.current
        if (key := (model, stack, is_training, step)) in self._modes:
            return
        self._modes.add(key)
        self._session.writer.add(
            "modes",
            model=model,
            layer=layer,
            step=step,
            stack=stack.id,
            training=is_training,
            set_stack=set_stack and set_stack.id,
            weights=None if weights is None else [weight.id for weight in weights],
            traced=is_traced,
        )
