"""A batch, or the value of a variable, as a tree: taken in each step, written as JSON, and built again."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

Key = str | int
Path = tuple[Key, ...]
Json = dict[str, Any]  # an empty one stands for whatever today's program has in that place

NUMBERS = {bool, int, float, type(None)}
MISSING, OTHER = object(), object()
_SEQUENCES = {"tuple": tuple, "list": list}


class Unfit(Exception):
    """A saved value has no place in today's program."""


class Branch(NamedTuple):
    kind: str
    members: dict[Key, Any]


class Held:
    """An array. `values` gives it as it was, or None if it was not kept or has been overwritten since."""

    __slots__ = ("array", "size")

    def __init__(self, array: Any, size: int) -> None:
        self.array, self.size = array, size

    def values(self) -> Any:
        return self.array


class Reach(NamedTuple):
    """How much of a value to take. `hold` is given a value and its last node, and returns a `Held` or `OTHER`."""

    hold: Callable[[Any, Any], Any]
    array_type: type
    most_members: int
    largest_numpy: int  # in bytes
    opens_objects: bool


def take(value: Any, before: Any, reach: Reach, depth: int = 4) -> Any:
    """`before` is the node from the last step, which is used again for an array that has not changed."""
    if type(value) in NUMBERS:
        return value
    if isinstance(value, reach.array_type):
        return reach.hold(value, before)
    if isinstance(value, tuple | list):
        kind, members = "tuple" if isinstance(value, tuple) else "list", enumerate(value)
    elif isinstance(value, np.ndarray | np.generic):
        return _take_numpy(value, before, reach.largest_numpy)
    elif isinstance(value, dict) or (reach.opens_objects and isinstance(value, Mapping)):
        kind, members = "dict", value.items()  # type: ignore[assignment]
    elif reach.opens_objects and hasattr(value, "__dict__") and not (callable(value) or isinstance(value, ModuleType)):
        kind, members = "object", (value := vars(value)).items()
    else:
        return OTHER
    if not depth or len(value) > reach.most_members:
        return OTHER
    old = before.members if type(before) is Branch else {}
    nodes: dict[Key, Any] = {key: take(own, old.get(key), reach, depth - 1) for key, own in members}
    return Branch(kind, nodes) if kind != "dict" or all(type(key) in (str, int) for key in nodes) else OTHER


def _take_numpy(array: Any, before: Any, largest: int) -> Any:
    if array.dtype.kind not in "biuf" or type(array).__module__ != "numpy" or array.nbytes > largest:
        return OTHER
    if isinstance(array, np.generic):
        return array.item()
    if not array.flags.owndata and not (isinstance(array.base, np.ndarray) and array.base.flags.owndata):
        return OTHER  # the file that it lies in may have been closed
    is_same = type(before) is Held and before.array.shape == array.shape and before.array.tobytes() == array.tobytes()
    return before if is_same else Held(array.copy(), array.nbytes)


def held_in(node: Any) -> Iterator[Held]:
    if isinstance(node, Held):
        yield node
    elif type(node) is Branch:
        for member in node.members.values():
            yield from held_in(member)


def encode(node: Any, store: Callable[[Any], Json], earlier: tuple[Any, ...] = ()) -> Json:
    """What is as in all the `earlier` nodes is a setting, and is left to today's program."""
    if type(node) is Branch:
        alike = [own.members if type(own) is Branch else {} for own in earlier]
        members = [
            [key, encode(own, store, tuple(old.get(key, MISSING) for old in alike))]
            for key, own in node.members.items()
        ]
        is_same = earlier and all(old.keys() == node.members.keys() for old in alike)
        return {} if is_same and not any(own for _, own in members) else {"kind": node.kind, "members": members}
    if node is OTHER or (earlier and all(own is node or (type(own) is type(node) and own == node) for own in earlier)):
        return {}
    if isinstance(node, Held):
        return {"lost": True} if (values := node.values()) is None else store(values)
    return {"float": str(node)} if type(node) is float else {"value": node}


def leaves(tree: Json, today: Any, path: Path = ()) -> Iterator[tuple[Path, Json, Any]]:
    """Each with what today's value has in its place."""
    if "members" not in tree:
        yield path, tree, today
    for key, member in tree.get("members", ()):
        yield from leaves(member, child(today, key), (*path, key))


def child(value: Any, key: Key) -> Any:
    if isinstance(value, list | tuple):
        return value[key] if isinstance(key, int) and key < len(value) else MISSING
    members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return members[key] if key in members else MISSING  # noqa: SIM401, as `get` may be anything


def build(tree: Json, today: Any, load: Callable[[Json], Any]) -> Any:
    """The saved value, in today's containers. Lists and dicts are filled in place, as others may share them."""
    if "lost" in tree or (not tree and today is MISSING):
        raise Unfit
    if "members" not in tree:
        return leaf_value(tree, load) if tree else today
    members = {key: build(member, child(today, key), load) for key, member in tree["members"]}
    if (kind := tree["kind"]) in _SEQUENCES:
        if type(today) is list:
            today[:] = members.values()
            return today
        return type(today)(*members.values()) if hasattr(today, "_fields") else _SEQUENCES[kind](members.values())
    if kind == "dict":
        filled = today if isinstance(today, MutableMapping) else {}
        for key, member in members.items():
            filled[key] = member
        return filled
    if not hasattr(today, "__dict__"):
        raise Unfit
    vars(built := copy.copy(today)).update(members)
    return built


def leaf_value(tree: Json, load: Callable[[Json], Any]) -> Any:
    return load(tree) if "array" in tree else float(tree["float"]) if "float" in tree else tree["value"]


def spelt(path: Path) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")
