"""The places in today's program whose values are not those of the saved step, and whether a statement reads one."""

import inspect
from collections.abc import Iterable, Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

from opscope.capture.retry.inventory import CONTAINERS, Inventory, Slot
from opscope.capture.retry.scopes import module_of, scope_of
from opscope.capture.retry.statements import Read
from opscope.capture.retry.trees import MISSING, Key, Path

Scopes = Mapping[str, Mapping[str, Any]]
_ANY_CLOSURE = "closure"


class Suspects:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._slots: set[Slot] = set()
        self._holders: dict[int, Any] = {}  # which it keeps alive, so that no id is used again

    def add(self, paths: Iterable[Path], scopes: Scopes) -> None:
        for scope, name, *keys in paths:
            slot, value, holders = (scope, name), scopes.get(str(scope), {}).get(str(name), MISSING), list[Any]()
            for key in keys:
                if not (members := self._inventory.members_of(value)) and not hasattr(value, "__dict__"):
                    break
                holders = [*holders, value] if isinstance(value, CONTAINERS) else [value]
                slot, value = (id(value), key), (members or {}).get(key, MISSING)
            is_closure = holders and type(holders[-1]) is FunctionType
            self._slots.update([slot, (_ANY_CLOSURE, slot[1])] if is_closure else [slot])
            self._holders.update({id(own): own for own in holders})

    def has(self, frame: FrameType, path: Path) -> bool:
        return self._follow(frame, path)[0][-1] in self._slots

    def clear(self, frame: FrameType, path: Path) -> None:
        slots, _ = self._follow(frame, path)
        if len(slots) >= len(path):
            self._slots.discard(slots[-1])

    def is_read(self, frame: FrameType, read: Read) -> bool:
        """The user's own functions will show what they read. A library's method may read anything of its object."""
        if not self._slots:
            return False
        slots, value = self._follow(frame, read.path)
        if not self._slots.isdisjoint(slots):
            return True
        if id(value) not in self._holders:
            return False
        return isinstance(value, CONTAINERS) or (bool(read.method) and not self._inventory.is_users(value))

    def _follow(self, frame: FrameType, path: Path) -> tuple[list[Slot], Any]:
        name, slots = str(path[0]), [slot := slot_of(frame, str(path[0]))]
        value = (frame.f_globals if slot[0] == module_of(frame) else frame.f_locals).get(name, MISSING)
        slots[:0] = [(_ANY_CLOSURE, name)] if name in frame.f_code.co_freevars else []
        for key in path[1:]:
            if value is MISSING:
                break
            if issubclass(type(value), ModuleType):
                slots.append((value.__name__, key))
            else:
                slots += [*((id(kind), key) for kind in type(value).__mro__), (id(value), key)]
            value = self._member(value, key)
        return slots, value

    def _member(self, value: Any, key: Key) -> Any:
        if (found := (self._inventory.members_of(value) or {}).get(key, MISSING)) is not MISSING:
            return found
        found = inspect.getattr_static(value, key, MISSING) if isinstance(key, str) else MISSING
        if isinstance(found, property):  # such as a module's `trainer`, which wraps an attribute
            return (self._inventory.members_of(value) or {}).get(f"_{key}", MISSING)
        return found


def slot_of(frame: FrameType, name: str) -> Slot:
    code = frame.f_code
    is_local = name in code.co_varnames or name in code.co_cellvars or name in code.co_freevars
    if name in code.co_freevars and frame.f_back and code.co_name.startswith("<"):  # a comprehension
        return slot_of(frame.f_back, name)
    return scope_of(frame) if is_local else module_of(frame), name
