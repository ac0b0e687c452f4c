"""The batch and the state as a replay has them."""

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from opscope.capture.scene import Named
from opscope.capture.session import Session
from opscope.capture.stacks import Stack
from opscope.capture.torch.guard.shadows import Current
from opscope.capture.torch.memory import Memories
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.survey import Given, Survey


class ReplaySurvey(Survey):
    """`taped` has the batches that were the latest at the entry being replayed."""

    def __init__(self, session: Session, modules: Modules, memories: Memories, current: Current) -> None:
        super().__init__(session, modules, memories)
        self.taped: tuple[Given, ...] = ()
        self._current = current
        self._marked: dict[Given, Given] = {}

    def holds(self, given: Given, tensor: Tensor, seq: int) -> None:
        if given.loaded:
            self._marked[given] = given = dataclasses.replace(given)
        given.seq, given.held = seq, tensor.detach() if given.held is None else given.held

    def replay_ended(self) -> None:
        self.arguments, self.taped, self._marked = [], (), {}

    def _in_batch(self) -> list[Given]:
        if self._current.shadows is None:  # a device has asserted, and only what is on the host is left
            return list(self._marked.values())
        return [*self._replayed(), *self._arguments_of_this_step()]

    def _replayed(self) -> Iterator[Given]:
        """A tensor that no entry marked is older than the tape. Weak references to one storage are one object."""
        assert self._current.shadows is not None
        older = {
            id(getattr(block.storage, "key", block.storage)): own
            for block, own in self._current.shadows.storages.items()
        }
        for given in self.taped or self.recent:
            if given in self._marked:
                yield self._marked[given]
            elif (storage := older.get(id(given.storage.key))) is not None and (memory := self._memories.of(storage)):
                held = given.layout.over(storage) if given.held is None else given.held
                yield dataclasses.replace(given, seq=memory.writer, held=held)

    def _named_state(self) -> list[Named]:
        """Each time, as a replay meets the state bit by bit."""
        shadows, writers = self._current.shadows, dict[int, Stack]()
        for shadow, original in list(shadows.originals.items()) if shadows else ():
            if (memory := self._memories.of(shadow)) and (stack := self._modules.writers.get(original)):
                writers[memory.writer] = stack
        return [own._replace(update_stack=own.update_stack or writers.get(own.seq)) for own in self._look_up_names()]
