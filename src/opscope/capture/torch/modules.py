"""Knows the program's modules and optimizers: their names, and which storages hold their state."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Size, Tensor, UntypedStorage
from torch.fx import GraphModule
from torch.nn import Module
from torch.optim import Optimizer

from opscope.capture.identities import WeakIdentityMap
from opscope.capture.stacks import Stack
from opscope.capture.torch import private
from opscope.capture.torch.storages import Layout, can_read, has_storage
from opscope.capture.torch.values import PLAIN_TYPES


class Holder(NamedTuple):
    """A tensor that outlives a step, and what to call it."""

    description: str
    tensor: Tensor
    role: str = "parameter"
    stack: Stack | None = None  # where it was defined
    update_stack: Stack | None = None


class Updates(NamedTuple):
    """Those that one optimizer has made."""

    count: int  # type: ignore[assignment]
    stack: Stack  # of the latest


def script_variables() -> Iterator[tuple[str, Tensor]]:
    """The script's own that hold tensors."""
    for name, value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).items()):
        if type(value) in PLAIN_TYPES and not name.startswith("_"):
            yield name, value


def variable_name(tensor: Tensor) -> str | None:
    return next((name for name, value in script_variables() if value is tensor), None)


def unnamed(parameter: Tensor) -> str:
    return f"a parameter of shape {list(parameter.shape)}"


class Modules:
    """Holds modules weakly, and tensors not at all: `torch.utils.swap_tensors` refuses one with a weak reference."""

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.updates: weakref.WeakKeyDictionary[Optimizer, Updates] = weakref.WeakKeyDictionary()
        # In guard mode, whose replay shows no earlier step: where each older storage was last written.
        self.writers: weakref.WeakKeyDictionary[UntypedStorage, Stack] = weakref.WeakKeyDictionary()
        self.definitions: WeakIdentityMap[Module, dict[str, Stack]] = WeakIdentityMap()
        # A weight that is in no module or optimizer is known by its being given a gradient, and then changed.
        self.leaves: weakref.WeakKeyDictionary[UntypedStorage, Layout] = weakref.WeakKeyDictionary()
        self.leaf_shapes: set[Size] = set()
        self._loose_weights: weakref.WeakKeyDictionary[UntypedStorage, Layout] = weakref.WeakKeyDictionary()
        self._parents: WeakIdentityMap[Module, weakref.ref[Module] | None] = WeakIdentityMap()
        self._paths: WeakIdentityMap[Module, list[str]] = WeakIdentityMap()
        self._with_parameters: WeakIdentityMap[Module, None] = WeakIdentityMap()
        # The scope inside a module, by that of the module which calls it.
        self.scopes: WeakIdentityMap[Module, dict[Any, Any]] = WeakIdentityMap()
        self._parameter_owners: dict[int, tuple[weakref.ref[Module], str]] = {}

    def adopted(self, parent: Module, _name: str, child: Module | None) -> None:
        self.noticed(parent)
        if child is None:
            return
        if (known := self._parents.get(child)) is None or known() is None:
            self._parents[child] = weakref.ref(parent)
            if self._paths.get(child) == [""]:  # it was called before it had a parent
                for module in child.modules():
                    self._paths.pop(module, None)
                    self.scopes.pop(module, None)

    def restored(self, module: Module) -> None:
        """It was copied or unpickled, which registers nothing."""
        self.noticed(module)
        for child in private.own_children(module):
            self.adopted(module, "", child)

    def noticed(self, module: Module) -> None:
        if module not in self._parents:
            self._parents[module] = None

    def leaf_found(self, leaf: Tensor) -> None:
        if has_storage(leaf) and private.is_ordinary(leaf) and leaf.untyped_storage() not in self.leaves:
            self.leaves[leaf.untyped_storage()] = Layout.of(leaf)
            self.leaf_shapes.add(leaf.shape)

    @property
    def leaf_count(self) -> int:
        return len(self.leaves)

    @property
    def has_loose_weights(self) -> bool:
        return bool(self._loose_weights)

    def will_change(self, tensor: Tensor, new: Tensor | None = None) -> bool:
        """In place, or to have the data of `new`. Returns whether that shows it to be a weight."""
        if tensor.requires_grad and private.is_leaf(tensor):
            self.leaf_found(tensor)
        if (layout := self.leaves.get(tensor.untyped_storage())) is not None:
            storage, layout = (
                (tensor.untyped_storage(), layout) if new is None else (new.untyped_storage(), Layout.of(new))
            )
            self.leaves[storage] = self._loose_weights[storage] = layout
        return layout is not None

    def label(self, module: Module, caller: str | None = None) -> str:
        """Its path from its outermost ancestor, or that ancestor's class. A shared module goes by its caller."""
        if (paths := self._paths.get(module)) is None:
            self._name_members(self._root(module))
            if module not in self._paths:  # its parent has dropped it
                self._name_members(module)
            paths = self._paths[module]
        path = (
            paths[0] if len(paths) == 1 else next((path for path in paths if path.startswith(f"{caller}.")), paths[0])
        )
        return path or type(private.uncompiled(module)).__name__

    def _name_members(self, root: Module) -> None:
        paths: dict[Module, list[str]] = {root: [""]}
        for parent_path, parent in root.named_modules():
            for name, member in parent.named_children():
                parts = f"{parent_path}.{name}".split(".")
                paths.setdefault(member, []).append(
                    ".".join(part for part in parts if part not in ("", private.COMPILED_CHILD))
                )
        for member, own in paths.items():
            self.noticed(member)
            self._paths.setdefault(member, own)
            for _, name, tensor in reversed(list(private.own_state(member))):
                self._parameter_owners[id(tensor)] = weakref.ref(member), name

    def has_parameters(self, module: Module) -> bool:
        """A model that had some is not asked again."""
        if module not in self._with_parameters and next(module.parameters(), None) is not None:
            self._with_parameters[module] = None
        return module in self._with_parameters

    def roots(self) -> list[Module]:
        """In the order of their making."""
        return [
            module
            for module in list(self._parents)
            if self._root(module) is module and not isinstance(module, GraphModule)
        ]

    def with_id(self, wanted: int | None) -> Module | None:
        return next((module for module in list(self._parents) if id(module) == wanted), None)

    def owner_of(self, parameter: Tensor) -> tuple[str, str] | None:
        """The label of the module that has this parameter, and the parameter's full name."""
        known, name = self._parameter_owners.get(id(parameter), (None, ""))
        if known and (module := known()) is not None and private.has_state(module, name, parameter):
            label = self.label(module)
            return label, f"{label}.{name}"
        return None

    def definition_of(self, parameter: Tensor) -> tuple[str, Stack | None] | None:
        """Its full name, and where it was assigned to its module."""
        if (owner := self.owner_of(parameter)) is None:
            return None
        module, name = self._parameter_owners[id(parameter)]
        return owner[1], (self.definitions.get(module()) or {}).get(name)  # type: ignore[arg-type]

    def standing_for(self, tensor: Tensor) -> Tensor:
        """The tensor that recorded ops use in its place."""
        return tensor

    def holders(self) -> Iterator[Holder]:
        names: dict[int, str] = {}
        updated = {id(own): stack for each, (_, stack) in list(self.updates.items()) for own in weights_of(each)}
        for module in list(self._parents):
            if isinstance(module, GraphModule) and module not in self._paths:
                continue  # the compiler's, which has names of its own for the program's state
            for role, name, tensor in private.own_state(module):
                if tensor is not None:
                    names[id(tensor)] = f"{self.label(module)}.{name}"
                    stack = (self.definitions.get(module) or {}).get(name)
                    yield Holder(f"the {role} {names[id(tensor)]}", tensor, role, stack, updated.get(id(tensor)))
        for optimizer in list(self.optimizers):
            for parameter in weights_of(optimizer):
                if id(parameter) not in names:
                    yield Holder(unnamed(parameter), parameter, update_stack=updated.get(id(parameter)))
                for key, value in optimizer.state.get(parameter, {}).items():
                    if isinstance(value, Tensor):
                        owner = names.get(id(parameter)) or unnamed(parameter)
                        yield Holder(f"{type(optimizer).__name__}'s {key} for {owner}", value, "optimizer")
        for storage, layout in list(self._loose_weights.items()):
            if can_read(storage):
                with private.unobserved():
                    weight = layout.over(storage)
                yield Holder(unnamed(weight), weight)

    def _root(self, module: Module) -> Module:
        seen = {id(module)}
        while (known := self._parents.get(module)) and (parent := known()) is not None and id(parent) not in seen:
            module = parent
            seen.add(id(module))
        return module


def weights_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"])
