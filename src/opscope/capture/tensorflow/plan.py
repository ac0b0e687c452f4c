"""A function with everything that it calls, flattened: what is rewritten, recorded and replayed."""

import enum
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from opscope.capture.arrays.calls import Graph, Shape
from opscope.capture.arrays.values import is_float, is_number
from opscope.capture.checking.graph_gauges import GraphGauges
from opscope.capture.rules.runs import Traits
from opscope.capture.sites import Site
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.listings import Key, Listing
from opscope.capture.tensorflow.locator import Note


class Role(enum.Enum):
    """What a replay does with an op."""

    COMPUTE = enum.auto()  # runs it again
    TAPED = enum.auto()  # must not, or cannot, and so takes the outputs that the real call kept
    CALL = enum.auto()
    BRANCH = enum.auto()
    LOOP = enum.auto()


@dataclass(eq=False, slots=True)
class Variable:
    name: str
    dtype: int
    argument: int | None  # of the call. A session's variable is made by a node instead
    shape: tuple[int | None, ...] | None
    is_initialised: bool = True
    has_fixed_shape: bool = False  # in every call, and after each write
    is_written: bool = False
    slot: int = 0  # where a call has its handle: at its argument, or for a session's at its place among them
    writers: list[int] = field(default_factory=list)  # the positions whose value it may hold by now


@dataclass(eq=False, slots=True)
class Value:
    """One output of one op, an argument, or the new value of a variable that an op writes."""

    position: int
    body: "Body"
    site: Site
    key: Key
    dtype: int
    shape: tuple[int | None, ...] | None
    variable: Variable | None = None  # the one that it is a handle of
    is_known: bool = True  # a replay can get it
    is_probed: bool = False
    is_checked: bool = False  # it meets a check for harm
    is_gradient: bool = False  # or is computed from one
    is_kept: bool = False  # the real call hands it out
    is_replayed: bool = False  # the real call cannot, so a watch gets it from a replay
    is_in_v1_flow: bool = False  # inside a version 1 cond or loop, where it cannot be fetched
    cell: int | None = None  # where its probe is
    covering_probe: "Value | None" = None  # a probed value that is finite only if this one is
    is_sized: bool = False  # the real call tells its size, which gives the one dimension that can vary
    size_cell: int | None = None
    losses: list["Value"] = field(default_factory=list)  # the marks of the backward passes that start from it

    @property
    def dtype_name(self) -> str | None:
        """The site of a variable's handle has the variable's dtype instead."""
        return private.dtype_name(self.dtype) if self.dtype else None

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype_name)

    @property
    def is_plain(self) -> bool:
        return self.dtype_name not in (None, "resource", "variant")

    @property
    def is_asked_for(self) -> bool:
        return is_number(self.dtype_name) and bool(self.site.wants or self.site.wants_statistics)

    @property
    def is_wanted(self) -> bool:
        """From every call. Guard mode gets what is asked for from a replay."""
        return self.is_asked_for and not self.body.is_guarded

    @property
    def full_shape(self) -> Shape:
        return None if self.shape is None or None in self.shape else tuple(size or 0 for size in self.shape)


@dataclass(eq=False, slots=True)
class Write:
    handle: int  # which of the op's inputs
    variable: Variable
    value: Value


@dataclass(eq=False, slots=True)
class Op:
    node: Any
    traits: Traits
    note: Note
    role: Role
    inputs: list[Value | None]  # None where nothing needs one
    first: Value  # its first output, or else the event that stands for it
    outputs: list[Value]
    writes: list[Write] = field(default_factory=list)
    bodies: list["Body"] = field(default_factory=list)
    last_to_read: list[Value] = field(default_factory=list)

    @property
    def values(self) -> list[Value]:
        return [*self.outputs, *(write.value for write in self.writes if write.value not in self.outputs)]


@dataclass(eq=False, slots=True)
class Body:
    """One function at one place where it is called."""

    listing: Listing
    is_xla: bool
    is_hidden: bool  # its values cannot be handed out, as in a loop under XLA
    is_repeated: bool
    is_guarded: bool  # only what can be harm, or can leave it, has a probe
    arguments: list[Value | None] = field(default_factory=list)
    own_arguments: list[Value] = field(default_factory=list)  # the others stand for values of the caller
    ops: list[Op] = field(default_factory=list)
    results: list[Value | None] = field(default_factory=list)
    is_conditional: bool = False
    is_probed: bool = True
    reports: bool = False  # it calls Python when a probe is bad, as a call cannot bring back every iteration
    is_condition: bool = False
    positions: list[int] = field(default_factory=list)
    bundles: list[tuple[Value, ...]] = field(default_factory=list)  # new values of variables, summed together
    gradients: list[Value] = field(default_factory=list)
    squares_cell: int | None = None  # has the sum of their squares, or -1 if that is not finite
    cells: range = range(0)  # of it and all within it. The first counts its runs

    def values(self) -> Iterator[Value]:
        yield from self.own_arguments
        for op in self.ops:
            yield from op.values

    def children(self) -> Iterator["Body"]:
        return (body for op in self.ops for body in op.bodies if not body.is_condition)

    def walk(self) -> Iterator["Body"]:
        yield self
        for child in self.children():
            yield from child.walk()

    def written(self) -> list[Variable]:
        return list(dict.fromkeys(write.variable for body in self.walk() for op in body.ops for write in op.writes))


@dataclass(eq=False)
class Plan:
    top: Body
    graph: Graph
    values: list[Value]  # by position
    variables: list[Variable]
    passes: list[Body]  # those that hold the last backward pass in the source: each run of one is a step
    loss: Value | None  # at its root, if anything needs that value
    has_bad_constant: bool
    watched_variables: list[Value]  # arguments, or a session's nodes, that stand for a variable
    gauges: GraphGauges | None
    figures: dict[str, Value]  # by the column of the steps table that each gives

    @functools.cached_property
    def last_writes(self) -> dict[Variable, Value]:
        return last_writes(self.top.walk())

    @functools.cached_property
    def gradient_writes(self) -> list[Write]:
        """Of what it has computed from a gradient."""
        return [write for body in self.top.walk() for op in body.ops for write in op.writes if write.value.is_gradient]

    @functools.cached_property
    def collectives(self) -> list[Op]:
        return [op for body in self.top.walk() for op in body.ops if ops.is_collective(op.node.op)]

    def passes_within(self, body: Body) -> list[Body]:
        return [own for own in self.passes if own.cells.start in body.cells]

    def bodies(self) -> Iterator[Body]:
        """All of them, with the conditions of loops."""
        pending = [self.top]
        while pending:
            yield (body := pending.pop())
            pending += [inner for op in body.ops for inner in op.bodies]


def last_writes(bodies: Iterable[Body]) -> dict[Variable, Value]:
    writes = (write for body in bodies for op in body.ops for write in op.writes)
    return {write.variable: write.value for write in sorted(writes, key=lambda write: write.value.position)}
