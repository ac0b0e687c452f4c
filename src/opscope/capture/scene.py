"""What surrounds a birth and may explain it: the batch, the names of the state, and the program's own clock."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from opscope.capture.stacks import Stack
from opscope.recording.summary import Summary


class Examples(NamedTuple):
    """The index in the data set for each position of a batch. None where that is not known."""

    indices: list[int | None]
    is_ordered: bool = True  # else the batch may have them in any order
    is_subset: bool = False  # they were drawn through a `Subset`, and count in the whole
    axis: int | None = None  # of one tensor of the batch, along which they lie


def nothing() -> None:
    return None


class Member(NamedTuple):
    """One tensor of a batch. Its values and examples are asked for only if harm is done."""

    name: str
    seq: int
    step: int
    shape: tuple[int, ...]
    size: int  # in bytes
    read: Callable[[], tuple[str, bytes] | None]
    batch: int | None = None  # the number of a loader's batch, and None for an argument of the model
    examples: Callable[[], Examples | None] = nothing


class Named(NamedTuple):
    """A tensor that outlives a step, and the event whose value it holds."""

    name: str
    role: str
    seq: int
    stack: Stack | None = None  # where it was defined
    update_stack: Stack | None = None  # where an optimizer last updated it


@dataclass(eq=False, slots=True, weakref_slot=True)
class Scene:
    members: list[Member] = field(default_factory=list)
    states: list[Named] = field(default_factory=list)
    in_loops: dict[int, tuple[int, Summary]] = field(
        default_factory=dict
    )  # by seq: the latest iteration, and its result
    clock: dict[str, int] = field(default_factory=dict)
