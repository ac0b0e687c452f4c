"""The twin of a compiled call: its graph, run op by op on the same inputs. The program never sees its results."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from opscope.capture.torch import devices, draws, private
from opscope.capture.torch.compiled.graphs import Graph
from opscope.capture.torch.compiled.interpreter import Caller, Interpreter, autocast
from opscope.capture.torch.compiled.steering import Steered
from opscope.capture.torch.ranges import ranges
from opscope.capture.torch.recorder import Recorder
from opscope.capture.torch.storages import has_storage
from opscope.capture.torch.values import holds_floats, non_finite


def can_have_twin(graph: Graph, args: Sequence[Any]) -> bool:
    def is_plain(value: Any) -> bool:
        if isinstance(value, Tensor):
            return private.is_ordinary(value) and has_storage(value)
        return isinstance(value, int | float)

    return graph.is_repeatable and private.is_untransformed() and all(map(is_plain, args))


class Inputs:
    """Those of a call, and its circumstances, as they were before it."""

    def __init__(self, graph: Graph, caller: Caller, args: Sequence[Any]) -> None:
        self.graph, self.caller = graph, caller
        self.draws, self.autocasts, self.has_grad = draws.before(args), devices.autocasts(args), torch.is_grad_enabled()
        with private.unobserved():
            self.values = [_leaf(value) for value in args]
        with caller.locator.pinned(caller.stack, caller.scope), torch.no_grad():
            for at in graph.written:
                self.values[at] = args[at].clone().requires_grad_(args[at].requires_grad)


class Twin:
    """`results` are the graph's outputs, and then the inputs that it wrote. A `recorder` makes it a steered one."""

    def __init__(self, inputs: Inputs, recorder: Recorder | None = None) -> None:
        graph, caller, self._leaves = inputs.graph, inputs.caller, inputs.values
        with ExitStack() as settings:
            settings.enter_context(caller.locator.pinned(caller.stack, caller.scope))
            settings.enter_context(torch.set_grad_enabled(inputs.has_grad))
            settings.enter_context(autocast(inputs.autocasts))
            # A checkpoint around the call counts what is saved within it.
            settings.enter_context(torch.autograd.graph.saved_tensors_hooks(_detached, lambda saved: saved))
            args = [value.clone() if at in graph.written else value for at, value in enumerate(inputs.values)]
            with draws.repeated(inputs.draws):
                self._steered = recorder and Steered(graph, caller, recorder, args)
                outputs = self._steered.outputs() if self._steered else Interpreter(graph, caller).run(*args)
                self._has_drawn = not self._steered and draws.have_moved(inputs.draws)
        self.results: list[Any] = [*outputs, *(args[at] for at in graph.written)]

    def gradients(self, seeds: dict[int, Tensor], wanted: Sequence[int], *, keeps_graph: bool) -> list[Tensor | None]:
        """Of the inputs at the `wanted` positions, given those of some results."""
        seeds = {at: seed for at, seed in seeds.items() if self.results[at].requires_grad}
        roots, leaves = [self.results[at] for at in seeds], [self._leaves[at] for at in wanted]
        if not roots:
            return [None] * len(wanted)
        return [*torch.autograd.grad(roots, leaves, [*seeds.values()], retain_graph=keeps_graph, allow_unused=True)]

    def confirm(self, *, is_only_compiled: bool = True) -> None:
        if self._steered:
            self._steered.confirm(is_only_compiled=is_only_compiled)

    def accounts_for(self, real: Tensor, own: Any) -> bool:
        """Whether the history of `own` can stand for that of the compiled code's value."""
        if not isinstance(own, Tensor) or (own.shape, own.dtype) != (real.shape, real.dtype):
            return False
        with private.unobserved():
            if not holds_floats(real):
                return self._has_drawn or torch.equal(real, own)
            if not (of_real := ranges([[real]])[0]).is_bad:
                return True
            if not (of_own := ranges([[own]])[0]).is_bad or (of_real.has_nan and not of_own.has_nan):
                return False
            # Compiled kernels draw other random numbers, so other elements may be hit.
            return self._has_drawn or not (non_finite(real) & ~non_finite(own)).any()


def _leaf(value: Any) -> Any:
    return value.detach().requires_grad_() if isinstance(value, Tensor) and value.requires_grad else value


def _detached(saved: Tensor) -> Tensor:
    with private.unobserved():
        return saved.detach()
