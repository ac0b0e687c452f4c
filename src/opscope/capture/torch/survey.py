"""Knows the batch and the state by name, for the scene of a birth. It keeps alive only a copy of a small batch."""

import functools
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from opscope.capture.scene import Examples, Member, Named, Scene
from opscope.capture.session import Session
from opscope.capture.torch import private, values
from opscope.capture.torch.collation import axis_of
from opscope.capture.torch.memory import Memories
from opscope.capture.torch.modules import Modules, script_variables
from opscope.capture.torch.storages import Layout, WeakStorage, can_read, covers_storage, has_storage, is_private

# Of fetches with no call of the model between them. A trainer may fetch a round ahead, and so may its loader.
_ROUNDS, _MOST_IN_A_ROUND = 3, 1024
_LARGEST_COPIED = 2**16


class Loaded(NamedTuple):
    """What a loader tells of one tensor of a batch."""

    name: str
    batch: int
    examples: Callable[[], Examples | None]
    position: int | None  # of the one example that it is all of


@dataclass(eq=False, slots=True)
class Given:
    """A tensor of a batch, or an argument of the model."""

    name: str
    step: int
    layout: Layout
    storage: WeakStorage
    loaded: Loaded | None = None
    held: Tensor | None = None
    seq: int | None = None
    writer: int | None = None  # of its memory, as it was given


class Survey:
    """Callers hold the session's lock, and have made their ops unobserved."""

    def __init__(self, session: Session, modules: Modules, memories: Memories) -> None:
        self.arguments: list[Given] = []
        self._session, self._modules, self._memories = session, modules, memories
        self._rounds: deque[deque[Given]] = deque(maxlen=_ROUNDS)
        self._is_round_over = True
        self._states: list[Named] = []
        self._named_at = (-1, 0)
        session.scenes.surveyors.append(self._survey)

    @property
    def recent(self) -> tuple[Given, ...]:
        """The tensors of the latest batches."""
        return tuple(given for fetches in self._rounds for given in fetches)

    def fetched(self, loaded: Loaded, tensor: Tensor) -> Given:
        if self._is_round_over:
            self._is_round_over = False
            self._rounds.append(deque(maxlen=_MOST_IN_A_ROUND))
        given = self.describe(loaded.name, tensor)
        given.loaded = loaded
        if tensor.is_cpu and tensor.nbytes <= _LARGEST_COPIED:
            given.held = tensor.detach().clone()
        self._rounds[-1].append(given)
        return given

    def model_called(self) -> None:
        self._is_round_over = True

    def describe(self, name: str, tensor: Tensor) -> Given:
        return Given(name, self._session.steps.current, Layout.of(tensor), WeakStorage(tensor.untyped_storage()))

    def holds(self, given: Given, tensor: Tensor, seq: int) -> None:
        """The event `seq` has its values."""
        memory = self._memories.find(tensor)
        given.seq, given.writer = seq, memory.writer if memory else None

    def _survey(self, scene: Scene) -> None:
        with private.unobserved():
            scene.members += [self._member(own, own.seq) for own in self._in_batch() if own.seq is not None]
            scene.states += self._named_state()
        if self._modules.optimizers:
            scene.clock["updates"] = max((own.count for own in self._modules.updates.values()), default=0)

    def _in_batch(self) -> list[Given]:
        return [*self.recent, *self._arguments_of_this_step()]

    def _arguments_of_this_step(self) -> list[Given]:
        return [own for own in self.arguments if own.step == self._session.steps.current]

    def _member(self, given: Given, seq: int) -> Member:
        layout, loaded = given.layout, given.loaded
        size = layout.dtype.itemsize * math.prod(layout.shape)
        storage = given.storage()
        # Now, as the program may have let go of it by the time that there is harm.
        kept = storage if storage is not None and is_private(storage) else None
        read = functools.partial(self._read, given, given.held, kept)
        member = Member(given.name, seq, given.step, tuple(layout.shape), size, read)
        return member if loaded is None else member._replace(batch=loaded.batch, examples=_examples_of(loaded, layout))

    def _read(self, given: Given, held: Tensor | None, _kept: UntypedStorage | None) -> tuple[str, bytes] | None:
        with private.unobserved(), suppress(RuntimeError):  # of a device that has failed
            if held is None and (storage := given.storage()) is not None and can_read(storage):
                memory = self._memories.of(storage)
                held = given.layout.over(storage) if memory and memory.writer == given.writer else None
            return values.raw_bytes(held) if held is not None and values.holds_numbers(held) else None
        return None

    def _named_state(self) -> list[Named]:
        """Births can come at every op, so the names are looked up again only after about as many ops."""
        step, op_count = self._session.steps.current, self._session.op_count
        if step != self._named_at[0] or op_count > self._named_at[1] + len(self._states):
            self._states, self._named_at = self._look_up_names(), (step, op_count)
        return self._states

    def _look_up_names(self) -> list[Named]:
        named: dict[int, Named] = {}
        whole = [(name, own) for name, own in script_variables() if has_storage(own) and covers_storage(own)]
        variables = {seq: name for name, own in whole[::-1] for seq in self._writers(self._modules.standing_for(own))}
        for holder in self._modules.holders():
            for seq in self._writers(holder.tensor):
                is_unnamed = holder.role == "parameter" and holder.description.startswith("a ") and seq in variables
                name = f"the parameter {variables[seq]}" if is_unnamed else holder.description
                named.setdefault(seq, Named(name, holder.role, seq, holder.stack, holder.update_stack))
        return [*named.values(), *(Named(name, "variable", seq) for seq, name in variables.items() if seq not in named)]

    def _writers(self, tensor: Tensor) -> list[int]:
        found = (self._memories.find(own) for own in private.unwrapped(tensor) if has_storage(own))
        return [memory.writer for memory in found if memory]


def _examples_of(loaded: Loaded, layout: Layout) -> Callable[[], Examples | None]:
    def examples() -> Examples | None:
        if (found := loaded.examples()) is None:
            return None
        if loaded.position is not None and found.is_ordered:
            return found._replace(indices=found.indices[loaded.position : loaded.position + 1])
        axis = None if loaded.position is not None else axis_of(layout.shape, len(found.indices))
        return found._replace(axis=axis)

    return examples
