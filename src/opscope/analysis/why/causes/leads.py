"""What is being followed back, and what a rule makes of one op on the way."""

from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum

from opscope.analysis.dtypes import LIMITS
from opscope.analysis.results import TrendPoint
from opscope.analysis.why.upstream import Bounds, Tensor
from opscope.analysis.wording import number
from opscope.recording.reader import Row


class Offence(Enum):
    """What is wrong with the element, as a sentence names it. False is a zero, and true the value 1."""

    ZERO = "the zero"
    TINY = "the tiny value"
    NEGATIVE = "the negative number"
    LARGE = "the large value"
    VALUE = "the {}"
    EQUAL = "the repeated value"
    EMPTY = "the empty tensor"
    MASKED = "the -Inf"
    COMPARED = "the value that was compared"


class Fit(IntEnum):
    """Whether a tensor holds such an element, as far as its range shows."""

    NO = 0
    MAYBE = 1
    YES = 2


@dataclass(frozen=True)
class Lead:
    tensor: Tensor
    offence: Offence
    value: float | None = None
    is_whole: bool = False  # it holds for each of the elements that an op has reduced to one
    is_tentative: bool = False  # it is one of several, of which the others may explain more
    # These two last for as long as the element is only carried.
    state: Row | None = None
    seen: Bounds | None = None

    @property
    def what(self) -> str:
        is_integer = self.value is not None and self.tensor.dtype not in LIMITS
        return self.offence.value.format(number(self.value or 0, ".0f" if is_integer else None))

    def to(self, tensor: Tensor, offence: Offence | None = None, value: float | None = None) -> "Lead":
        """An input of the op, in which the element had this offence, or else the same."""
        return Lead(tensor, offence or self.offence, value if offence else self.value, self.is_whole, self.is_tentative)

    def over(self, tensor: Tensor, offence: Offence | None = None) -> "Lead":
        """Likewise for an input of a reduction."""
        return replace(self.to(tensor, offence), is_whole=True)

    def carried(self, tensor: Tensor) -> "Lead":
        return replace(self, tensor=tensor)

    def fit(self, tensor: Tensor) -> Fit:
        if self.offence is Offence.EMPTY:
            return Fit.YES if tensor.size == 0 else Fit.NO
        if self.offence is Offence.MASKED:
            return Fit.YES if tensor.event["neg_inf"] else Fit.NO
        if (bounds := tensor.bounds) is None or self.offence in (Offence.EQUAL, Offence.COMPARED):
            return Fit.MAYBE
        (low, high), value = bounds, self.value or 0
        match self.offence:
            case Offence.NEGATIVE:
                return Fit.YES if low < 0 else Fit.NO
            case Offence.LARGE:
                return Fit.YES if tensor.magnitude >= abs(value) / 2 else Fit.NO
            case Offence.TINY:
                return Fit.YES if min(map(abs, bounds)) <= 2 * abs(value) else Fit.MAYBE if low < 0 < high else Fit.NO
        return Fit.YES if value in bounds else Fit.MAYBE if low < value < high else Fit.NO

    def likeliest(self, tensors: list[Tensor]) -> Tensor | None:
        """The one of these that can have given the element. None if the ranges do not single it out."""
        best = max(map(self.fit, tensors), default=Fit.NO)
        fitting = list({own.root.seq: own for own in tensors if best and self.fit(own) == best}.values())
        if len(fitting) > 1 and self.is_whole:
            fitting = [own for own in fitting if own.bounds == (self.value or 0,) * 2] or fitting
        return fitting[0] if len(fitting) == 1 else None


@dataclass(frozen=True)
class Finding:
    """One sentence about the op of `tensor`, or about the code at `stack` that has to do with it."""

    tensor: Tensor
    text: str
    remedy: str | None = None
    stack: int | None = None
    line: tuple[int, str] | None = None  # another line of the user's file, and its function
    is_data: bool = False
    is_inconclusive: bool = False  # it is told only if nothing else explains the element
    is_state: bool = False
    trend: list[TrendPoint] = field(default_factory=list)
    began: int = 0  # the step at which its growth did
    lost_epsilon: str | None = None  # how


# What explains the element, and where it goes on. Nothing at all means that the rule has no more to say.
Clues = list[Finding | Lead]


def span(bounds: Bounds | None) -> str:
    """Such as `from 0.0 to 2.5`."""
    if bounds is None:
        return "of unmeasured size"
    return f"all {number(bounds[0])}" if bounds[0] == bounds[1] else f"from {number(bounds[0])} to {number(bounds[1])}"


def sentence(text: str) -> str:
    """A name keeps its case."""
    return text[0].upper() + text[1:] if text.startswith(("the ", "a ")) else text
