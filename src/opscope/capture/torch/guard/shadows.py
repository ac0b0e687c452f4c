"""The tensors of a replay. Each is the shadow of one of the program's, and none lets the replay change that one."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from opscope.capture.torch import private
from opscope.capture.torch.guard.entries import Block, Slot
from opscope.capture.torch.guard.histories import Doubt, Doubts
from opscope.capture.torch.guard.tape import Tape
from opscope.capture.torch.storages import Layout, pieces_of


class Unreplayable(Exception):
    """The message says why."""


@contextmanager
def unrecorded() -> Iterator[None]:
    """For making shadows, which the recording must not show."""
    with torch.inference_mode(False), private.unobserved():
        yield


class Shadows:
    """`made` is told of each older storage and its shadow, and `hook` of each shadow whose original had hooks."""

    def __init__(
        self,
        tape: Tape,
        doubts: Doubts,
        made: Callable[[UntypedStorage, UntypedStorage], None],
        hook: Callable[[Slot, Tensor], None],
    ) -> None:
        self.tensors: dict[Slot, Tensor] = {}
        self.storages: dict[Block, UntypedStorage] = {}
        self.borrowed = weakref.WeakSet[UntypedStorage]()  # the program's own, which the replay only reads
        self.unwritten = weakref.WeakSet[UntypedStorage]()  # allocated, and holding who knows what
        self.from_others = weakref.WeakSet[UntypedStorage]()  # filled by a collective
        self.originals = weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]()  # of older storages' shadows
        self.has_lost_graph = False
        self._tape, self._doubts, self._made, self._hook = tape, doubts, made, hook
        self._hooked: set[Slot] = set()
        self._expiring: defaultdict[int, list[Slot | Block]] = defaultdict(list)

    def decode(self, value: Any) -> Any:
        if type(value) is tuple:
            return self._tensor(*value)
        if type(value) is list:
            return [self.decode(item) for item in value]
        return self.storage(value) if type(value) is Block else value

    def bind(self, slots: Any, value: Any) -> None:
        """The replay has made `value` where the program made `slots`."""
        if type(slots) is list and isinstance(value, list | tuple):
            for slot, item in zip(slots, value, strict=False):
                self.bind(slot, item)
        elif type(slots) is Slot and isinstance(value, Tensor):
            self._keep(slots, value)
            if (block := slots.block) is not None and not block.is_older and block not in self.storages:
                with unrecorded():
                    self.storages[block] = value.untyped_storage()
                self._expiring[block.last_use].append(block)

    def of(self, slot: Slot) -> Tensor:
        if slot not in self.tensors:
            with unrecorded():
                self._keep(slot, self._new(slot))
        return self.tensors[slot]

    def storage(self, block: Block) -> UntypedStorage:
        if block not in self.storages:
            if not block.is_older:
                raise Unreplayable("the replay did not make a tensor that the step had made")
            contents = block.contents
            if contents is None and not block.wants_copy:
                raise Unreplayable("it read a large array from outside PyTorch, which has been freed since")
            if contents is None:  # no op read it
                contents = torch.zeros(block.size, dtype=torch.uint8).untyped_storage()
            if block.undo is None:
                self.borrowed.add(contents)
            self.storages[block] = contents if block.undo is None else _rewound(block, contents)
            if (original := block.storage()) is not None:
                self._made(original, self.storages[block])
        return self.storages[block]

    def standing_for(self, tensor: Tensor) -> Tensor:
        """The same elements of its storage's shadow, or else the tensor itself."""
        if not private.is_ordinary(tensor) or tensor.layout is not torch.strided or torch.nn.parameter.is_lazy(tensor):
            return tensor
        block = self._tape.block_of(tensor.untyped_storage())
        if block is None or (storage := self.storages.get(block)) is None:
            return tensor
        return Layout.of(tensor).over(storage) if storage.nbytes() == tensor.untyped_storage().nbytes() else tensor

    def leaf_behind(self, shadow: Tensor) -> Tensor:
        leaves = (slot.tensor() for slot in self._tape.leaves if self.tensors.get(slot) is shadow)
        return next((leaf for leaf in leaves if leaf is not None), shadow)

    def doubt_about(self, shadow: Tensor) -> Doubt | None:
        """Why a non-finite value in it that no replayed op made cannot be taken for data."""
        if (storage := shadow.untyped_storage()) in self.from_others:
            return Doubt("it arrived from another rank", self._tape.first_step)
        original = self.originals.get(storage)
        return None if original is None else self._doubts.get(original)

    def release(self, position: int) -> None:
        """No entry that began before `position` is left. Their shadows go, unless the originals are still alive."""
        for due in [due for due in self._expiring if due < position]:
            for item in self._expiring.pop(due):
                if isinstance(item, Block):
                    if item.storage() is None:
                        self.storages.pop(item, None)
                elif item.tensor() is None and item not in self._tape.leaves:
                    self.tensors.pop(item, None)

    def _keep(self, slot: Slot, shadow: Tensor) -> None:
        self.tensors[slot] = shadow
        self._expiring[slot.last_use].append(slot)

    def _tensor(self, slot: Slot, requires_grad: bool) -> Tensor:
        shadow = self.of(slot)
        if shadow.requires_grad == requires_grad and not slot.hooks:
            return shadow
        with unrecorded():
            if shadow.requires_grad and not requires_grad:
                return shadow.detach()
            if requires_grad and not shadow.requires_grad and not shadow.is_inference():
                shadow = self.tensors[slot] = (
                    shadow.requires_grad_() if slot in self._tape.leaves else self._severed(shadow)
                )
            if requires_grad and slot.hooks and slot not in self._hooked:
                self._hooked.add(slot)
                self._hook(slot, shadow)
        return shadow

    def _severed(self, shadow: Tensor) -> Tensor:
        with torch.enable_grad():
            result: Tensor = _LostGraph.apply(torch.zeros((), requires_grad=True), shadow, self)  # type: ignore[no-untyped-call]
        return result

    def _new(self, slot: Slot) -> Tensor:
        if slot.held is not None:
            for original, piece in zip(slot.copied_from, pieces_of(slot.held), strict=False):
                self._made(original, piece.untyped_storage())
            return slot.held.detach()
        if slot.layout is None or slot.block is None:
            raise Unreplayable("the replay did not make a tensor that the step had made")
        storage = self.storage(slot.block)
        is_copy = slot.block.undo is not None
        if slot.block.is_older and not is_copy and storage.nbytes() != slot.block.size:
            raise Unreplayable("memory that the step used has been resized since")
        return slot.layout.over(storage)


class Current:
    """The shadows of the replay in progress, for the parts of the tracer, which outlive it."""

    shadows: Shadows | None = None

    @contextmanager
    def using(self, shadows: Shadows) -> Iterator[None]:
        self.shadows = shadows
        try:
            yield
        finally:
            self.shadows = None


class _LostGraph(torch.autograd.Function):
    """Stands for the graph behind a tensor that is older than the tape. That matters only if a gradient gets there."""

    @staticmethod
    def forward(context: Any, _leaf: Tensor, shadow: Tensor, shadows: Shadows) -> Tensor:
        context.shadows = weakref.proxy(shadows)
        return shadow.detach()

    @staticmethod
    def backward(context: Any, _gradient: Tensor) -> Any:
        context.shadows.has_lost_graph = True
        return None, None, None


def _rewound(block: Block, storage: UntypedStorage) -> UntypedStorage:
    with unrecorded():
        copy: UntypedStorage = storage.clone()
        for layout, old in reversed(block.undo or ()):
            layout.over(copy).copy_(old)
    return copy
