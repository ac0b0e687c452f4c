"""The answer of `diff`. With `--json`, its fields are the keys."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from opscope.analysis.results import Excerpt
from opscope.recording.records import Frame, Site


class Cause(StrEnum):
    """What differs at the op where two runs part. docs/diff.md explains each."""

    ATTRIBUTE = "attribute"
    DTYPE = "dtype"
    SHAPE = "shape"
    LAYOUT = "layout"
    RANDOM = "random"
    INPUT = "input"
    WEIGHT = "weight"
    OP = "op"
    EXTRA_OP = "extra_op"
    OPERANDS = "operands"
    KERNEL = "kernel"
    COMPILED = "compiled"
    AMPLIFIED = "amplified"
    DRIFT = "drift"
    COLLECTIVE = "collective"
    EARLIER = "earlier"


@dataclass(frozen=True)
class Change:
    """Something that has one value in run A and another in run B. None means that the run does not have it."""

    name: str
    a: object
    b: object


@dataclass(frozen=True)
class Parting:
    """An op whose inputs agree and whose outputs do not. `a` or `b` is None if only the other run has the op.

    `changes` are its attributes, dtype and shape where they differ, and `figures` the statistics of its result.
    `error` and `input_error` are relative, and None where they are not known. The source of a run that lacks the op
    is that of the op with which it goes on.
    """

    a: Site | None
    b: Site | None
    cause: Cause
    explanation: str
    details: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    figures: list[Change] = field(default_factory=list)
    error: float | None = None
    input_error: float | None = None
    source_a: list[Excerpt] = field(default_factory=list)
    source_b: list[Excerpt] = field(default_factory=list)


@dataclass(frozen=True)
class Stage:
    """An op that the difference passed through, with the relative error of its result.

    `library_a` and `library_b` are the lines at which it ran, where the user's line called into a library.
    """

    a: Site
    b: Site
    error: float | None
    library_a: Frame | None = None
    library_b: Frame | None = None


@dataclass(frozen=True)
class StepGrowth:
    """How far apart the runs are in one step. `error` is the median over the tensors that differ at all."""

    step: int
    compared: int
    differing: int
    error: float | None
    loss_a: float | None
    loss_b: float | None


@dataclass(frozen=True)
class Counts:
    """Of results of ops, in the steps that both runs have. The `doubtful` are among the unmatched."""

    matched: int = 0
    compared: int = 0
    differing: int = 0
    unmatched_a: int = 0
    unmatched_b: int = 0
    doubtful: int = 0


@dataclass(frozen=True)
class Diff:
    """Where two runs part, what differs there, and how the difference grows.

    `a` and `b` name the recordings. `others` are later ops that differ although their inputs agree, `path` follows the
    difference through its step, and `growth` over steps. `settings` are the seeds, versions and flags that differ.
    `gaps` say what could not be compared, and `notes` what differs without deciding the verdict.
    """

    verdict: Literal["same", "diverged", "unknown"]
    first: Parting | None
    summary: str
    a: str
    b: str
    rtol: float | None = None
    atol: float | None = None
    others: list[Parting] = field(default_factory=list)
    path: list[Stage] = field(default_factory=list)
    growth: list[StepGrowth] = field(default_factory=list)
    settings: list[Change] = field(default_factory=list)
    counts: Counts = Counts()
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
