"""Whether a replay reproduced its step: compares what the program's own ops left with the shadows."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from opscope.capture.torch import private
from opscope.capture.torch.guard.entries import Backward, Block, Taped
from opscope.capture.torch.guard.player import Player
from opscope.capture.torch.guard.shadows import Shadows, unrecorded
from opscope.capture.torch.guard.tape import Probe, Tape
from opscope.capture.torch.ranges import ranges
from opscope.capture.torch.storages import can_read, has_storage, is_private
from opscope.capture.torch.values import as_real, holds_floats
from opscope.recording.vocabulary import Harm

_LARGEST_COMPARED = 2**24  # elements. Comparing more would take several times their memory
_RELATIVE, _ABSOLUTE = 1e-2, 1e-6  # for the largest difference
_ROUGH_RELATIVE, _ROUGH_ABSOLUTE = 1e-1, 1e-3  # for the mean difference


class Pair(NamedTuple):
    real: Tensor
    shadow: Tensor
    is_exact: bool  # the replay had left nothing out so far
    is_gradient: bool = False


def has_reproduced(player: Player, tape: Tape, probes: list[Probe]) -> bool:
    """As far as it got."""
    with unrecorded():
        pairs = [*_probed(player, probes), *_left(player, tape, probes)]
        found = iter(ranges([[tensor] for pair in pairs for tensor in (pair.real, pair.shadow)]))
        for pair, real, shadow in zip(pairs, found, found, strict=True):
            if real.is_bad != shadow.is_bad and (pair.is_exact or shadow.is_bad):
                return False
            # A gradient that cancels to zero is all rounding error, and the values that it comes from are compared.
            is_comparable = pair.is_exact and not pair.is_gradient and 0 < pair.real.numel() <= _LARGEST_COMPARED
            if is_comparable and not _are_close(pair, is_rough=tape.has_graphs or not pair.real.is_cpu):
                return False
    return True


def _are_close(pair: Pair, *, is_rough: bool) -> bool:
    """Compiled and accelerator kernels round otherwise, or not alike each time, and that can flip a few elements."""
    real, shadow = as_real(pair.real).float(), as_real(pair.shadow).float()
    are_finite = real.isfinite() & shadow.isfinite()
    errors, sizes = (real - shadow).abs().where(are_finite, 0), real.abs().where(are_finite, 0)
    if is_rough:
        return bool(errors.mean() <= _ROUGH_RELATIVE * sizes.mean() + _ROUGH_ABSOLUTE)
    are_alike = are_finite | (real == shadow) | (real.isnan() & shadow.isnan())
    return bool(are_alike.all() and errors.max() <= _RELATIVE * sizes.max() + _ABSOLUTE)


def _probed(player: Player, probes: list[Probe]) -> Iterator[Pair]:
    """The ends of the range that an op's first argument had. Of a choice, only the upper was kept."""
    for probe in probes:
        given, is_exact = player.given.get(probe.entry, ([], False))
        is_mask = isinstance(action := probe.entry.action, Taped) and action.op.traits.masks
        is_of_first = not (is_mask or (probe.kind is Harm.ERROR and probe.entry.may_fail))
        if given and probe.tensors and probe.kind in (Harm.CHOICE, Harm.ERROR, Harm.READ_OUT) and is_of_first:
            (kept,) = ranges([probe.tensors if probe.kind is Harm.ERROR else probe.tensors[:1]])
            ends = [own[1:] if probe.kind is Harm.CHOICE else own for own in (kept, given[0])]
            real, shadow = torch.tensor(ends, dtype=torch.float32, device=probe.tensors[0].device)
            yield Pair(real, shadow, is_exact)


def _left(player: Player, tape: Tape, probes: list[Probe]) -> Iterator[Pair]:
    """The losses, the results that the program still holds, and what was written into older storages."""
    tensors = (tensor for probe in probes if probe.kind is Harm.LOSS for tensor in probe.tensors)
    losses = {tensor.untyped_storage(): tensor for tensor in tensors if has_storage(tensor)}
    for block, copy in list(player.shadows.storages.items()):
        storage, writer = block.storage(), block.writer
        if storage is None or writer is None or storage in tape.received:
            continue
        if not (player.has_finished or writer in player.played):
            continue
        if not (can_read(storage) and can_read(copy) and storage.nbytes() == block.size):
            continue
        if block.is_older:
            found = _written(block, storage, copy)
        elif (loss := losses.get(storage)) is not None:
            found = [(loss, player.shadows.standing_for(loss))]
        else:
            found = _held(block, storage, player.shadows)
        is_gradient = isinstance(writer.action, Backward) or writer.forward is not None
        is_exact = player.played.get(writer, player.is_exact)
        yield from (Pair(*own, is_exact, is_gradient) for own in found if holds_floats(own[0]))


def _written(block: Block, storage: UntypedStorage, copy: UntypedStorage) -> list[tuple[Tensor, Tensor]]:
    """Not where NumPy or another process may write too, nor what a checkpoint writes again when it recomputes."""
    is_repeated = block.writer and block.writer.stack.last_index(*private.CHECKPOINT_FRAME) is not None
    if is_repeated or not is_private(storage) or copy.nbytes() != block.size:
        return []
    return [(layout.over(storage), layout.over(copy)) for layout in dict.fromkeys(block.unchecked or ())]


def _held(block: Block, storage: UntypedStorage, shadows: Shadows) -> list[tuple[Tensor, Tensor]]:
    """The first of its tensors that is left. What only autograd holds may be a kernel's scratch space."""
    for slot in block.slots or ():
        real, shadow = slot.tensor(), shadows.tensors.get(slot)
        if real is None or shadow is None or slot.block is not block or real.untyped_storage() is not storage:
            continue
        if real.shape == shadow.shape:
            return [(real, shadow)]
    return []
