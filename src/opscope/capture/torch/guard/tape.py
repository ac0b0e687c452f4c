"""What the program did since the last check, in a form that can run again.

A tensor that the taped ops made is held weakly, as a replay makes it anew. Of one that was there before, the tape needs
the contents, and the old contents of whatever is written over. The rule for those:

- It keeps alive only memory that is PyTorch's alone. Other memory it copies while an op reads it, unless that is very
  large or has lasted for several tapes. Such memory is only borrowed, and is read if it is still there.
- Every byte that would be free but for the tape counts against one budget. Past it, the tape is checked and ends.
"""

import bisect
import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from opscope.capture.torch import private
from opscope.capture.torch.backups import Backups
from opscope.capture.torch.guard.entries import Backward, Block, Entry, Refill, Slot, Use, gone
from opscope.capture.torch.private import is_leaf, is_orphan
from opscope.capture.torch.storages import Layout, can_read, copy_of, has_storage, pieces_of
from opscope.capture.torch.values import PLAIN_TYPES, elements_of
from opscope.recording.vocabulary import Harm

_ENTRIES, _HELD_BYTES = 20_000, 96 * 2**20
_SHARE_WITHOUT_GRADIENTS = 1 / 8  # of those, as no backward pass will need the tape whole
_OVERFULL = 8
ENTRIES_BETWEEN_COUNTS, BYTES_BETWEEN_COUNTS = 256, 4 * 2**20
_LARGEST_COPIED, _MOST_COPIES = 512 * 2**20, 3
_SCALARS = (int, float, bool, type(None))
_SMALL_BYTES = 2**16
LARGEST_SCANNED = 2**30  # a larger storage is likely mapped from disk
_MOST_RECEIVED_BYTES = _MOST_UNSEEN_BYTES = 256 * 2**20


class Probe(NamedTuple):
    """Values that would be harm of this kind if they were not finite."""

    kind: Harm
    entry: Entry
    tensors: list[Tensor]
    is_logged: bool = False

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.entry.action, Backward) and self.entry.action.is_scaled


@dataclass(eq=False)
class Tape:
    first_step: int
    backups: Backups
    copies_made: weakref.WeakKeyDictionary[UntypedStorage, int] = field(default_factory=weakref.WeakKeyDictionary)
    first_nodes: dict[int, int] = field(default_factory=lambda: {threading.get_ident(): private.next_node_number()})
    entries: list[Entry] = field(default_factory=list)
    by_thread: dict[int, list[Entry]] = field(default_factory=dict)  # as far as they have been needed so
    running: set[Entry] = field(default_factory=set)  # begun, and not yet among the entries
    slots: dict[int, Slot] = field(default_factory=dict)
    blocks: dict[int, Block] = field(default_factory=dict)
    displaced: list[Block] = field(default_factory=list)  # of freed storages, whose id a new one has taken
    leaves: dict[Slot, None] = field(default_factory=dict)
    probes: list[Probe] = field(default_factory=list)
    shared: list[Block | Slot] = field(default_factory=list)  # held, and by the program too when last counted
    own_bytes: int = 0  # that only the tape keeps alive, beyond one copy of what was written over
    uncounted_bytes: int = 0
    received_bytes: int = 0
    overwritten_bytes: int = 0  # whose old contents are kept
    blank: dict[int, weakref.ref[UntypedStorage]] = field(default_factory=dict)  # by id: new memory that no op has used
    unseen_bytes: int = 0  # of that, when ops read it
    keeps_unseen: bool = True
    flaw: str | None = None  # why it cannot be replayed
    has_graphs: bool = False
    has_read_with_gradients: bool = False
    has_model_calls: bool = False
    has_loose_gradients: bool = False  # a backward pass has run, in a program with no optimizer
    has_subclass_nodes: bool = False  # autograd ran on a subclass such as DTensor, above the ops that are taped
    backward_in_progress: Entry | None = None
    refusal: tuple[Entry, list[Tensor]] | None = None  # the latest entry that raised, and its arguments

    # Most tapes need neither of these, and one is made for each step.
    @functools.cached_property
    def functions(self) -> weakref.WeakKeyDictionary[Any, Any]:
        return weakref.WeakKeyDictionary()

    @functools.cached_property
    def received(self) -> weakref.WeakSet[UntypedStorage]:
        return weakref.WeakSet()

    @property
    def is_full(self) -> bool:
        """It should end at the next quiet moment."""
        return self._load > self._capacity

    @property
    def cannot_wait(self) -> bool:
        """For the next call of the model. There the same values are alive each time, which saves replays."""
        return self._load > self._capacity + self.has_model_calls * _SHARE_WITHOUT_GRADIENTS

    @property
    def _capacity(self) -> float:
        return 1 if self.needs_gradients else _SHARE_WITHOUT_GRADIENTS

    @property
    def needs_gradients(self) -> bool:
        return self.has_read_with_gradients

    @property
    def is_running(self) -> bool:
        return bool(self.running)

    @property
    def is_overfull(self) -> bool:
        """It must end now, even in the middle of a forward pass."""
        return self._load > _OVERFULL

    @property
    def _load(self) -> float:
        return max(len(self.entries) / _ENTRIES, self.own_bytes / _HELD_BYTES)

    @property
    def is_count_due(self) -> bool:
        return not len(self.entries) % ENTRIES_BETWEEN_COUNTS or self.uncounted_bytes > BYTES_BETWEEN_COUNTS

    def count_own_bytes(self) -> None:
        """Add what the program has let go of since the last count."""
        held, self.shared, self.uncounted_bytes = self.shared, [], 0
        for item in held:
            if isinstance(item, Block) and is_orphan(item.held):
                self.own_bytes += item.size
            elif isinstance(item, Slot) and sys.getrefcount(item.held) <= 2:  # the slot's, and the argument
                self.own_bytes += _size_without_storage(item.held)
            else:
                self.shared.append(item)

    def successor(self, step: int) -> "Tape":
        tape = self._next(step)
        tape.keeps_unseen = self.unseen_bytes <= _MOST_UNSEEN_BYTES  # or the next would only keep a useless part
        self.blank.clear()
        for block in (*self.blocks.values(), *self.displaced):
            block.maker = block.writer = block.slots = None  # cycles, which only the garbage collector would free
        return tape

    def _next(self, step: int) -> "Tape":
        """It keeps the parameters, which it would only have to meet again."""
        tape = Tape(step, self.backups, self.copies_made)
        for slot in self.leaves:
            block, tensor = slot.block, slot.tensor()
            is_as_it_was = block and block.maker is None and not block.is_stale and block.held is block.storage()
            if slot.layout and block and is_as_it_was and tensor is not None:
                tape.slots[id(tensor)], tape.blocks[id(block.held)] = slot, block
                tape.shared.append(block)
            slot.hooks = None
        return tape

    def spell_out_entries(self) -> None:
        """Makes sure that each entry is an object. On a native tape, most are not until then."""

    def spelt_out(self) -> list[Entry]:
        """Its entries so far, with each slot, block and leaf that a replay needs."""
        return list(self.entries)

    def unseen_suspects(self, left_out: Sequence[Tensor]) -> list[tuple[Callable[[], Block], Tensor]]:
        """Live values that are in none of its `blocks` yet, unless they are known to be finite."""
        return []

    def given(self, args: Sequence[Any], kwargs: dict[str, Any], into: list[Entry], entry: Entry) -> None:
        entry.args = self.encode(args, into, entry)
        if kwargs:
            entry.kwargs = {name: self.encode(value, into, entry) for name, value in kwargs.items()}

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
            block = self._block(value, torch.uint8, None)
            if block.wants_copy:
                self._copy(block, value)
            return block
        return value

    def use(self, tensor: Tensor, into: list[Entry], entry: Entry) -> Use:
        """`entry` is about to read the tensor, and will be the next of the entries `into`."""
        slot = self.slots.get(id(tensor))
        if slot is None or slot.tensor() is not tensor:
            slot = self._meet(tensor)
        if (block := slot.block) is not None:
            if block.storage() is not (storage := tensor.untyped_storage()):  # as after `.data =`
                del self.slots[id(tensor)]
                return self.use(tensor, into, entry)
            if block.is_stale:
                self._refill(block, into, entry)
            if block.wants_copy and not entry.is_entrance:  # NumPy may fill it between its entrance and its use
                self._copy(block, storage)
        slot.last_use = len(self.entries)
        if not tensor.requires_grad:
            return slot, False
        self.has_read_with_gradients |= entry.has_grad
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
        if block is None and (elements := elements_of(value)) is not None and has_storage(elements):
            holder = self._block(elements.untyped_storage(), elements.dtype, entry)
            holder.slots = None if holder.slots is None else [*holder.slots, slot]
        slot.last_use = len(self.entries)
        return slot

    def will_write(self, tensor: Tensor, entry: Entry) -> None:
        """The tensor is on the tape, and `entry` is about to change it."""
        slot, old = self.slot_of(tensor), None
        assert slot is not None
        if slot.held is tensor and not self.flaw:
            slot.held, slot.copied_from = tensor.detach().clone(), [own.untyped_storage() for own in pieces_of(tensor)]
        if (block := slot.block) is None:
            return
        block.writer = entry
        self.blank.pop(id(block.storage()), None)
        if block.is_older:
            _unchecked(block, tensor, entry)
            if entry.moment.has_begun:
                self.backups.modules.writers[tensor.untyped_storage()] = entry.stack
            if block.undo is None:
                block.undo = []
            if not (self.flaw or block.is_saved_whole) and tensor.untyped_storage().nbytes():
                block.undo.append((Layout.of(tensor), old := self.backups.copy_of(tensor)))
                self.overwritten_bytes += tensor.nbytes
                self._own(0 if len(block.undo) == 1 else tensor.nbytes)
        self.backups.will_write(tensor, old)

    def has_old_contents(self, tensor: Tensor) -> bool:
        block = self.block_of(tensor.untyped_storage()) if has_storage(tensor) else None
        return block is not None and block.is_saved_whole

    def allocated(self, tensor: Tensor) -> None:
        if has_storage(tensor) and can_read(storage := tensor.untyped_storage()):
            self._add_blank(storage)

    def _add_blank(self, storage: UntypedStorage) -> None:
        self.blank[id(storage)] = weakref.ref(storage, functools.partial(self.blank.pop, id(storage)))

    def will_read(self, tensors: Iterable[Tensor], into: list[Entry], entry: Entry) -> None:
        """If no op has written one of these, a kernel that is no op may have, which a replay cannot call."""
        for storage in (tensor.untyped_storage() for tensor in tensors if has_storage(tensor)):
            if self.blank.pop(id(storage), None) and (block := self.block_of(storage)):
                self.unseen_bytes += storage.nbytes()
                if self.keeps_unseen and self.unseen_bytes <= _MOST_UNSEEN_BYTES and not self.flaw:
                    block.last_use = len(self.entries)
                    _add_refill(block, storage, into, entry, is_received=False)

    def entered(self, tensor: Tensor, entry: Entry) -> None:
        """`entry` brought this tensor in from outside PyTorch."""
        if (slot := self.slot_of(tensor)) and (block := slot.block) and block.is_older:
            _unchecked(block, tensor, entry)

    def will_differentiate(self, backward: Backward, into: list[Entry], entry: Entry) -> None:
        """Into the gradients of the leaves."""
        backward.leaves = dict(self.leaves)
        for slot, gradient in self._gradients():
            backward.leaves[slot] = self.use(gradient, into, entry)
            self.will_write(gradient, entry)

    def differentiated(self, backward: Backward, entry: Entry) -> None:
        backward.gradients = {slot: self.produced(gradient, entry) for slot, gradient in self._gradients()}

    def living_leaves(self) -> list[Tensor]:
        return [leaf for slot in list(self.leaves) if (leaf := slot.tensor()) is not None]

    def differentiable(self, *, only_results: bool = False) -> Iterator[Tensor]:
        """The living tensors that a backward pass could run through."""
        for slot in list(self.slots.values()):
            tensor = None if only_results and slot.layout else slot.tensor()
            if tensor is not None and tensor.requires_grad and not is_leaf(tensor):
                yield tensor

    def _gradients(self) -> list[tuple[Slot, Tensor]]:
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
            self.received.add(storage)
            self.blank.pop(id(storage), None)
            if block := self.block_of(storage):
                block.is_stale = True

    def block_of(self, storage: UntypedStorage) -> Block | None:
        """The id alone does not tell, as a new storage may take that of a freed one."""
        block = self.blocks.get(id(storage))
        return block if block is not None and block.storage() is storage else None

    def slot_of(self, tensor: Tensor) -> Slot | None:
        slot = self.slots.get(id(tensor))
        return slot if slot is not None and slot.tensor() is tensor else None

    def slot_of_leaf(self, leaf_id: int) -> Slot | None:
        return self.slots.get(leaf_id)

    def makers_of(self, number: int) -> Iterator[Entry]:
        """The entries that made an autograd node with this number. Each thread numbers its own from zero."""
        self.spell_out_entries()
        for entry in self.entries[sum(map(len, self.by_thread.values())) :]:
            self.by_thread.setdefault(entry.thread, []).append(entry)
        for thread, own in self.by_thread.items():
            at = bisect.bisect_right(own, number, key=lambda entry: entry.nodes)
            while at < len(own) and isinstance(own[at].action, Refill):  # which has the numbers of its user
                at += 1
            if at < len(own) and number >= self.first_nodes.get(thread, own[0].nodes - 1):
                yield own[at]

    def forget(self, tensor: Tensor) -> None:
        """Let go of the weak reference, which `torch.utils.swap_tensors` refuses."""
        if slot := self.slots.pop(id(tensor), None):
            slot.tensor = gone

    def has_open_graph(self) -> bool:
        """Whether a backward pass could yet run through taped ops."""
        with private.no_torch_function():
            return self.needs_gradients and next(self.differentiable(), None) is not None

    def _meet(self, tensor: Tensor) -> Slot:
        if type(tensor) not in PLAIN_TYPES and private.has_own_dispatch(type(tensor)):
            self.flaw = self.flaw or f"{type(tensor).__name__} tensors cannot be replayed"
        if has_storage(tensor):
            block = self._block(tensor.untyped_storage(), tensor.dtype, None)
            slot, block.last_use = Slot(tensor, block, Layout.of(tensor)), len(self.entries)
        else:
            slot = Slot(tensor, None)
            slot.held, slot.copied_from = tensor, []
            self.shared.append(slot)
            self.uncounted_bytes += _size_without_storage(tensor)
        self.slots[id(tensor)] = slot
        return slot

    def _block(self, storage: UntypedStorage, dtype: torch.dtype, maker: Entry | None) -> Block:
        block = self.blocks.get(id(storage))
        if block is None or block.storage() is not storage:
            block = self._enter(Block(storage, storage.nbytes(), dtype, maker), storage)
        elif block.dtype is torch.uint8:  # it came as bytes
            block.dtype = dtype
        return block

    def _enter(self, block: Block, storage: UntypedStorage) -> Block:
        if (earlier := self.blocks.get(id(storage))) is not None:
            self.displaced.append(earlier)
        self.blocks[id(storage)] = block
        if block.held is not None:
            self.shared.append(block)
            self.uncounted_bytes += block.size
        return block

    def _copy(self, block: Block, storage: UntypedStorage) -> None:
        block.wants_copy, copies = False, self.copies_made.get(storage, 0)
        is_wanted = block.size <= _SMALL_BYTES or (block.size <= _LARGEST_COPIED and copies < _MOST_COPIES)
        if is_wanted and not self.flaw and can_read(storage):
            with private.unobserved():
                block.held = copy_of(storage)
            self.copies_made[storage] = copies + 1
            self._own(block.size)

    def _own(self, size: int) -> None:
        self.own_bytes += size
        self.uncounted_bytes += size

    def _refill(self, block: Block, into: list[Entry], user: Entry) -> None:
        block.is_stale, block.last_use = False, len(self.entries)
        if self.flaw or (storage := block.storage()) is None:
            return
        self.received_bytes += storage.nbytes()
        if self.received_bytes > _MOST_RECEIVED_BYTES:
            self.flaw = "this rank receives too much from the others to keep for a replay"
        else:
            _add_refill(block, storage, into, user, is_received=True)


def _add_refill(block: Block, storage: UntypedStorage, into: list[Entry], user: Entry, *, is_received: bool) -> None:
    with private.unobserved():
        action = Refill(block, storage.clone(), is_received)
    into.append(dataclasses.replace(user, action=action, args=(), kwargs=None, results=None, draws=()))


def _size_without_storage(tensor: Tensor | None) -> int:
    """Of a sparse or a nested tensor, roughly. However small, it may hold a file descriptor for each of its parts."""
    elements = None if tensor is None else elements_of(tensor)
    return 0 if elements is None else max(3 * elements.nbytes, 16 * _SMALL_BYTES)


def _unchecked(block: Block, tensor: Tensor, entry: Entry) -> None:
    """Values that no check has seen are in this part of an older storage."""
    block.maker, layout = entry, Layout.of(tensor)
    if block.unchecked is None:
        block.unchecked = [layout]
    elif block.unchecked[-1] != layout:
        block.unchecked.append(layout)
