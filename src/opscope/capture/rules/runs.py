"""One run of one op, as an adapter describes it: what the op does, what it read, and what it gave.

An array is a NumPy array or a framework's tensor, and `ArrayOps` does with it what the two spell differently.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from opscope.capture.lineage import Flow, by_blame
from opscope.capture.rules.invocations import Invocation
from opscope.capture.sites import OpType, Site
from opscope.recording.summary import Summary

Array = Any
Event = tuple[int, Site]


class ArrayOps(Protocol):
    """Met by a module."""

    xp: ModuleType  # for isnan, isinf, where, count_nonzero and finfo

    def summarize(self, array: Array, /) -> Summary: ...

    def as_real(self, array: Array, /) -> Array:
        """Native floats that are non-finite where `array` is."""

    def non_finite(self, array: Array, /) -> Array: ...

    def holds_floats(self, array: Array, /) -> bool: ...

    def holds_numbers(self, array: Array, /) -> bool: ...

    def dtype_of(self, array: Array, /) -> str: ...

    def raw_bytes(self, array: Array, /) -> tuple[str, bytes]: ...

    def first_true(self, mask: Array, count: int, /) -> list[int]:
        """Row-major positions."""

    def with_ones(self, array: Array, mask: Array, /) -> Array:
        """A copy that has 1 under the mask."""

    def widened(self, array: Array, /) -> Array | None:
        """As floats of a far wider range, if there are such."""

    def beside(self, array: Array, other: Array, /) -> Array:
        """On the device of `other`."""


class Traits(NamedTuple):
    type: OpType
    is_pointwise: bool = False  # each element of the result comes from that element of each input, broadcast
    copies: bool = False  # it moves or selects elements, and computes none
    masks: bool = False  # it is how programs discard elements on purpose
    is_test: bool = False  # it asks which elements are non-finite
    is_comparison: bool = False  # == or !=, which is a test if against itself or an infinity
    chooses: bool = False  # a NaN in its input is harm
    picks: bool = False  # likewise, but only once its integer result is used
    scatters: bool = False  # it adds each element into one place


class Region(Protocol):
    """A part of an array that an op can read as a view, with no flow of its own."""

    def overlaps(self, other: Any) -> bool: ...


class NanTest(NamedTuple):
    """A test such as `isnan` found this flow."""

    flow: Flow
    event: Event
    is_scalar: bool
    step: int
    region: Region | None = None


class TaintedElements(NamedTuple):
    """The elements of one taint source in one value. With no `mask`, they are all of its non-finite elements."""

    flow: Flow
    mask: Array = None
    shape: tuple[int, ...] | None = None  # in a container, that of the array which was put in


@dataclass(eq=False)
class Taint:
    """What a value carries of a non-finite history. A healthy value has none.

    An adapter that knows less until it looks at the elements overrides the methods.
    """

    parts: tuple[TaintedElements, ...] = ()
    tests: tuple[NanTest, ...] = ()  # it is the answer of these
    choice: Flow | None = None  # it is indices that were picked among NaNs
    wide: Array | None = None  # it has overflowed, and would be this in a wider dtype

    @property
    def is_deliberate(self) -> bool:
        return all(part.flow.source.is_deliberate for part in self.parts)

    def is_spent(self, step: int) -> bool:
        """Whether it only tells of tests in earlier steps, as a count of skipped updates does for the rest of a run."""
        return bool(self.tests) and all(test.step < step for test in self.tests)

    @property
    def possible_flows(self) -> list[Flow]:
        """Known without a look at the elements. The likeliest culprit comes first."""
        return sorted((part.flow for part in self.parts), key=by_blame)

    @property
    def is_certain(self) -> bool:
        """Whether no write can have removed a possible flow."""
        return True

    @property
    def flows(self) -> list[Flow]:
        return self.possible_flows

    def elements(self, array: Array, ops: ArrayOps) -> list[TaintedElements]:
        """Each part, with its mask."""
        fitting = (part.mask is not None and part.mask.shape == array.shape for part in self.parts)
        return [
            part if fits else part._replace(mask=ops.non_finite(array))
            for part, fits in zip(self.parts, fitting, strict=True)
        ]

    def density(self) -> tuple[int, int] | None:
        """How many elements are non-finite, and of how many, if that is known without a look."""
        return None

    def region_of(self, flow: Flow) -> Region | None:
        """The part of some data that these elements came from."""
        return None


@dataclass(eq=False, slots=True)
class Operand:
    """`array` is None for a container, such as a list or a dataset, and for a Python `number`."""

    name: str
    array: Array | None
    taint: Taint | None
    seq: int | None
    number: float | None = None
    position: int | None = None  # among the op's arguments, if that is not its place among the operands
    dtype: str | None = None  # for one whose values cannot be read, or have been overwritten
    is_whole: bool = True  # the event `seq` gave all of its elements
    is_written: bool = False  # in place, by this op


class Result(NamedTuple):
    array: Array | None
    seq: int
    site: Site
    summary: Summary


@dataclass(eq=False, slots=True)
class OpRun:
    """`rerun` evaluates the op on other arrays, one for each operand, with no side effect."""

    traits: Traits
    event: Event
    operands: Sequence[Operand]
    results: Sequence[Result]
    rerun: Callable[[list[Array | None]], Sequence[Array | None]] | None = None
    iteration: int | None = None
    lines_up: bool = True  # the elements of its arrays line up as their shapes say, as a sparse one's do not
    has_unseen_inputs: bool = False  # it may bring values that no recorded op made
    invocation: Callable[[int], Invocation] | None = None  # spells what gives the result in a slot
    forward: Callable[[], Invocation] | None = None  # spells the op whose gradient this is a part of

    @property
    def non_finite_number(self) -> float | None:
        numbers = (operand.number for operand in self.operands)
        return next((number for number in numbers if number is not None and not math.isfinite(number)), None)


def flows_in(operands: Sequence[Operand]) -> list[Flow]:
    return sorted((flow for operand in operands if operand.taint for flow in operand.taint.flows), key=by_blame)


def size(array: Array) -> int:
    return math.prod(array.shape)
