"""PyTorch's own layers run at full speed, as one entry, since calling them again can have no side effect."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import Module

from opscope.capture.torch.guard import private
from opscope.capture.torch.guard.taper import Autocasts, Open, autocasts, note_draws
from opscope.capture.torch.guard.twins import Twins, Unreplayable
from opscope.capture.torch.values import PLAIN_TYPES

# Not among them: recurrent layers cache their weights, and transformer layers call a function that the user chose.
_HOMES = "activation batchnorm channelshuffle conv distance dropout flatten fold instancenorm linear loss normalization"
_HOMES += " padding pixelshuffle pooling sparse upsampling"
_PURE_TYPES = {
    kind
    for name, kind in vars(nn).items()
    if isinstance(kind, type) and kind.__module__.rpartition(".")[2] in _HOMES.split() and "Lazy" not in name
} - {nn.SyncBatchNorm, nn.TripletMarginWithDistanceLoss} | {nn.Sequential}
_RANDOM = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout, nn.RReLU)
_RANDOM_TOO = (nn.MultiheadAttention, nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)
_REPLACED = frozenset(("forward", "weight", "bias"))  # in a layer's `__dict__`, these are someone else's doing


class Layer(NamedTuple):
    """A module as it was when it was called."""

    module: Module
    fields: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, "Layer"]


class Layers:
    """The action of an entry."""

    __slots__ = ("autocasts", "root")
    root: Layer
    autocasts: Autocasts


def is_pure(module: Module) -> bool:
    fields = module.__dict__
    if type(module) not in _PURE_TYPES or private.has_hooks(fields) or not _REPLACED.isdisjoint(fields):
        return False
    for parameter in fields[private.PARAMETERS].values():
        if parameter is not None and type(parameter) not in PLAIN_TYPES:
            return False
    children = fields[private.CHILDREN]
    return all(map(is_pure, children.values())) if children else fields.get("max_norm") is None


def note(module: Module, args: Any, opened: Open) -> None:
    tape, into, entry = opened
    members: list[Module] = []

    def uses(tensors: dict[str, Tensor | None]) -> dict[str, Any]:
        return {name: None if tensor is None else tape.use(tensor, into, entry) for name, tensor in tensors.items()}

    def snapshot(member: Module) -> Layer:
        fields = member.__dict__.copy()
        members.append(member)
        parameters, buffers, children = fields[private.PARAMETERS], fields[private.BUFFERS], fields[private.CHILDREN]
        parameters = uses(parameters) if parameters else {}
        if buffers:
            real, buffers = buffers, uses(buffers)
            for buffer in real.values() if member.training and "momentum" in fields else ():
                if buffer is not None:
                    tape.will_write(buffer, entry)
        children = {name: snapshot(child) for name, child in children.items()} if children else {}
        return tuple.__new__(Layer, (member, fields, parameters, buffers or {}, children))

    entry.action.root, entry.action.autocasts = snapshot(module), autocasts()
    if any(isinstance(member, _RANDOM + _RANDOM_TOO) for member in members):
        note_draws(opened, args)
    if args and isinstance(args[0], Tensor) and any(member.__dict__.get("inplace") for member in members):
        tape.will_write(args[0], entry)


def rebuilt(layer: Layer, twins: Twins, in_scope: Callable[[Module, Callable[..., Any]], Any]) -> Module:
    """A module like the one that was called, on the replay's tensors. `in_scope` wraps its `forward`."""
    if any(isinstance(value, Tensor) for value in layer.fields.values()):
        raise Unreplayable(f"a {type(layer.module).__name__} holds a tensor that is no parameter or buffer")
    fields = layer.fields | {
        private.PARAMETERS: {name: twins.decode(use) for name, use in layer.parameters.items()},
        private.BUFFERS: {name: twins.decode(use) for name, use in layer.buffers.items()},
        private.CHILDREN: {name: rebuilt(child, twins, in_scope) for name, child in layer.children.items()},
    }
    module = private.bare_module(type(layer.module), fields)
    vars(module)["forward"] = in_scope(layer.module, functools.partial(type(module).forward, module))
    return module
