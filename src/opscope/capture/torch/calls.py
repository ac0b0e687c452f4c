"""One op while it runs: its arguments, and what was known of them before it ran."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from opscope.capture.observers import Seen
from opscope.capture.rules.runs import Taint
from opscope.capture.sites import Attributes, Place, Site
from opscope.capture.torch.memory import Memory
from opscope.capture.torch.ops import Op, Role
from opscope.capture.torch.taints import StorageTaint, ViewTaint
from opscope.recording.summary import Summary


@dataclass(eq=False, slots=True)
class Operand:
    position: int
    index: int | None  # within a list argument
    role: Role
    given: Tensor
    elements: Tensor | None  # None if they cannot be read; once an in-place op has run, a copy from before it
    memory: Memory | None
    producers: tuple[int, ...]
    taint: StorageTaint | None
    is_copy: bool = False
    view_taint: ViewTaint | None = None

    @property
    def before(self) -> Tensor | None:
        """The elements that the op read, unless it has since overwritten them."""
        return self.elements if self.role is Role.READ or self.is_copy else None


@dataclass(eq=False, slots=True)
class Call:
    op: Op
    place: Place
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    operands: list[Operand] = field(default_factory=list)
    node_number: int = 0  # how many autograd nodes this thread had made when the op began
    attributes: Attributes = ()
    written: list[Operand] | None = None
    is_tainted: bool = False
    is_deferred: bool = False  # its values will be looked at with the backlog
    is_regular: bool = True  # every tensor is strided, so their elements line up as their shapes say
    doubt: str | None = None  # that what it seems to have given is its own
    by_index: dict[int | None, list[Operand]] | None = None
    seen: list[Seen] | None = None
    taints: dict[int, Taint | None] = field(default_factory=dict)  # of its results, by seq
    node: str = ""
    iteration: int | None = None
    started: int = 0
    duration: int | None = None

    def name_of(self, position: int) -> str:
        return self.op.arguments[position].name if position < len(self.op.arguments) else f"argument {position}"

    def results(self, result: Any) -> list[tuple[Tensor, Operand | None, int | None]]:
        """Each tensor that the op returned or wrote, with the argument that it was written into and its list index."""
        found: list[tuple[Tensor, Operand | None, int | None]] = []
        written = list(self.written or ())
        for index, item in enumerate(result if isinstance(result, (list, tuple)) else (result,)):
            for tensor in item if isinstance(item, (list, tuple)) else (item,):
                if isinstance(tensor, Tensor):
                    target = next((operand for operand in written if operand.given is tensor), None)
                    found.append((tensor, target, index))
                    if target is not None:
                        written.remove(target)
        return found + [(operand.given, operand, operand.index) for operand in written]

    def inputs_of(self, index: int | None) -> list[Operand]:
        """The operands that output `index` was computed from."""
        if not self.op.by_index:
            return [operand for operand in self.operands if operand.role is not Role.OVERWRITTEN]
        if self.by_index is None:
            self.by_index = {}
            for operand in self.operands:
                if operand.role is not Role.OVERWRITTEN:
                    self.by_index.setdefault(operand.index, []).append(operand)
        shared = self.by_index.get(None, [])
        return shared if index is None else self.by_index.get(index, []) + shared

    def scalars(self, index: int | None) -> Iterator[tuple[str, float]]:
        """The Python numbers that went into output `index`."""
        for name, value in self.attributes:
            if isinstance(value, list) and self.op.by_index and index is not None and index < len(value):
                value = value[index]
            is_flag = isinstance(value, bool) and name in self.op.attribute_names  # unlike the divisor in `x / False`
            if isinstance(value, int | float) and not is_flag:
                yield name, value

    def non_finite_scalar(self, index: int | None) -> float | None:
        return next((value for _, value in self.scalars(index) if not math.isfinite(value)), None)


class Output(NamedTuple):
    """One result of a call, once it has its event."""

    elements: Tensor
    memory: Memory
    seq: int
    site: Site
    summary: Summary
    inputs: list[Operand]
    index: int | None  # type: ignore[assignment]
    target: Operand | None  # the argument that the op wrote it into
