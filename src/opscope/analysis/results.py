"""The typed results that the commands print. With `--json`, their fields are the keys."""

from dataclasses import dataclass, field
from typing import Literal

from opscope.recording.records import Frame, Site


@dataclass(frozen=True)
class PathSite(Site):
    """An op that the offending elements passed through.

    `forward_op` is the op whose gradient it computes. `note` says what happened to the value here, and `after_break`
    that ops just before this one are left out.
    """

    forward_op: str | None = None
    note: str | None = None
    after_break: bool = False


@dataclass(frozen=True)
class CauseSite(Site):
    """A line before the origin that explains the offending value, with one sentence on how."""

    text: str = ""


@dataclass(frozen=True)
class Batch:
    """The failing batch. `rows` count in the data set and `positions` in the batch; `tensors` has the `seq` of each."""

    text: str | None
    rows: list[int] | None
    positions: list[int] | None
    tensors: dict[str, int]


@dataclass(frozen=True)
class Excerpt:
    """The source lines of one expression. It begins at character `start` of the first and ends at `end` of the last."""

    frame: Frame
    lines: list[str]
    start: int | None
    end: int | None


@dataclass(frozen=True)
class Element:
    """An offending element of the origin's result, and the input values that gave it."""

    index: list[int]
    value: float
    inputs: dict[str, float]


@dataclass(frozen=True)
class TrendPoint:
    """How large a growing value was in one step."""

    step: int
    magnitude: float


@dataclass(frozen=True)
class HarmDone:
    """One use of a non-finite value that ruins a run. docs/format.md#harms lists the kinds."""

    kind: str
    text: str
    site: Site | None


@dataclass(frozen=True)
class Finding(Site):
    """A bug that makes no NaN. `text` has the evidence, and `id` is the kind.

    It is `certain` if the run proves a fault, and `suspected` if it proves a fact that only the author can judge.
    """

    id: str = ""
    certainty: Literal["certain", "suspected"] = "suspected"
    text: str = ""
    remedy: str = ""
    source: Excerpt | None = None


@dataclass(frozen=True)
class Checked:
    """How one kind of finding was looked for. `note` says why it was not, or what the look left out."""

    id: str
    looked: bool
    note: str | None = None
    silenced: int = 0  # findings, by comments in the source


@dataclass(frozen=True)
class Why:
    """Where a fault was born, how, and its path to the symptom.

    docs/how-it-works.md explains the verdicts and lists the ids of mechanisms, and docs/causes.md explains `causes`,
    `rows` and `clock`.
    """

    verdict: Literal["fault", "healthy", "unknown"]
    origin: Site | None = None  # the op that made the value
    mechanism: str | None = None  # why it did, in words
    path: list[PathSite] = field(default_factory=list)  # from the origin to the harm
    gaps: list[str] = field(default_factory=list)  # what was not captured
    summary: str = ""  # the answer's first sentences
    harm: HarmDone | None = None
    mechanism_id: str | None = None
    details: list[str] = field(default_factory=list)
    remedy: str | None = None
    source: list[Excerpt] = field(default_factory=list)  # the origin's expression
    elements: list[Element] = field(default_factory=list)  # a few of the offending ones
    trend: list[TrendPoint] = field(default_factory=list)  # growth over steps
    other_sources: list[Site] = field(default_factory=list)  # of other non-finite values in the same elements
    other_harms: list[HarmDone] = field(default_factory=list)  # from other lines
    iteration: int | None = None  # of the compiled loop that the origin is in, from 0
    causes: list[CauseSite] = field(default_factory=list)  # from the origin back
    rows: list[int] | None = None  # the offending examples, by their indices in the data set
    batch: Batch | None = None
    clock: dict[str, int] = field(default_factory=dict)  # the program's own counts of steps, at the origin
    findings: list[Finding] = field(default_factory=list)  # of `opscope check`
    checks: list[Checked] = field(default_factory=list)


@dataclass(frozen=True)
class Attempt:
    """One job or lone process of a recording, as its lowest rank describes it."""

    attempt: int
    command: list[str]
    ending: str | None


@dataclass(frozen=True)
class RunInfo:
    """What ran, and how much of it the recording holds."""

    framework: str | None
    ops: int
    steps: int
    ranks: list[int]
    complete: bool  # every process ended, and none of their files is damaged or missing
    gaps: list[str]
    recording: str
    command: list[str]
    host: str | None
    started: float | None  # in Unix seconds
    seconds: float | None
    ending: str | None  # finished, stopped, exception or cut_off; None while it runs, or if it was killed
    error: str | None  # the last line of the exception
    versions: dict[str, str]
    settings: dict[str, object]
    options: dict[str, object]
    feeds: list[str] = field(default_factory=list)  # of the last Session.run
    fetches: list[str] = field(default_factory=list)
    command_masked: bool = False  # a credential was taken out of `command`, which therefore cannot be run as it is
    attempts: list[Attempt] = field(default_factory=list)  # `command` and `ending` above are the first one's
