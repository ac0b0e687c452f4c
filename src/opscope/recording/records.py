"""An op and a tensor as users see them, whether read from a recording or handed to a callback as they run."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Frame:
    """One entry of a stack."""

    file: str
    line: int | None
    function: str


@dataclass(frozen=True)
class Site:
    """One run of one op. `file` and `line` are in the user's own code; `(attempt, rank, seq)` identifies it."""

    op: str  # its type, such as log
    name: str  # the same in every step and run, such as encoder.1.attn/softmax_2:0
    file: str | None
    line: int | None
    step: int
    rank: int
    phase: str  # input, forward, backward or optimizer
    module: str | None
    library_frame: Frame | None  # the innermost frame of a library
    function: str | None
    attempt: int
    seq: int


@dataclass(frozen=True)
class TensorInfo(Site):
    """One output of one op. `min` and `max` are those of its finite elements, and None means not measured."""

    dtype: str | None
    shape: list[int] | None
    finite: bool | None
    nan: int | None  # this and the next two count elements
    pos_inf: int | None
    neg_inf: int | None
    min: float | None
    max: float | None
    uninitialised: bool = field(default=False, kw_only=True)  # a watched variable that had no value yet


@dataclass(frozen=True)
class OpInfo(Site):
    """An op that has run, with each tensor that it returned or wrote. Its `name` has no output slot."""

    outputs: list[TensorInfo]
