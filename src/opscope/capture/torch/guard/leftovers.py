"""Non-finite values that outlive a tape: finds them, and gives the program's tensors what a replay learnt of them."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opscope.capture.alarms import raise_alarm
from opscope.capture.lineage import Flow, by_blame
from opscope.capture.torch import private
from opscope.capture.torch.guard.entries import Backward, Block, Entry
from opscope.capture.torch.guard.histories import Doubt, Doubts, forget, give
from opscope.capture.torch.guard.patience import Patience
from opscope.capture.torch.guard.tape import LARGEST_SCANNED, Tape
from opscope.capture.torch.guard.tracer import Tracer
from opscope.capture.torch.modules import unnamed
from opscope.capture.torch.ranges import Range, ranges
from opscope.capture.torch.storages import can_read, flat, has_storage
from opscope.capture.torch.taints import StorageTaint
from opscope.recording.vocabulary import Cause


class Leftover(NamedTuple):
    """Non-finite values that outlive the tape. `state` names the parameter, buffer or optimizer state they are in."""

    block: Block
    maker: Entry
    range: Range
    state: str | None

    @property
    def key(self) -> Hashable:
        return self.maker.stack, self.range.word


class Leftovers:
    def __init__(self, tracer: Tracer, patience: Patience) -> None:
        self.doubts = Doubts()
        self._tracer, self._session, self._patience = tracer, tracer.session, patience
        self._as_before: dict[Hashable, Flow] = {}

    def on(self, tape: Tape) -> list[Leftover]:
        suspects = tape.unseen_suspects(())
        for (block, _), own in zip(suspects, ranges([[tensor] for _, tensor in suspects]), strict=True):
            if own.is_bad:
                block()
        live = list(live_values(tape, set()))
        state = {
            id(inner.untyped_storage()): description
            for description, tensor, *_ in self._tracer.modules.holders()
            for inner in private.unwrapped(tensor)
            if inner.layout is torch.strided and not torch.nn.parameter.is_lazy(inner)
        }
        for leaf in filter(has_storage, tape.living_leaves()):
            state.setdefault(id(leaf.untyped_storage()), unnamed(leaf))
        found = zip(live, ranges([tensors for _, tensors in live]), strict=True)
        return [
            Leftover(block, block.maker, own, state.get(id(block.storage())))
            for (block, _), own in found
            if own.is_bad and block.maker
        ]

    def is_news(self, leftover: Leftover, *, is_updating: bool, is_scale_low: bool) -> bool:
        """Whether it calls for a replay."""
        action = leftover.maker.action
        if leftover.state and (leftover.range.has_nan or self._patience.spend((leftover.key, leftover.state))):
            return True
        is_gradient = isinstance(action, Backward) and (is_scale_low or not action.is_scaled)
        return (is_gradient and is_updating) or leftover.key not in self._as_before

    def doubt_untaped(self, gradients: Sequence[Tensor], tape: Tape) -> None:
        """Else a replay of the update would take them for data."""
        reason = "it is in a gradient that came through ops which guard mode had not kept"
        for storage in (gradient.untyped_storage() for gradient in gradients if has_storage(gradient)):
            if (block := tape.block_of(storage)) is None or block.maker is None:
                self.doubts.setdefault(storage, Doubt(reason, max(tape.first_step - 1, 0)))

    def remember(self, leftover: Leftover, history: tuple[int, StorageTaint] | None, reason: str) -> None:
        """From now on the program's own storage has the history that the replay found for its shadow."""
        memories, maker = self._tracer.recorder.memories, leftover.maker
        if (storage := leftover.block.storage()) is None:
            return
        if history is None:
            self.doubts[storage] = Doubt(reason, maker.moment.step)
            forget(memories, storage)
        else:
            self.doubts.pop(storage, None)
            give(memories, storage, *history)
            self._as_before[leftover.key] = max(history[1].flows, key=by_blame)

    def take_as_before(self, leftover: Leftover) -> None:
        """Good enough to tell that a mask is a mask again, but never to name an origin."""
        session, maker = self._session, leftover.maker
        if (earlier := self._as_before.get(leftover.key)) and (storage := leftover.block.storage()):
            with session.lock:
                flow = session.lineage.carry(earlier, earlier.seq, earlier.site, earlier.step, earlier.summary)
                flow.doubt = f"it is left from step {maker.moment.step}, which guard mode did not replay"
                give(self._tracer.recorder.memories, storage, flow.seq, StorageTaint([flow], is_fresh=False))

    def unexplained(self, leftover: Leftover, history: tuple[int, StorageTaint] | None, reason: str) -> None:
        """Raises an alarm for a NaN in state that has no known cause."""
        moment = leftover.maker.moment
        doubt = Doubt(reason, moment.step) if history is None else _doubt_in(history[1])
        if leftover.state and doubt and leftover.range.has_nan:
            with self._tracer.at(moment):
                seen = f"NaN was written into {leftover.state}"
                raise_alarm(self._session, seen, doubt.reason, stops=moment.has_begun, born_since=doubt.since)


def _doubt_in(taint: StorageTaint) -> Doubt | None:
    """Of a value whose cause is unknown, so that trace mode's checks take it for no harm."""
    roots = ([*flow.history()][-1] for flow in taint.flows)
    return next(
        (
            Doubt(root.doubt, root.doubt_since or 0)
            for root in roots
            if root.doubt and root.source.cause is Cause.EARLIER
        ),
        None,
    )


def live_values(tape: Tape, left_out: set[int]) -> Iterator[tuple[Block, list[Tensor]]]:
    """What the taped ops made or wrote, and that is still there. `left_out` are the ids of tensors."""
    for block in list(tape.blocks.values()):
        if block.maker is None or (block.slots and id(block.slots[0].tensor()) in left_out):
            continue
        if (storage := block.storage()) is None or not 0 < storage.nbytes() <= LARGEST_SCANNED:
            continue
        if not (block.dtype.is_floating_point or block.dtype.is_complex):
            continue
        if block.is_older:
            if not can_read(storage):
                continue
            layouts = (layout for layout in block.unchecked or () if storage.nbytes() >= block.size)
            yield block, [layout.over(storage) for layout in layouts]
        else:
            tensor = block.slots[0].tensor() if block.slots and block.slots[0].block else None
            is_whole = tensor is not None and tensor.nbytes == storage.nbytes() and tensor.untyped_storage() is storage
            yield block, [tensor if tensor is not None and is_whole else flat(storage, block.dtype)]
