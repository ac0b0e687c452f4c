"""The typed results that a report draws. A magnitude is the largest finite absolute value, with masks set aside."""

from dataclasses import dataclass, field
from typing import Any, Literal

from opscope.analysis.diff.results import Diff
from opscope.analysis.inspection.results import Health
from opscope.analysis.results import RunInfo, Why
from opscope.recording.records import Frame, Site

Role = Literal["input", "origin", "between", "harm"]


@dataclass(frozen=True)
class Call(Frame):
    """One entry of a stack, with its source line."""

    owner: str
    text: str | None


@dataclass(frozen=True)
class Stop:
    """A node of the path graph. `stack` is an index into `Overview.stacks`, and `bad` counts NaN, +Inf and -Inf."""

    site: Site
    role: Role
    forward_op: str | None
    note: str | None
    after_break: bool
    dtype: str | None = None
    shape: list[int] | None = None
    health: Health | None = None
    bad: tuple[int | None, int | None, int | None] = (None, None, None)
    min: float | None = None
    max: float | None = None
    stack: int | None = None
    inside: Frame | None = None  # the line of a library that the user's line led to


@dataclass(frozen=True)
class Op:
    """One output of one op, over all its runs."""

    name: str
    phase: str
    dtype: str | None
    health: Health | None
    runs: int
    bad_runs: int
    min: float | None
    max: float | None
    stack: int


@dataclass(frozen=True)
class Line:
    """`ops` are indices into `Overview.ops`, and leave out `omitted` more. `mark` is the line's part in the fault."""

    number: int
    ops: list[int]
    omitted: int
    health: Health | None
    magnitude: float | None
    mark: Literal["origin", "cause", "path", "finding"] | None


@dataclass(frozen=True)
class Listing:
    """A source file's whole `text`, and the `lines` of it that are worth showing."""

    file: str
    owner: str
    text: list[str]
    lines: list[Line]
    health: Health | None


@dataclass(frozen=True)
class Point:
    """A step, or a span of steps, which stands at its peak. If it held a NaN or Inf it is `bad`, and stands there."""

    step: int
    value: float | None
    bad: bool


@dataclass(frozen=True)
class Curve:
    label: str
    points: list[Point]


@dataclass(frozen=True)
class Rise:
    """From `step` on, a module's `curve` grows. The op `name` was its first to, and went from `before` to `peak`."""

    step: int
    curve: str
    name: str
    frame: Frame | None
    before: float
    peak: float
    peak_step: int


@dataclass(frozen=True)
class Chart:
    """`dtype` is the narrowest that its tensors have, and None for what is no magnitude, such as the loss.

    Where it `is_mixed`, others are wider, and may rightly pass that dtype's limits.
    """

    title: str
    dtype: str | None
    curves: list[Curve]
    notable: bool = True
    is_mixed: bool = False
    rise: Rise | None = None

    @property
    def steps(self) -> list[int]:
        """Those that have a value to draw. Zero has no place on the log scale of a magnitude."""
        points = (point for curve in self.curves for point in curve.points)
        return sorted({point.step for point in points if point.value or (point.value == 0 and self.dtype is None)})

    @property
    def peak(self) -> float | None:
        values = (point.value for curve in self.curves for point in curve.points if point.value is not None)
        return max(values, default=None)

    @property
    def peak_step(self) -> int | None:
        peak, points = self.peak, (point for curve in self.curves for point in curve.points)
        return min((point.step for point in points if peak is not None and point.value == peak), default=None)

    @property
    def bad_steps(self) -> list[int]:
        return sorted({point.step for curve in self.curves for point in curve.points if point.bad})


@dataclass(frozen=True)
class Training:
    """A chart for each figure of the steps table. `skipped` has the first skipped step of each span that has one."""

    charts: list[Chart] = field(default_factory=list)
    extent: tuple[int, int] = (0, 0)
    skipped: list[int] = field(default_factory=list)
    skipped_count: int = 0
    fault_step: int | None = None


@dataclass(frozen=True)
class Margin:
    """How near a line came to a limit: `room` is the factor by which its `magnitude` may still grow, or shrink."""

    frame: Frame | None
    text: str | None
    name: str
    dtype: str
    step: int
    magnitude: float
    room: float
    room_in_float16: float
    bad_runs: int


@dataclass(frozen=True)
class HeatMap:
    """A kept tensor as a grid, with its last axis across. Each cell stands for a `block` of rows and columns.

    `cells` holds each block's finite value of the largest magnitude, and is None if values are left out. The other
    grids are boolean: `blamed` marks the elements of an input that gave a non-finite result. `bad_at` has the first
    indices of NaN, of +Inf and of -Inf.
    """

    title: str
    name: str | None
    step: int
    dtype: str | None
    shape: list[int]
    block: tuple[int, int]
    cells: Any
    nan: Any
    pos_inf: Any
    neg_inf: Any
    blamed: Any
    bad: tuple[int, int, int]
    bad_at: tuple[list[list[int]], ...]
    min: float | None
    max: float | None

    @property
    def first_bad(self) -> list[int] | None:
        return min((indices[0] for indices in self.bad_at if indices), default=None)


@dataclass(frozen=True)
class Rank:
    """One process of a job. `harm_step` is the first step at which it met harm."""

    attempt: int
    rank: int
    host: str | None
    ops: int
    steps: int
    ending: str | None
    harm_step: int | None
    loss: float | None
    is_origin: bool
    is_shown: bool


@dataclass(frozen=True)
class Overview:
    """Source, charts and margins are those of the one process that `is_shown`. `left_out` says what did not fit.

    The chart of the `whole` program stands in where the origin has none.
    """

    why: Why
    info: RunInfo
    path: list[Stop]
    has_values: bool = True
    heat_maps: list[HeatMap] = field(default_factory=list)
    origin: Chart | None = None
    whole: Chart | None = None
    training: Training = field(default_factory=Training)
    cause_lines: list[str | None] = field(default_factory=list)  # the text of the line of each of `why.causes`
    lacks_ranges: bool = False
    modules: list[Chart] = field(default_factory=list)
    overflow: list[Margin] = field(default_factory=list)
    underflow: list[Margin] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    stacks: list[list[int]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @property
    def loss(self) -> Chart | None:
        return next((chart for chart in self.training.charts if chart.title == "loss"), None)

    @property
    def first_to_grow(self) -> Chart | None:
        return next((chart for chart in self.modules[:1] if chart.rise), None)


@dataclass(frozen=True)
class Comparison:
    """Two runs along the path of their difference. Each chart has a curve for run A and one for run B."""

    diff: Diff
    a: Overview
    b: Overview
    error: Chart | None
    origin: Chart | None
    loss: Chart | None
    modules: list[Chart]
