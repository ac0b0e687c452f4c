"""The typed results of the inspection commands. With `--json`, their fields are the keys. Times are in nanoseconds."""

from dataclasses import dataclass, field
from typing import Any, Literal

from opscope.recording.records import Frame, TensorInfo

Health = Literal["nan", "inf", "unmeasured", "finite"]


@dataclass(frozen=True)
class Event(TensorInfo):
    """One output of one run of an op, or the run itself if it gave no tensor: then `slot` and `health` are None.

    `mean`, `norm`, `zeros` and `fingerprint` need `--detail stats`. `call` is the call of a compiled graph, and
    `iteration` the repeat of a name in a long loop. In a dump or a model, an op that did not run has a negative `seq`.
    """

    node: str  # the name of its op
    slot: int | None  # which output it is
    device: str | None
    health: Health | None
    size: int | None  # in bytes
    time: int | None  # since the recording began
    duration: int | None  # of the op, on its first output
    inputs: list[int]  # the `seq` of each event that it was computed from
    kept: bool  # whether `Recording.value` has its values
    mean: float | None
    norm: float | None
    zeros: int | None
    fingerprint: int | None
    call: int | None
    iteration: int | None
    called_frame: Frame | None = field(default=None, kw_only=True)  # `library_frame`, if the user's line led to it


@dataclass(frozen=True)
class Feed(Event):
    """An input of a step. `feed` names the root module's argument, and is None for other data that came in."""

    feed: str | None


@dataclass(frozen=True)
class Bin:
    low: float
    high: float
    count: int


@dataclass(frozen=True)
class Statistics:
    """Counts of an array's elements. The rest describes the finite ones, by magnitude if they are complex."""

    count: int
    nan: int
    neg_inf: int
    negative: int
    zero: int
    positive: int
    pos_inf: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    histogram: list[Bin]


@dataclass(frozen=True)
class Values:
    """An array, its statistics, where its first non-finite elements are, and which lie in the ranges asked for."""

    array: Any
    statistics: Statistics
    non_finite_at: list[list[int]]
    ranges: list[tuple[float, float]]
    in_ranges: Any
    count_in_ranges: int | None


@dataclass(frozen=True)
class TensorDetail(Event):
    """Run `number` of the `runs` that this name had in its step. `watch` is the regex that would keep its values."""

    number: int
    runs: int
    slice: str | None
    values: Values | None
    watch: str | None


@dataclass(frozen=True)
class Evaluation:
    """`values` is None unless `result` is a number or an array of numbers."""

    expression: str
    result: Any
    values: Values | None
    tensors: list[Event]


@dataclass(frozen=True)
class StackFrame(Frame):
    """`owner` is user, library, framework or python. The call spans characters `start` to `end` of `text`."""

    host: str | None
    owner: str
    text: str | None
    start: int | None
    end: int | None


@dataclass(frozen=True)
class StepRange:
    """The finite range and the worst health of one tensor, from `first_step` to `last_step`."""

    first_step: int
    last_step: int
    min: float | None
    max: float | None
    health: Health


@dataclass(frozen=True)
class Branch:
    """One row of a tree. `event` is None if it is no longer recorded. A `repeated` one is expanded in another row.

    An `inferred` edge is one between functions, which a dump does not hold.
    """

    depth: int
    seq: int
    name: str | None
    event: Event | None
    control: bool
    repeated: bool
    inferred: bool


@dataclass(frozen=True)
class Tree:
    """Rows in reading order. `cut` says that the limit left some out, and `deeper` that the depth did."""

    root: Event
    direction: Literal["inputs", "outputs"]
    branches: list[Branch]
    cut: bool
    deeper: bool
    searched_through_step: int | None


@dataclass(frozen=True)
class OpDetail(Event):
    """One run of an op. A gradient op has its `forward` op's `traceback`, and `run_traceback` is where it ran."""

    kernel: str | None
    graph: str | None
    attributes: dict[str, Any]
    forward: str | None
    outputs: list[Event]
    producers: Tree
    recipients: Tree
    dumps: list[Event]
    dump_count: int
    watch: str | None
    traceback: list[StackFrame]
    run_traceback: list[StackFrame] | None


@dataclass(frozen=True)
class SourceLine:
    """`ops` leaves out `omitted` names, and `non_finite` tells the health of those that held a NaN or Inf."""

    line: int
    text: str
    ops: list[str]
    omitted: int
    non_finite: dict[str, Health]
    health: Health | None
    min: float | None
    max: float | None
    time: int | None


@dataclass(frozen=True)
class AnnotatedSource:
    """Without `has_text` the file could not be read at run time, and `lines` holds only those that made ops."""

    file: str
    host: str | None
    has_text: bool
    lines: list[SourceLine]


@dataclass(frozen=True)
class SourceFile:
    """`ops` and `tensors` count names, and `dumps` counts watched values."""

    file: str
    host: str | None
    owner: str
    ops: int
    tensors: int
    dumps: int
    first_line: int | None
    health: Health | None


@dataclass(frozen=True)
class OpCost:
    """`time` is the total of the op's `runs` that were timed, and `start` is when the first began."""

    name: str
    op: str
    file: str | None
    line: int | None
    rank: int
    phase: str
    module: str | None
    device: str | None
    runs: int
    start: int | None
    time: int


@dataclass(frozen=True)
class GraphNode:
    """Inputs are positions in the same graph, and -1-k is the call's argument k."""

    position: int
    name: str
    op: str
    shape: list[int] | None
    inputs: list[int]
    control_inputs: list[int]


@dataclass(frozen=True)
class Graph:
    """A compiled graph."""

    id: int
    name: str | None
    parent: int | None
    attempt: int
    rank: int
