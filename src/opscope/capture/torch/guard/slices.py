"""The part of a tape that concerns some blocks. Explaining a mask need not initialise a whole model again."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from opscope.capture.torch.guard.entries import Block, Entry, Slot, Taped


def connected_to(blocks: list[Block], entries: list[Entry]) -> list[Entry]:
    """The entries that a chain of shared tensors links to the blocks, either way."""
    if not all(isinstance(entry.action, Taped) for entry in entries):
        return entries
    touched = [
        set(_places([list(entry.args), list((entry.kwargs or {}).values()), entry.results])) for entry in entries
    ]
    users: defaultdict[Block | Slot, list[int]] = defaultdict(list)
    for index, places in enumerate(touched):
        for place in places:
            users[place].append(index)
    waiting: list[Block | Slot] = list(blocks)
    found: set[int] = set()
    while waiting:
        for index in set(users.pop(waiting.pop(), ())) - found:
            found.add(index)
            waiting += touched[index]
    return [entries[index] for index in sorted(found)] or entries


def _places(value: Any) -> Iterator[Block | Slot]:
    if type(value) is list or type(value) is tuple:
        for item in value:
            yield from _places(item)
    elif type(value) is Slot:
        yield value.block or value
    elif type(value) is Block:
        yield value
