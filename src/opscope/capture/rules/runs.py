"""One run of one op, as an adapter describes it: what the op does, what it read, and what it gave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opscope.capture.arrays.values import Array
from opscope.capture.lineage import Flow, by_blame
from opscope.capture.sites import OpType, Site
from opscope.recording.summary import Summary

Event = tuple[int, Site]


class Traits(NamedTuple):
    type: OpType
    is_pointwise: bool = False  # each element of the result comes from that element of each input, broadcast
    copies: bool = False  # it moves or selects elements, and computes none
    masks: bool = False  # it is how programs discard elements on purpose
    is_test: bool = False  # it asks which elements are non-finite
    is_comparison: bool = False  # == or !=, which is a test if against itself or an infinity
    chooses: bool = False  # a NaN in its input is harm
    picks: bool = False  # likewise, but only once its integer result is used


class NanTest(NamedTuple):
    """A test such as `isnan` met this flow."""

    flow: Flow
    event: Event
    is_scalar: bool
    step: int


class TaintedElements(NamedTuple):
    """The elements of one taint source in one value. With no `mask`, they are all of its non-finite elements."""

    flow: Flow
    mask: Array | None = None
    shape: tuple[int, ...] | None = None  # in a container, that of the array which was put in


@dataclass(frozen=True, eq=False, slots=True)
class Taint:
    """What a value carries of a non-finite history. A healthy value has none."""

    parts: tuple[TaintedElements, ...] = ()
    tests: tuple[NanTest, ...] = ()  # it is the result of these tests
    choice: Flow | None = None  # it is indices that were picked among NaNs

    @property
    def is_deliberate(self) -> bool:
        return all(held.flow.source.is_deliberate for held in self.parts)

    def is_spent(self, step: int) -> bool:
        """Whether it only tells of tests in earlier steps, as a count of skipped updates does for the rest of a run."""
        return bool(self.tests) and all(test.step < step for test in self.tests)

    @property
    def flows(self) -> list[Flow]:
        """The likeliest culprit first."""
        return sorted((held.flow for held in self.parts), key=by_blame)


@dataclass(eq=False, slots=True)
class Operand:
    """`array` is None for a container, such as a list or a dataset. A non-finite array with no taint is a literal."""

    name: str
    array: Array | None
    taint: Taint | None
    seq: int | None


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


def flows_in(operands: Sequence[Operand]) -> list[Flow]:
    return sorted((flow for operand in operands if operand.taint for flow in operand.taint.flows), key=by_blame)
