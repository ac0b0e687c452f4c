"""Tells whether a backward pass may yet run through taped ops, as a generator's does after its critic's update."""

from collections.abc import Iterable
from typing import Any

from opscope.capture.torch import private
from opscope.capture.torch.backward import graph_behind
from opscope.capture.torch.guard.tape import Tape

_SPENT = "opscope.spent"  # a key in a node's metadata. Its number would not do, as each thread has its own


def spend(roots: Iterable[Any]) -> None:
    """A backward pass from these roots is about to free its graph."""
    for node in graph_behind(roots):
        node.metadata[_SPENT] = True


def exist_on(tape: Tape) -> bool:
    for tensor in tape.differentiable(only_results=True):
        base = private.view_base(tensor)  # as asking a view would make PyTorch rebuild its history
        node: Any = (tensor if base is None else base).grad_fn
        if node is not None and _SPENT not in node.metadata:
            return True
    return False
