"""The old contents of the state that a step writes, so that a stop can put back what the step has spoilt.

A backup lasts until its step is known to have done no harm. An update that cannot overflow needs none.
"""

from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from opscope.capture.session import Session
from opscope.capture.torch import private
from opscope.capture.torch.companions import Companions, copied_together
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.rollback import Backup, Contents, Data, Item, Pass, needed, storage_ids
from opscope.capture.torch.storages import has_storage, pieces_of, size_of
from opscope.capture.torch.values import holds_floats

_STEPS_KEPT = 2  # of a backup whose tensor is non-finite, which does harm when it is next used
_LEAST_STEPS_BETWEEN_INDEXINGS, _STORAGES_INDEXED_A_STEP = 16, 4
_BUDGET = 128 * 2**20
# An update runs while the device holds the weights, the gradients and the optimizer's state, so it is allowed less.
_LEAST_UPDATE_BUDGET, _SHARE_OF_GRADIENTS = 16 * 2**20, 1 / 8
_MOST_WRITTEN_PER_GRADIENT = 8


class Backups:
    """Each tensor is copied once after each forward or backward pass, as a checkpoint may be loaded between any two."""

    # The native tap reads these where they lie.
    __slots__ = ("__dict__", "is_on")

    def __init__(self, session: Session, modules: Modules) -> None:
        self.is_on = False
        self.made: list[Backup] = []
        self.size = 0  # in bytes, of the tensors that are kept for this alone
        self.budget = _BUDGET  # past which what was written should be checked, and its backups settled
        self.is_update_large = False  # it may well pass that
        self.keeps_on_host = False  # it has, and no check can come before the update ends
        self._session, self.modules = session, modules
        self._pass = Pass(0, is_backward=False)
        self._since_pass: dict[Hashable, Backup] = {}
        self._companions = Companions()
        self._has_spoilt = False  # some backups have outlived their step
        self._optimizer_state: list[Item] = []  # of the update in progress
        self._is_first_update = False  # which makes the state that it writes
        self._state: set[int] = set()  # the ids of its storages. One too many costs only a copy
        self._indexed_at: int | None = None

    def install(self, undo: ExitStack) -> None:
        """`tensor.data = new` is no op, but it first asks the dispatcher whether the two are alike."""

        def asked(tensor: Tensor, new: Tensor) -> Any:
            if self.is_on:
                with self._session.bookkeeping("an assignment to data"), private.unobserved():
                    self._will_replace_data(tensor, new)
            return private.decompose(private.ARE_ALIKE, tensor, new)

        private.hide_from_compiler(asked.__code__)
        library = undo.enter_context(private.scoped_library("aten", "IMPL"))
        for key in private.autograd_keys():
            library.impl(private.ARE_ALIKE, asked, key)
        undo.callback(self.forget)

    def pass_began(self, *, is_backward: bool) -> None:
        self._pass, self._since_pass = Pass(self._session.steps.current, is_backward), {}
        self._companions.pass_began()
        self.update_ended()

    def update_began(self, optimizer: Optimizer, gradients: list[Tensor], *, is_tame: bool) -> None:
        size = 0 if is_tame else size_of(gradients)
        self.budget = max(_LEAST_UPDATE_BUDGET, int(size * _SHARE_OF_GRADIENTS))
        self.is_update_large = size * _MOST_WRITTEN_PER_GRADIENT > self.budget
        self.is_on &= not is_tame
        self._optimizer_state = []
        for parameter in (item for group in optimizer.param_groups for item in group["params"]) if self.is_on else ():
            state = optimizer.state.get(parameter, {})
            self._is_first_update |= not state and parameter.grad is not None
            for key, value in state.items():
                if isinstance(value, Tensor):
                    self._index().update(storage_ids(value))
                    self._optimizer_state.append(item := Item(self._pass, state, key))
                    self._add(item)

    def update_ended(self) -> None:
        self.is_on = self._session.is_in_window and not self._session.options.keep_going
        self._is_first_update, self._optimizer_state = False, []
        self.budget, self.is_update_large, self.keeps_on_host = _BUDGET, False, False

    def replaced_bytes(self) -> int:
        """Of the optimizer's state that the update has put other tensors in the place of."""
        replaced = (item.old for item in self._optimizer_state if item.is_replaced)
        return size_of(piece for old in replaced for piece in pieces_of(old))

    def will_assign(self, module: Module, name: str, new: Tensor | None) -> None:
        table = next((table for table in private.state_tables(module) if name in table), {})
        if self.is_on and _are_alike(table.get(name), new):
            self._state.update(storage_ids(new))
            self._add(Item(self._pass, table, name))
        else:
            self._indexed_at = None

    def will_write(self, tensor: Tensor, old: Tensor | None = None) -> None:
        """`old` is a copy of it that has been made anyway."""
        if not (self.is_on and has_storage(tensor) and holds_floats(tensor)):
            return
        is_state = self._may_be_state(tensor) if old is None or self._is_by_hand else True
        if old is not None:
            self._add(Contents(self._pass, tensor, old))
        elif is_state and self.lacks_contents(tensor) and tensor.data_ptr():
            others = [] if self._pass.is_backward else list(filter(self.lacks_contents, self._companions.of(tensor)))
            self._copy([tensor, *others])

    def at_risk(self) -> set[int] | None:
        """Besides a leaf, only a tensor in one of these storages could need a backup now. None stands for any."""
        is_exposed = private.current_node() is None and (self._is_first_update or bool(self.modules.leaves))
        return None if is_exposed or self.is_update_large or self.size > self.budget else self._index()

    def copy_of(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=True) if self.keeps_on_host else tensor.detach().clone()

    def lacks_contents(self, tensor: Tensor) -> bool:
        return has_storage(tensor) and self._lacks(Contents.place_of(tensor))

    def settle(self, *, may_be_spoilt: bool, is_unrepaired: bool) -> None:
        """What has been written so far was checked, and has done no harm yet. State that `is_unrepaired` will."""
        if self.made and not self._session.is_stopping:
            oldest = 0 if is_unrepaired else self._session.steps.current - _STEPS_KEPT
            waiting = dict.fromkeys(item for item in self._optimizer_state if not item.is_replaced)
            is_in_doubt = may_be_spoilt or self._has_spoilt
            spoilt = needed([backup for backup in self.made if backup not in waiting]) if is_in_doubt else []
            self.forget()
            self.made = [backup for backup in spoilt if backup.after.step >= oldest]
            self._has_spoilt = bool(self.made)
            self._optimizer_state = list(waiting)  # the rest of the update may yet replace these, and they cost nothing
            self.made += waiting

    def forget(self) -> None:
        self.made, self._since_pass, self._optimizer_state, self.size = [], {}, [], 0

    def _copy(self, tensors: list[Tensor]) -> None:
        copies = copied_together(tensors) if tensors[1:] else [self.copy_of(tensors[0])]
        for tensor, copy in zip(tensors, copies, strict=True):
            self._add(Contents(self._pass, tensor, copy))
            self.size += tensor.nbytes

    def _will_replace_data(self, tensor: Tensor, new: Tensor) -> None:
        if _are_alike(tensor, new) and storage_ids(tensor) != storage_ids(new) and self._may_be_state(tensor, new):
            self._state.update(storage_ids(new))
            self._add(Data(self._pass, tensor))
            self.size += tensor.nbytes

    @property
    def _is_by_hand(self) -> bool:
        return self._pass.is_backward and not self.modules.optimizers

    def _may_be_state(self, tensor: Tensor, new: Tensor | None = None) -> bool:
        if private.current_node() is not None:
            return private.identity(tensor.untyped_storage()) in self._index()
        if self.modules.will_change(tensor, new) or self._is_first_update:
            return True
        # An update by hand may have moments too, which are known only by the shapes of their weights.
        is_moment = self._is_by_hand and tensor.shape in self.modules.leaf_shapes
        return is_moment or private.identity(tensor.untyped_storage()) in self._index()

    def _index(self) -> set[int]:
        step = self._session.steps.current
        pause = max(_LEAST_STEPS_BETWEEN_INDEXINGS, len(self._state) // _STORAGES_INDEXED_A_STEP)
        if self._indexed_at is None or step > self._indexed_at + pause:
            self._indexed_at = step
            self._state = {key for _, tensor, *_ in self.modules.holders() for key in storage_ids(tensor)}
        return self._state

    def _lacks(self, place: Hashable) -> bool:
        return (known := self._since_pass.get(place)) is None or not known.is_alive

    def _add(self, backup: Backup) -> None:
        if self._lacks(backup.place):
            self._since_pass[backup.place] = backup
            self.made.append(backup)


def _are_alike(old: Tensor | None, new: Tensor | None) -> bool:
    """Else the model is being moved, sharded or converted, and to keep the old tensor would keep the old model."""
    if old is None or new is None or not (private.is_ordinary(old) and has_storage(old) and has_storage(new)):
        return False
    return holds_floats(old) and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
