"""Knows the program's modules and optimizers: their names, and which storages hold their state."""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from opscope.capture.torch import private


class Holder(NamedTuple):
    """A tensor that outlives a step, and what to call it."""

    description: str
    tensor: Tensor


def unnamed(parameter: Tensor) -> str:
    return f"a parameter of shape {list(parameter.shape)}"


class Modules:
    """Holds modules weakly, and tensors not at all: `torch.utils.swap_tensors` refuses one with a weak reference."""

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._parents: weakref.WeakKeyDictionary[Module, weakref.ref[Module] | None] = weakref.WeakKeyDictionary()
        self._paths: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()
        self._parameter_owners: dict[int, weakref.ref[Module]] = {}

    def adopted(self, parent: Module, _name: str, child: Module | None) -> None:
        self.noticed(parent)
        if child is None:
            return
        if (known := self._parents.get(child)) is None or known() is None:
            self._parents[child] = weakref.ref(parent)
            if self._paths.get(child) == "":  # it was called before it had a parent
                for module in child.modules():
                    self._paths.pop(module, None)

    def noticed(self, module: Module) -> None:
        self._parents.setdefault(module, None)

    def label(self, module: Module) -> str:
        return self._path(module) or type(module).__name__

    def _path(self, module: Module) -> str:
        """The name that `named_modules` of its outermost ancestor gives it: empty for that ancestor itself."""
        if module not in self._paths:
            for root in (self._root(module), module):
                for path, member in root.named_modules():
                    self.noticed(member)
                    self._paths.setdefault(member, ".".join(part for part in path.split(".") if part != "_orig_mod"))
                    for _, _, tensor in private.own_state(member):
                        self._parameter_owners[id(tensor)] = weakref.ref(member)
                if module in self._paths:
                    break
        return self._paths[module]

    def owner_of(self, parameter: Tensor) -> tuple[str, str] | None:
        """The label of the module that has this parameter, and the parameter's full name."""
        known = self._parameter_owners.get(id(parameter))
        if known and (module := known()):
            for _, name, tensor in private.own_state(module):
                if tensor is parameter:
                    label = self.label(module)
                    return label, f"{label}.{name}"
        return None

    def holders(self) -> Iterator[Holder]:
        names: dict[int, str] = {}
        for module in list(self._parents):
            for role, name, tensor in private.own_state(module):
                if tensor is not None:
                    names[id(tensor)] = f"{self.label(module)}.{name}"
                    yield Holder(f"the {role} {names[id(tensor)]}", tensor)
        for optimizer in list(self.optimizers):
            for parameter in (item for group in getattr(optimizer, "param_groups", ()) for item in group["params"]):
                if id(parameter) not in names:
                    yield Holder(unnamed(parameter), parameter)
                for key, value in optimizer.state.get(parameter, {}).items():
                    if isinstance(value, Tensor):
                        owner = names.get(id(parameter)) or unnamed(parameter)
                        yield Holder(f"{type(optimizer).__name__}'s {key} for {owner}", value)

    def _root(self, module: Module) -> Module:
        seen = {id(module)}
        while (known := self._parents.get(module)) and (parent := known()) is not None and id(parent) not in seen:
            module = parent
            seen.add(id(module))
        return module
