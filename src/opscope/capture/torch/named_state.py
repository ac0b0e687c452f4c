"""The state of a step, under names that hold from one run to the next, and what of the rest is PyTorch's."""

import functools
import json
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from opscope.capture.retry.draws import Draws, Generator, generator_of
from opscope.capture.retry.trees import NUMBERS, Path
from opscope.capture.torch import devices, private, values
from opscope.capture.torch.modules import Modules, variable_name
from opscope.capture.torch.storages import can_read, has_storage

_MOST_GENERATORS = 12
_SAVED = "saved"


def is_plain(tensor: Tensor) -> bool:
    return private.is_ordinary(tensor) and has_storage(tensor) and tensor.layout is torch.strided and not tensor.is_meta


class NamedState:
    """A model goes by its class, and by its place among the others of that class."""

    def __init__(self, modules: Modules) -> None:
        self.draws = Draws()
        self.draws["torch"] = _generator(torch.default_generator)
        self._modules, self._roots = modules, list[weakref.ref[Module]]()
        self._weights: set[int] = set()

    def settle(self) -> None:
        """The models are those that there are now, and not a copy that the program makes later."""
        self._roots = [weakref.ref(own) for own in self._modules.roots() if next(own.buffers(), None) is not None
                       or next(own.parameters(), None) is not None]  # fmt: skip
        weights = self.weights().values()
        self._weights = set(map(id, weights))
        for device in {own.device for own in weights if devices.has_random_state(own.device)}:
            module = torch.get_device_module(device)
            get, put = (functools.partial(own, device=device) for own in (module.get_rng_state, module.set_rng_state))
            self.draws[f"torch {device.type}"] = _from_tensors(get, put)

    def add_generators(self, found: Iterable[tuple[Path, Any]]) -> None:
        for path, value in found:
            generator = _generator(value) if type(value) is torch.Generator else generator_of(value)
            if generator and len(self.draws) < _MOST_GENERATORS and not isinstance(value, type(json)):
                self.draws.setdefault(json.dumps(path), generator)

    def models(self) -> dict[str, Module]:
        named, counts = {}, Counter[str]()
        for root in (private.uncompiled(own) for reference in self._roots if (own := reference()) is not None):
            counts[kind := type(root).__name__] += 1
            named[kind if counts[kind] == 1 else f"{kind}#{counts[kind]}"] = root
        return named

    def name_of(self, module: Module | None) -> str | None:
        """Of the model that it is, or is a part of."""
        called = module if module is None else private.uncompiled(module)
        return next((name for name, own in self.models().items() if any(it is called for it in own.modules())), None)

    def layers(self) -> Iterator[tuple[str, Module]]:
        for prefix, model in self.models().items():
            for name, layer in model.named_modules(prefix=prefix):
                yield name.replace(f".{private.COMPILED_CHILD}", ""), layer

    def weights(self) -> dict[str, Tensor]:
        """With the buffers. One that is shared has its first name."""
        named: dict[int, tuple[str, Tensor]] = {}
        for prefix, layer in self.layers():
            for _, name, tensor in private.own_state(layer):
                if tensor is not None:
                    named.setdefault(id(tensor), (f"{prefix}.{name}", tensor))
        for optimizer in self._modules.optimizers:
            for at, weight in enumerate(own for group in optimizer.param_groups for own in group["params"]):
                if id(weight) not in named:
                    named[id(weight)] = variable_name(weight) or f"{type(optimizer).__name__}[{at}]", weight
        return dict(named.values())

    def groups(self) -> Iterator[tuple[str, Optimizer, dict[str, Any], dict[str, Tensor]]]:
        """Of parameters: each with its name, its optimizer, its settings, and the names of its members' state."""
        names = {id(tensor): name for name, tensor in self.weights().items()}
        for optimizer in list(self._modules.optimizers):
            for group in optimizer.param_groups:
                if members := {f"{type(optimizer).__name__}/{names[id(own)]}": own for own in group["params"]}:
                    yield next(iter(members)), optimizer, group, members

    def settings(self) -> dict[str, dict[str, Any]]:
        """The numbers of each group, such as its learning rate, and the mode of each layer."""
        found = {name: _numbers_in(group) for name, _, group, _ in self.groups()}
        return found | {"training": {name: layer.training for name, layer in self.layers()}}

    def scopes(self) -> dict[str, dict[str, Any]]:
        return {"models": dict(self.models())}

    def mark_of(self, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, Tensor):
            is_saved = id(value) in self._weights
            return _SAVED if is_saved else (id(value), private.version(value) if private.is_ordinary(value) else None)
        saved = Optimizer, torch.amp.GradScaler, *filter(None, [private.LOADER_ITERATOR])
        if issubclass(kind, saved):
            return _SAVED
        return id(value) if kind is torch.Generator else None

    def members_of(self, value: Any) -> Mapping[str, Any] | None:
        if not issubclass(type(value), Module):
            return None
        own = {name: member for name, member in vars(value).items() if name not in _bare_attributes()}
        return own | dict(value.named_children())

    def numbers_of(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) or type(value) in NUMBERS or isinstance(value, np.generic):
            return np.asarray(np.nan if value is None else value)
        is_readable = issubclass(type(value), Tensor) and is_plain(value) and id(value) not in self._weights
        is_readable = is_readable and (not value.numel() or can_read(value.untyped_storage()))
        return values.to_numpy(value) if is_readable else None


@functools.cache
def _bare_attributes() -> frozenset[str]:
    return frozenset(vars(Module()))


def _numbers_in(group: dict[str, Any]) -> dict[str, Any]:
    found = {key: own.item() if isinstance(own, Tensor | np.generic) else own for key, own in group.items()}
    pairs = {key: [*map(float, own)] for key, own in group.items() if key == "betas"}
    return {key: own for key, own in found.items() if type(own) in (int, float)} | pairs


def _generator(generator: torch.Generator) -> Generator:
    return _from_tensors(generator.get_state, generator.set_state)


def _from_tensors(get: Any, put: Any) -> Generator:
    def put_bytes(data: bytes) -> None:
        put(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    return Generator(get, put_bytes, lambda state: values.raw_bytes(state)[1])
