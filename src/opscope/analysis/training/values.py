"""The events of some steps as a graph of objects, with what each value is made from."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from opscope.recording.attributes import attributes_of
from opscope.recording.reader import Row
from opscope.recording.vocabulary import ELEMENTWISE, Kind, Phase, is_draw, primitive_of

SUMS = (Kind.ADD, Kind.SUB)
DETACHING = ("detach", "stopgradient", "preventgradient")
STEPPED = ("round", "rint", "floor", "ceil", "trunc", "sign", "sgn", "floordivide", "floordiv", "heaviside")
BROADCASTS = ("expand", "broadcast", "broadcastindim", "broadcastto")
_LOSS_MARKS = ("backward", "gradient", "grad")
_COUNTING = ("arange", "range", "linspace", "eye", "iota", "shape", "shapen", "size")
_RECURRENT = re.compile("rnn|lstm|gru")
_POINTWISE = re.compile(
    "neg|abs|(log)?sigmoid(forward)?|logistic|tanh|sin|cos|erfc?|gelu|silu|s?elu|softplus|leakyrelu|square|sign|round|"
    "floor|ceil|eq|ne|lt|le|gt|ge|(not|less|greater)?equal|less|greater|and|or|not"
)


class Op:
    """A site."""

    def __init__(self, row: Row, caller: tuple[int | None, int | None]) -> None:
        self.id: int = row["id"]
        self.name: str = row["op"]
        self.primitive = re.sub(r"(?<=[a-z]{3})v\d$", "", primitive_of(row["kernel"] or row["op"]))
        self.kind: str = row["kind"] or Kind.OTHER
        self.phase: str = row["phase"]
        self.dtype: str = row["dtype"] or ""
        self.module: str | None = row["module"]
        self.stack: int = row["stack"]
        self.slot: int = row["slot"] or 0
        self.forward_site: int | None = row["forward_site"]
        self.attributes = attributes_of(row["attributes"])
        self.caller = caller  # the innermost frames of the user's code and of a library
        self.is_pointwise = self.kind in ELEMENTWISE or _POINTWISE.fullmatch(self.primitive) is not None
        results = 1 if self.primitive == "batchnorm" else 3  # a kernel also gives the batch's own statistics
        self.is_running_statistic = (
            "batchnorm" in self.primitive and self.slot >= results and self.phase == Phase.FORWARD
        )
        self.is_recurrent = _RECURRENT.search(self.primitive) is not None
        self.is_layer = self.kind == Kind.MATMUL or self.is_recurrent
        self.marks_loss = row["kernel"] in _LOSS_MARKS
        # A list of tensors in TensorFlow is a variant.
        self.is_float = "float" in self.dtype or "complex" in self.dtype or self.dtype == "variant"
        is_cut = self.primitive in DETACHING + STEPPED or self.primitive.startswith("assign")
        self.passes_gradient = self.is_float and self.kind != Kind.FILL and not is_cut


@dataclass(eq=False, slots=True)
class Value:
    """One that is not `is_loaded` lies in a step that was not read, so its inputs are unknown."""

    seq: int
    op: Op
    step: int
    shape: tuple[int, ...] | None
    low: float | None
    high: float | None
    is_bad: bool
    is_loaded: bool
    tracked: list[int] | None  # the inputs to which the framework takes the gradient, where that was recorded
    own_attributes: str | None
    inputs: list["Value"] = field(default_factory=list)
    users: list["Value"] = field(default_factory=list)
    is_constant: bool = False  # made from nothing but numbers in the code
    is_drawn: bool = False  # made from nothing but those and this step's random numbers
    is_activation: bool = False  # a layer of this step has worked on it
    is_from_gradient: bool = False  # a gradient, or on the way from one to a weight

    @property
    def primitive(self) -> str:
        return self.op.primitive

    @property
    def kind(self) -> str:
        return self.op.kind

    @property
    def dtype(self) -> str:
        return self.op.dtype

    @property
    def attributes(self) -> dict[str, Any]:
        return attributes_of(self.own_attributes) if self.own_attributes else self.op.attributes

    @property
    def input_seqs(self) -> list[int]:
        return [own.seq for own in self.inputs]

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)

    @property
    def magnitude(self) -> float | None:
        return None if self.low is None or self.high is None else max(abs(self.low), abs(self.high))

    @property
    def is_forward(self) -> bool:
        return self.op.phase in (Phase.FORWARD, Phase.INPUT)

    @property
    def is_backward(self) -> bool:
        return self.op.phase == Phase.BACKWARD

    @property
    def is_pointwise(self) -> bool:
        return self.op.is_pointwise

    @property
    def is_draw(self) -> bool:
        takes_key = any(own.dtype.startswith("key") for own in self.inputs)
        return is_draw(self.primitive, self.kind, self.dtype, takes_key=takes_key)

    @property
    def source(self) -> "Value | None":
        """The value whose elements it has, if it only views, casts, copies or assigns all of one."""
        is_assignment = self.primitive in ("assignvariableop", "broadcastindim", "transpose")
        if not self.inputs or not (self.kind in (Kind.VIEW, Kind.CAST) or is_assignment):
            return None
        first = self.inputs[0]
        return first if first.seq < self.seq and (first.size == self.size or None in (first.size, self.size)) else None

    def sources(self) -> Iterator["Value"]:
        """Itself, and then each `source` in turn."""
        value: Value | None = self
        while value:
            yield value
            value = value.source

    @property
    def origin(self) -> "Value":
        *_, origin = self.sources()
        return origin

    def copies(self) -> set["Value"]:
        """Itself, and all that have it among their `sources`."""
        return reachable([self], lambda value: (user for user in value.users if user.source is value))

    def differentiable_inputs(self) -> list["Value"]:
        """By what the op is, whether or not the framework tracked it."""
        return [own for own in self.inputs if own.op.is_float] if self.op.passes_gradient else []


def classify(value: Value) -> None:
    """Its inputs have been."""
    inputs, kind = [own for own in value.inputs if own.seq < value.seq], value.kind
    of_this_step = [own for own in inputs if own.step == value.step]
    drawn = [own for own in of_this_step if own.is_drawn]
    if kind in (Kind.FILL, Kind.EMPTY) or value.primitive in _COUNTING:
        value.is_constant = True
    elif value.is_draw and not any(own.op.is_float and own.size != 1 and not own.is_constant for own in inputs):
        value.is_drawn = True
    elif inputs and kind != Kind.MATMUL and all(own.is_constant or own in drawn or own.size == 1 for own in inputs):
        value.is_drawn, value.is_constant = bool(drawn), all(own.is_constant for own in inputs)
    if value.is_backward:
        value.is_from_gradient = not value.is_constant
        return
    is_layer = value.op.is_layer and value.is_forward
    value.is_activation = value.is_forward and (is_layer or any(own.is_activation for own in of_this_step))
    value.is_from_gradient = not (is_layer or value.is_activation) and any(own.is_from_gradient for own in inputs)


def reachable(starts: Iterable[Value], next_of: Callable[[Value], Iterable[Value]]) -> set[Value]:
    """With the `starts` themselves."""
    found, pending = set(), list(starts)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += next_of(value)
    return found


def downstream(value: Value, within: Callable[[Value], bool] = lambda _: True) -> set[Value]:
    return reachable([value], lambda own: filter(within, own.users)) - {value}


def in_order(values: Iterable[Value]) -> list[Value]:
    return sorted(values, key=lambda value: value.seq)
