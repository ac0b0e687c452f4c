"""What a tape is made of: its entries, the action of each, and the slots and blocks that stand for tensors."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module

from opscope.capture.moment import Moment
from opscope.capture.stacks import Stack
from opscope.capture.torch.compiled.graphs import Graph
from opscope.capture.torch.compiled.interpreter import Autocasts
from opscope.capture.torch.locator import Scope
from opscope.capture.torch.ops import Op
from opscope.capture.torch.storages import Layout, WeakStorage, can_read, is_private
from opscope.capture.torch.survey import Given
from opscope.recording.vocabulary import Kind


@dataclass(eq=False, slots=True)
class Entry:
    """One thing that ran, and the circumstances. In `args` and `kwargs` a tuple is a `Use`, and a list any sequence."""

    action: "Action"
    stack: Stack
    scope: Scope
    moment: Moment
    has_grad: bool
    is_inference: bool
    position: int  # how many entries the tape had when it began. Other threads may add more before it ends
    thread: int
    nodes: int = 0  # how many autograd nodes its thread had made once it had run
    forward: "Entry | None" = None  # for a gradient op that was taped by itself
    args: Any = ()
    kwargs: Any = None
    results: Any = None
    draws: Any = ()
    may_fail: bool = False

    @property
    def is_entrance(self) -> bool:
        """Whether it only brings a tensor in from outside PyTorch."""
        return isinstance(self.action, Taped) and self.action.op.kind is Kind.INPUT


def gone() -> None:
    """Stands for a weak reference that has died."""


class Block:
    """One storage. If it `is_older` than the tape, `held` is it or a copy. Else `slots` are the results in it."""

    __slots__ = (
        "dtype", "held", "is_older", "is_stale", "last_use", "maker", "size", "slots", "storage", "unchecked", "undo",
        "wants_copy", "writer",
    )  # fmt: skip

    def __init__(self, storage: UntypedStorage | None, size: int, dtype: torch.dtype, maker: Entry | None) -> None:
        is_shared = storage is not None and not is_private(storage)
        self.storage: Callable[[], UntypedStorage | None] = gone
        if storage is not None:
            self.storage = WeakStorage(storage) if is_shared else weakref.ref(storage)
        self.size, self.dtype, self.maker = size, dtype, maker
        self.is_older, self.writer = maker is None, maker  # the entry that last changed it
        self.wants_copy = self.is_older and is_shared
        self.held = storage if self.is_older and not self.wants_copy else None
        self.slots: list[Slot] | None = [] if maker else None
        self.undo: list[tuple[Layout, Tensor]] | None = None
        self.unchecked: list[Layout] | None = None
        self.is_stale = False  # another process may have written to it since its last use
        self.last_use = 0

    @property
    def contents(self) -> UntypedStorage | None:
        """Of an older one. None if its memory was borrowed, and has gone."""
        if self.held is not None:
            return self.held
        return storage if (storage := self.storage()) is not None and can_read(storage) else None

    @property
    def is_saved_whole(self) -> bool:
        return bool(self.undo) and self.undo[-1][1].nbytes >= self.size > 0  # type: ignore[index]


class Slot:
    """One tensor. A `layout` says that no taped op returned it, and where it lies in its block."""

    __slots__ = ("block", "copied_from", "held", "hooks", "last_use", "layout", "tensor")
    copied_from: list[UntypedStorage]  # set with `held`: the storage of its elements, once `held` is a copy

    def __init__(self, tensor: Tensor | None, block: Block | None, layout: Layout | None = None) -> None:
        self.tensor: Any = gone if tensor is None else weakref.ref(tensor)
        self.block, self.layout, self.last_use = block, layout, 0
        self.held: Tensor | None = None  # if it is older than the tape and has no plain storage
        self.hooks: dict[object, list[Any]] | None = None


Use = tuple[Slot, bool]  # and whether the tensor required a gradient just then


class Taped(NamedTuple):
    """One op."""

    op: Op
    is_simple: bool


class Layers:
    """A call of PyTorch's own layers. `members` has each module's `__dict__` as it was, and the uses of its state."""

    __slots__ = ("autocasts", "members", "root")
    root: Module
    members: dict[Module, tuple[dict[str, Any], list[Any]]]
    autocasts: Autocasts


class GraphCall:
    """A call of compiled code."""

    __slots__ = ("autocasts", "graph")
    graph: Graph
    autocasts: Autocasts


@dataclass(eq=False, slots=True)
class Callback:
    """One call from the autograd engine: the slots of the gradients it was given, its ops, and what it returned."""

    given: Any = None
    entries: list[Entry] = field(default_factory=list)
    returned: Any = None


@dataclass(eq=False, slots=True)
class Custom:
    """A call of a custom autograd function. `outputs` are those of its `forward`."""

    entries: list[Entry] = field(default_factory=list)
    outputs: Any = None
    backward: list[Callback] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Backward:
    """A backward pass. `leaves` holds each leaf's gradient before it, and `gradients` its slot afterwards."""

    run: Callable[..., Any]
    is_scaled: bool
    leaves: dict[Slot, Any]
    gradients: dict[Slot, Any]
    detects_nan: bool = field(
        default_factory=lambda: torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
    )


class Feeding(NamedTuple):
    """The entry's `kwargs` were given to the model, or else a loader gave its `args`, which are the `loaded`."""

    recent: tuple[Given, ...]
    loaded: tuple[Given, ...] = ()


class Reading(NamedTuple):
    """A read-out that is no op."""

    op: Op


class Updating(NamedTuple):
    """The entry's `args` are the non-finite gradients that an optimizer was about to use."""

    target: str


class Refill(NamedTuple):
    """Gives a block the contents which a collective left in it, or else a kernel that is no op."""

    block: Block
    contents: UntypedStorage
    is_received: bool


Action = Taped | Layers | GraphCall | Custom | Backward | Feeding | Reading | Updating | Refill
