"""What the program did since the last check, in a form that can run again.

A tensor that the taped ops made is held weakly, as a replay makes it anew. One that was there before is held, together
with the old contents of whatever is written over.
"""

import bisect
import dataclasses
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from opscope.capture.stacks import Stack
from opscope.capture.torch import private
from opscope.capture.torch.guard.private import is_leaf, is_orphan
from opscope.capture.torch.locator import Scope
from opscope.capture.torch.storages import Layout, has_storage
from opscope.capture.torch.values import PLAIN_TYPES, elements_of
from opscope.recording.vocabulary import Harm

_ENTRIES, _HELD_BYTES = 20_000, 96 * 2**20
_SCALARS = (int, float, bool, type(None))
_SMALL_BYTES = 2**16
_MOST_RECEIVED_BYTES = 256 * 2**20


@dataclass(eq=False, slots=True)
class Entry:
    """One thing that ran, and the circumstances. In `args` and `kwargs` a tuple is a `Use`, and a list any sequence."""

    action: Any
    stack: Stack
    scope: Scope
    step: int
    lap: int
    has_begun: bool
    has_grad: bool
    is_inference: bool
    is_allowed: bool
    is_scaling: bool
    nodes: int = 0  # how many autograd nodes its thread had made once it had run
    forward: "Entry | None" = None  # for a gradient op that was taped by itself
    args: Any = ()
    kwargs: Any = None
    results: Any = None
    draws: Any = ()
    may_fail: bool = False


class Block:
    """One storage. It is `held` if it is older than the tape, and else `slots` are the results that lie in it."""

    __slots__ = ("dtype", "held", "is_stale", "last_use", "maker", "size", "slots", "storage", "unchecked", "undo")

    def __init__(self, storage: UntypedStorage, dtype: torch.dtype, maker: Entry | None) -> None:
        self.storage, self.size, self.dtype, self.maker = weakref.ref(storage), storage.nbytes(), dtype, maker
        self.held = None if maker else storage
        self.slots: list[Slot] | None = [] if maker else None
        self.undo: list[tuple[Layout, Tensor]] | None = None
        self.unchecked: list[Layout] | None = None
        self.is_stale = False  # another process may have written to it since its last use
        self.last_use = 0

    @property
    def is_saved_whole(self) -> bool:
        return bool(self.undo) and self.undo[-1][1].nbytes >= self.size > 0  # type: ignore[index]


class Slot:
    """One tensor. A `layout` says that no taped op returned it, and where it lies in its block."""

    __slots__ = ("block", "held", "hooks", "last_use", "layout", "tensor")

    def __init__(self, tensor: Tensor, block: Block | None, layout: Layout | None = None) -> None:
        self.tensor: Any = weakref.ref(tensor)
        self.block, self.layout, self.last_use = block, layout, 0
        self.held: Tensor | None = None  # if it is older than the tape and has no plain storage
        self.hooks: dict[object, list[Any]] | None = None


Use = tuple[Slot, bool]  # and whether the tensor required a gradient just then


class Refill(NamedTuple):
    """The action of an entry that gives a block the contents which a collective left in it."""

    block: Block
    contents: UntypedStorage


class Probe(NamedTuple):
    """Values that would be harm of this kind if they were not finite."""

    kind: Harm
    entry: Entry
    tensors: list[Tensor]
    is_logged: bool = False


@dataclass(eq=False)
class Tape:
    first_step: int
    first_node: int = field(default_factory=private.next_node_number)
    entries: list[Entry] = field(default_factory=list)
    slots: dict[int, Slot] = field(default_factory=dict)
    blocks: dict[int, Block] = field(default_factory=dict)
    displaced: list[Block] = field(default_factory=list)  # of freed storages, whose id a new one has taken
    leaves: dict[Slot, None] = field(default_factory=dict)
    probes: list[Probe] = field(default_factory=list)
    functions: weakref.WeakKeyDictionary[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)
    tested: list[UntypedStorage] = field(default_factory=list)  # kept for the check, as in `if isnan(loss): break`
    received: set[int] = field(default_factory=set)
    saved_bytes: int = 0  # of old contents, beyond one copy of each storage
    orphaned_bytes: int = 0  # of the storages that only the tape keeps alive, when last counted
    received_bytes: int = 0
    flaw: str | None = None  # why it cannot be replayed
    has_graphs: bool = False
    has_subclass_nodes: bool = False  # autograd ran on a subclass such as DTensor, above the ops that are taped
    backward_in_progress: Entry | None = None
    refusal: tuple[Entry, list[Tensor]] | None = None  # the latest entry that raised, and its arguments

    @property
    def is_full(self) -> bool:
        """It should end at the next quiet moment."""
        return len(self.entries) > _ENTRIES or self.saved_bytes + self.orphaned_bytes > _HELD_BYTES

    @property
    def is_overfull(self) -> bool:
        """It must end now, even in the middle of a forward pass."""
        return len(self.entries) > 8 * _ENTRIES or self.saved_bytes + self.orphaned_bytes > 8 * _HELD_BYTES

    def count_orphans(self) -> None:
        large = [block for block in list(self.blocks.values()) if block.size > _SMALL_BYTES and block.held is not None]
        self.orphaned_bytes = sum(block.size for block in large if is_orphan(block.held))

    def successor(self, step: int) -> "Tape":
        """Lets go of everything but the parameters, which the next tape would only have to meet again."""
        tape = Tape(step)
        for slot in self.leaves:
            block, tensor = slot.block, slot.tensor()
            if slot.layout and block and block.maker is None and tensor is not None and not block.is_stale:
                tape.slots[id(tensor)], tape.blocks[id(block.held)] = slot, block
            slot.hooks = None
        for block in (*self.blocks.values(), *self.displaced):
            block.maker = block.slots = None  # cycles, which only the garbage collector would free
        return tape

    def encode(self, value: Any, into: list[Entry], entry: Entry) -> Any:
        if isinstance(value, (list, tuple)):
            encoded = list(value)
            for index, item in enumerate(encoded):
                if isinstance(item, Tensor):
                    encoded[index] = self.use(item, into, entry)
                elif type(item) not in _SCALARS:
                    encoded[index] = self.encode(item, into, entry)
            return encoded
        if isinstance(value, Tensor):
            return self.use(value, into, entry)
        if type(value) is UntypedStorage:
            return self._block(value, torch.uint8, None)
        return value

    def use(self, tensor: Tensor, into: list[Entry], entry: Entry) -> Use:
        """`entry` is about to read the tensor, and will be the next of the entries `into`."""
        slot = self.slots.get(id(tensor))
        if slot is None or slot.tensor() is not tensor:
            slot = self._meet(tensor)
        if (block := slot.block) is not None:
            if block.storage() is not tensor.untyped_storage():  # as after `.data =`
                slot = self._meet(tensor)
            elif block.is_stale:
                self._refill(block, into, entry)
        slot.last_use = len(self.entries)
        if not tensor.requires_grad:
            return slot, False
        if slot not in self.leaves and is_leaf(tensor):
            self.leaves[slot] = None
        return slot, True

    def produced(self, value: Any, entry: Entry) -> Any:
        """The slots of what `entry` returned."""
        if not isinstance(value, Tensor):
            return [self.produced(item, entry) for item in value] if isinstance(value, (list, tuple)) else None
        slot, block = self.slots.get(id(value)), None
        if has_storage(value):
            block = self._block(value.untyped_storage(), value.dtype, entry)
        if slot is None or slot.tensor() is not value or slot.block is not block:
            slot = self.slots[id(value)] = Slot(value, block)
            if block is not None and block.slots is not None:
                block.slots.append(slot)
        if block is None and (elements := elements_of(value)) is not None:
            holder = self._block(elements.untyped_storage(), elements.dtype, entry)
            holder.slots = None if holder.slots is None else [*holder.slots, slot]
        slot.last_use = len(self.entries)
        return slot

    def will_write(self, tensor: Tensor, entry: Entry) -> None:
        """The tensor is on the tape, and `entry` is about to change it."""
        slot = self.slots[id(tensor)]
        if slot.held is tensor and not self.flaw:
            slot.held = tensor.detach().clone()
        if (block := slot.block) is None or block.held is None:
            return
        _unchecked(block, tensor, entry)
        if block.undo is None:
            block.undo = []
        if not (self.flaw or block.is_saved_whole) and block.held.nbytes():
            block.undo.append((Layout.of(tensor), tensor.detach().clone()))
            self.saved_bytes += 0 if len(block.undo) == 1 else tensor.nbytes

    def entered(self, tensor: Tensor, entry: Entry) -> None:
        """`entry` brought this tensor in from outside PyTorch."""
        if (block := self.slots[id(tensor)].block) and block.held is not None:
            _unchecked(block, tensor, entry)

    def gradients(self) -> list[tuple[Slot, Tensor]]:
        """Of the leaves that have one."""
        return [
            (slot, gradient)
            for slot in self.leaves
            if (leaf := slot.tensor()) is not None and leaf.is_leaf and (gradient := leaf.grad) is not None
        ]

    def exchanged(self, tensor: Tensor) -> None:
        """A collective has been given this tensor, or has returned it."""
        if has_storage(tensor):
            storage = tensor.untyped_storage()
            self.received.add(id(storage))
            if block := self.block_of(storage):
                block.is_stale = True

    def block_of(self, storage: UntypedStorage) -> Block | None:
        """The id alone does not tell, as a new storage may take that of a freed one."""
        block = self.blocks.get(id(storage))
        return block if block is not None and block.storage() is storage else None

    def maker_of(self, node: Any) -> Entry | None:
        """The entry that made an autograd node."""
        number = private.node_number(node)
        at = bisect.bisect_right(self.entries, number, key=lambda entry: entry.nodes)
        return self.entries[at] if at < len(self.entries) and number >= self.first_node else None

    def forget(self, tensor: Tensor) -> None:
        """Let go of the weak reference, which `torch.utils.swap_tensors` refuses."""
        if slot := self.slots.pop(id(tensor), None):
            slot.tensor = lambda: None

    def has_open_graph(self) -> bool:
        """Whether a backward pass could yet run through taped ops."""
        alive = (slot.tensor() for slot in list(self.slots.values()))
        return bool(self.leaves) and any(
            tensor is not None and tensor.requires_grad and not is_leaf(tensor) for tensor in alive
        )

    def _meet(self, tensor: Tensor) -> Slot:
        if type(tensor) not in PLAIN_TYPES and private.has_own_dispatch(type(tensor)):
            self.flaw = self.flaw or f"{type(tensor).__name__} tensors cannot be replayed"
        if has_storage(tensor):
            block = self._block(tensor.untyped_storage(), tensor.dtype, None)
            slot, block.last_use = Slot(tensor, block, Layout.of(tensor)), len(self.entries)
        else:
            slot = Slot(tensor, None)
            slot.held = tensor
        self.slots[id(tensor)] = slot
        return slot

    def _block(self, storage: UntypedStorage, dtype: torch.dtype, maker: Entry | None) -> Block:
        block = self.blocks.get(id(storage))
        if block is None or block.storage() is not storage:
            if block is not None:
                self.displaced.append(block)
            block = self.blocks[id(storage)] = Block(storage, dtype, maker)
        elif block.dtype is torch.uint8:  # it came as bytes
            block.dtype = dtype
        return block

    def _refill(self, block: Block, into: list[Entry], user: Entry) -> None:
        block.is_stale, block.last_use = False, len(self.entries)
        if self.flaw or (storage := block.storage()) is None:
            return
        self.received_bytes += storage.nbytes()
        if self.received_bytes > _MOST_RECEIVED_BYTES:
            self.flaw = "this rank receives too much from the others to keep for a replay"
        else:
            with private.unobserved():
                action = Refill(block, storage.clone())
            into.append(dataclasses.replace(user, action=action, args=(), kwargs=None, draws=()))


def _unchecked(block: Block, tensor: Tensor, entry: Entry) -> None:
    """Values that no check has seen are in this part of an older storage."""
    block.maker, layout = entry, Layout.of(tensor)
    if block.unchecked is None:
        block.unchecked = [layout]
    elif block.unchecked[-1] != layout:
        block.unchecked.append(layout)
