"""A tape whose ops the native tap keeps in a *journal*, by number. A healthy step makes objects of few of them.

The journal knows every plain tensor and storage on the tape. What Python asks for is *mirrored* as a slot, a block or
an entry, and from then on the rules of `tape.py` apply to it.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from opscope.capture.moment import Moment
from opscope.capture.torch import private
from opscope.capture.torch.guard.entries import Backward, Block, Entry, Feeding, GraphCall, Slot, Taped, Use
from opscope.capture.torch.guard.tape import LARGEST_SCANNED, Tape
from opscope.capture.torch.storages import Layout
from opscope.recording.locks import RLock

_OLDER = -1  # as the number of a maker. Python's own entries have lower ones
_ROUTINE = (Feeding, Backward, GraphCall)  # each step has them, so their tensors too stay numbers


class Source(NamedTuple):
    """Of journals, and of the actions of their ops."""

    tap: Any
    action_of: Callable[[Any], Taped]
    lock: RLock  # the session's


class _Pass(NamedTuple):
    backward: Backward
    entry: Entry
    leaf_count: int


class NativeTape(Tape):
    def __init__(self, source: Source, *fields: Any) -> None:
        super().__init__(*fields)
        self._source, self._journal = source, source.tap.begin_journal(self.entries, self.blank)
        self._slots: dict[int, Slot] = {}
        self._blocks: dict[int, Block] = {}
        self._entries: dict[int, tuple[list[Entry], Entry]] = {}  # each with the list that it belongs in
        self._numbers: dict[Entry, int] = {}
        self._passes: list[_Pass] = []
        self._numbered: list[Entry] = []
        self._leaves_mirrored = self._bytes_counted = 0

    def _next(self, step: int) -> Tape:
        return NativeTape(self._source, step, self.backups, self.copies_made)

    @property
    def needs_gradients(self) -> bool:
        return self.has_read_with_gradients or self._journal.has_read_with_gradients

    @property
    def is_running(self) -> bool:
        return bool(self.running or self._journal.running)

    def count_own_bytes(self) -> None:
        super().count_own_bytes()
        counted, self._bytes_counted = self._bytes_counted, self._journal.count_own_bytes()
        self.own_bytes += self._bytes_counted - counted

    def given(self, args: Sequence[Any], kwargs: dict[str, Any], into: list[Entry], entry: Entry) -> None:
        is_routine = type(entry.action) in _ROUTINE
        if is_routine and (numbered := self._journal.numbered((args, [*kwargs.values()]))) is not None:
            entry.args, entry.kwargs = numbered[0], dict(zip(kwargs, numbered[1], strict=True))
            self._numbered.append(entry)
        else:
            super().given(args, kwargs, into, entry)

    def use(self, tensor: Tensor, into: list[Entry], entry: Entry) -> Use:
        self._mirror(tensor, self._journal.use(tensor))
        slot, _ = use = super().use(tensor, into, entry)
        if slot.layout and slot.block:  # such as a result that autograd saved, and gives back as another tensor
            slot.block.last_use = slot.last_use
        return use

    def produced(self, value: Any, entry: Entry) -> Any:
        if isinstance(value, Tensor):
            self._mirror(value, self._journal.produced(value, self._number(entry)))
        return super().produced(value, entry)

    def slot_of(self, tensor: Tensor) -> Slot | None:
        self._mirror(tensor, self._journal.find(tensor))
        return super().slot_of(tensor)

    def slot_of_leaf(self, leaf_id: int) -> Slot | None:
        self._mirror_leaves()
        return super().slot_of_leaf(leaf_id)

    def block_of(self, storage: UntypedStorage) -> Block | None:
        number = self._journal.find_block(private.identity(storage))
        return None if number < 0 else self._block_at(number)

    def _block(self, storage: UntypedStorage, dtype: torch.dtype, maker: Entry | None) -> Block:
        self._block_at(self._journal.block_of(private.identity(storage), dtype, self._number(maker)))
        return super()._block(storage, dtype, maker)

    def _add_blank(self, storage: UntypedStorage) -> None:
        super()._add_blank(storage)
        self._journal.allocated(self._journal.find_block(private.identity(storage)))

    def forget(self, tensor: Tensor) -> None:
        super().forget(tensor)
        self._journal.forget(tensor)

    def living_leaves(self) -> list[Tensor]:
        leaves = (*self._journal.differentiable(True, False), *super().living_leaves())
        return list({id(leaf): leaf for leaf in leaves}.values())

    def differentiable(self, *, only_results: bool = False) -> Iterator[Tensor]:
        yield from super().differentiable(only_results=only_results)
        yield from self._journal.differentiable(False, only_results)

    def will_differentiate(self, backward: Backward, into: list[Entry], entry: Entry) -> None:
        self.leaves.update(dict.fromkeys(map(self._slot_at, self._journal.leaves_with_gradients())))
        if self.leaves:
            super().will_differentiate(backward, into, entry)
        self._passes.append(_Pass(backward, entry, self._journal.leaf_count()))

    def differentiated(self, backward: Backward, entry: Entry) -> None:
        self.leaves.update(dict.fromkeys(map(self._slot_at, self._journal.differentiated(self._number(entry)))))
        if self.leaves:
            super().differentiated(backward, entry)

    def unseen_suspects(self, left_out: Sequence[Tensor]) -> list[tuple[Callable[[], Block], Tensor]]:
        suspects = self._journal.suspects(left_out, LARGEST_SCANNED)
        return [(functools.partial(self._block_at, number), tensor) for number, tensor in suspects]

    def spell_out_entries(self) -> None:
        with self._source.lock:
            for number in self._journal.take_closed():
                self._spell_out(number)
            while self._numbered:
                entry = self._numbered.pop()
                entry.args = self._with_slots(entry.args, entry)
                entry.kwargs = {name: self._with_slots(value, entry) for name, value in entry.kwargs.items()}

    def spelt_out(self) -> list[Entry]:
        length = len(self.entries)  # another thread may be adding more
        self.spell_out_entries()
        self._mirror_leaves()
        leaves = list(map(self._slot_at, self._journal.leaves()))
        for backward, entry, leaf_count in self._passes:
            backward.leaves = dict.fromkeys(leaves[:leaf_count]) | backward.leaves
            for leaf, gradient in self._journal.gradients_of(self._number(entry)):
                slot = backward.gradients.setdefault(self._slot_at(leaf), self._slot_at(gradient))
                slot.last_use = max(slot.last_use, entry.position)
        return self.entries[:length]

    def entry_at(self, number: int) -> tuple[list[Entry], Entry]:
        """It has no arguments or results until it is spelt out."""
        if number not in self._entries:
            func, stack, circumstances, has_grad, is_inference, position, nodes = self._journal.describe_entry(number)
            into, thread, scope, *when, allowance, scaling = circumstances
            action, moment = self._source.action_of(func), Moment._make((*when, bool(allowance), scaling))
            entry = Entry(action, stack, scope, moment, has_grad, is_inference, position, thread, nodes)
            self._numbers[self._entries.setdefault(number, (into, entry))[1]] = number
        return self._entries[number]

    def _spell_out(self, number: int) -> None:
        into, entry = self.entry_at(number)
        results, as_use = list[Slot](), functools.partial(self._use_at, entry)

        def as_slot(number: int) -> Slot:
            results.append(self._slot_at(number))
            return results[-1]

        index, ended_at, args, entry.kwargs, returned = self._journal.contents(number, as_use, as_slot)
        entry.args, entry.results = list(args), returned if entry.results is None else entry.results
        for slot in results:
            slot.last_use = max(slot.last_use, ended_at)
        into[index] = entry

    def _with_slots(self, value: Any, entry: Entry) -> Any:
        if type(value) is list:
            return [self._with_slots(item, entry) for item in value]
        return self._use_at(entry, *value) if type(value) is tuple else value

    def _use_at(self, entry: Entry, number: int, requires_grad: bool, is_written: bool = False) -> Use:
        slot = self._slot_at(number)
        block, slot.last_use = slot.block, max(slot.last_use, entry.position)
        assert block is not None
        if slot.layout:
            block.last_use = max(block.last_use, entry.position)
        if is_written and (block.writer is None or block.writer.position <= entry.position):
            block.writer = entry
        return slot, requires_grad

    def _number(self, entry: Entry | None) -> int:
        if entry is None:
            return _OLDER
        if entry not in self._numbers:
            self._numbers[entry] = number = _OLDER - 1 - len(self._numbers)
            self._entries[number] = self.entries, entry
        return self._numbers[entry]

    def _mirror(self, tensor: Tensor, number: int) -> None:
        if number >= 0:
            slot = self.slots[id(tensor)] = self._slot_at(number)
            if slot.tensor() is not tensor:  # Python had been shown a stand-in
                slot.tensor = weakref.ref(tensor)

    def _mirror_leaves(self) -> None:
        if (count := self._journal.leaf_count()) > self._leaves_mirrored:
            self.leaves.update(dict.fromkeys(map(self._slot_at, self._journal.leaves())))
            self._leaves_mirrored = count

    def _slot_at(self, number: int) -> Slot:
        if (slot := self._slots.get(number)) is None:
            tensor, block_number, layout = self._journal.describe_slot(number)
            block = self._block_at(block_number)
            slot = self._slots.setdefault(number, Slot(tensor, block, layout and Layout._make(layout)))
            if tensor is not None and self._journal.find(tensor) == number:
                self.slots[id(tensor)] = slot
            if layout is None and block.slots is not None:
                block.slots.append(slot)
        return slot

    def _block_at(self, number: int) -> Block:
        if (block := self._blocks.get(number)) is None:
            storage, size, dtype, maker, is_blank, is_counted = self._journal.describe_block(number)
            block = Block(storage, size, dtype, None if maker == _OLDER else self.entry_at(maker)[1])
            block = self._blocks.setdefault(number, block)
            if storage is None:
                self.displaced.append(block)
            else:
                self._enter(block, storage)
                self._bytes_counted += size * is_counted  # or it would count twice
                if is_blank:
                    self._add_blank(storage)
            self._journal.mirrored(number, block)
        return block
