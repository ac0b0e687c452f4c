"""PyTorch's own layers run at full speed, as one entry, since calling them again can have no side effect."""

import functools
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import Module

from opscope.capture.torch import devices, private
from opscope.capture.torch.guard.entries import Layers
from opscope.capture.torch.guard.shadows import Shadows, Unreplayable
from opscope.capture.torch.guard.taper import Open, note_draws
from opscope.capture.torch.values import PLAIN_TYPES

# Not among them: recurrent layers cache their weights, transformer layers call a function that the user chose, and
# BCELoss has to be checked before it runs.
_HOMES = "activation batchnorm channelshuffle conv distance dropout flatten fold instancenorm linear loss normalization"
_HOMES += " padding pixelshuffle pooling sparse upsampling"
_PURE_TYPES = {
    kind
    for name, kind in vars(nn).items()
    if isinstance(kind, type) and kind.__module__.rpartition(".")[2] in _HOMES.split() and "Lazy" not in name
} - {nn.BCELoss, nn.SyncBatchNorm, nn.TripletMarginWithDistanceLoss} | {nn.Sequential}
_RANDOM = {kind for kind in _PURE_TYPES if re.search("Dropout|RReLU|Attention|Fractional", kind.__name__)}


def is_pure(module: Module, members: list[Module]) -> bool:
    """It and all within it, which are added to `members`."""
    if type(module) not in _PURE_TYPES:
        return False
    fields = module.__dict__
    if private.has_hooks(fields) or "forward" in fields or "weight" in fields or fields.get("max_norm"):
        return False  # something was put in the place of what the class defines, or the layer changes its weight
    members.append(module)
    for parameter in fields[private.PARAMETERS].values():
        if parameter is not None and type(parameter) not in PLAIN_TYPES:
            return False
    return not (children := fields[private.CHILDREN]) or all(is_pure(child, members) for child in children.values())


def takes_plainly(args: Any) -> bool:
    """Whether nothing but the layer has a say in what a call with these arguments does."""
    is_plain = all(type(value) is Tensor or not isinstance(value, Tensor) for value in args)
    return is_plain and private.modules_run_plainly()


def note(layers: Layers, members: list[Module], args: Any, opened: Open) -> None:
    tape, into, entry = opened
    layers.root, layers.members, layers.autocasts = members[0], {}, devices.autocasts(args)
    for member in members:
        fields, uses = member.__dict__, []
        for tensor in fields[private.PARAMETERS].values():
            uses.append(None if tensor is None else tape.use(tensor, into, entry))
        for tensor in fields[private.BUFFERS].values():
            uses.append(None if tensor is None else tape.use(tensor, into, entry))
            if tensor is not None and member.training and "momentum" in fields:  # running statistics
                tape.will_write(tensor, entry)
        layers.members[member] = fields.copy(), uses
        if type(member) in _RANDOM and not entry.draws:
            note_draws(opened, args)
        if fields.get("inplace") and args:
            tape.will_write(args[0], entry)


def rebuilt(layers: Layers, member: Module, shadows: Shadows, in_scope: Callable[[Module, Any], Any]) -> Module:
    """A module like the one that was called, on the replay's tensors. `in_scope` wraps its `forward`."""
    if member not in layers.members:
        raise Unreplayable(f"a {type(member).__name__} was added to the model during the step")
    fields, uses = layers.members[member]
    # What the program has hung on the layer is not on the tape. If the layer did read it, the replay fails.
    fields = {name: value for name, value in fields.items() if not isinstance(value, Tensor)}
    state = iter(shadows.decode(uses))
    fields = fields | {
        private.PARAMETERS: {name: next(state) for name in fields[private.PARAMETERS]},
        private.BUFFERS: {name: next(state) for name in fields[private.BUFFERS]},
        private.CHILDREN: {
            name: rebuilt(layers, child, shadows, in_scope) for name, child in fields[private.CHILDREN].items()
        },
    }
    module = private.bare_module(type(member), fields)
    vars(module)["forward"] = in_scope(member, functools.partial(type(module).forward, module))
    return module
