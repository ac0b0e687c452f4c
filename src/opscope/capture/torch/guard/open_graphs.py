"""Tells whether a backward pass may yet run through taped ops, as a generator's does after its critic's update."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from opscope.capture.torch import private
from opscope.capture.torch.guard.tape import Tape


class OpenGraphs:
    def __init__(self) -> None:
        self._spent: weakref.WeakKeyDictionary[Tape, set[int]] = weakref.WeakKeyDictionary()

    def spend(self, tape: Tape, roots: Iterable[Any]) -> None:
        """A backward pass from these roots is about to free its graph."""
        spent = self._spent.setdefault(tape, set())
        waiting = [root.grad_fn for root in roots if isinstance(root, Tensor)]
        while waiting:
            if (node := waiting.pop()) is not None and (number := private.node_number(node)) not in spent:
                spent.add(number)
                waiting += [parent for parent, _ in node.next_functions]

    def exist_on(self, tape: Tape) -> bool:
        spent = self._spent.get(tape, ())
        for slot in list(tape.slots.values()):
            if slot.layout is None and (tensor := slot.tensor()) is not None and tensor.requires_grad:
                base = private.view_base(tensor)  # as asking a view would make PyTorch rebuild its history
                node = (tensor if base is None else base).grad_fn
                if node is not None and private.node_number(node) not in spent:
                    return True
        return False
