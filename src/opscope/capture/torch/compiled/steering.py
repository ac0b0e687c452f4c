"""Finds a fault that only the compiled code has: runs each op on the values that it had there, and in float32."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from opscope.capture.failures import pass_on_signal
from opscope.capture.lineage import Flow, Fused
from opscope.capture.stacks import Stack
from opscope.capture.torch import private
from opscope.capture.torch.compiled.graphs import Graph
from opscope.capture.torch.compiled.interpreter import Caller, Interpreter
from opscope.capture.torch.compiled.probes import HALVES, Probed, float_example, wide
from opscope.capture.torch.recorder import Recorder
from opscope.capture.torch.values import dtype_name
from opscope.recording.vocabulary import Phase

_UNCONFIRMED = "it happens only when compiled, and the compiled code did not confirm the line that a replay found"
_MOST_ANCESTORS = 64


class Steered(Interpreter):
    """What is born in it may be named only once `confirm` has been called."""

    def __init__(self, graph: Graph, caller: Caller, recorder: Recorder, args: Sequence[Any]) -> None:
        super().__init__(graph, caller)
        self._recorder, self._args, self._probed = recorder, args, Probed(graph, args)
        self._mark = caller.session.lineage.mark()
        self._nodes: dict[Stack, list[fx.Node]] = {}
        self._gradients: dict[int, Tensor] = {}

    def outputs(self) -> Sequence[Any]:
        """They have the compiled code's values, so that a fault which those cause further on recurs too."""
        outputs: Sequence[Any] = self.run(*self._args)
        given = {value.untyped_storage() for value in self._args if isinstance(value, Tensor)}
        for at, (own, real) in enumerate(zip(outputs, self._probed.outputs, strict=True)):
            if isinstance(own, Tensor) and own.untyped_storage() not in given:
                if own.is_floating_point() and own.is_contiguous():
                    self._overwrite(own, real)
                if own.requires_grad:
                    own.register_hook(partial(self._gradients.__setitem__, at))
        return outputs

    def run_call(self, node: fx.Node) -> Any:
        self._nodes.setdefault(self.caller.where(node)[0], []).append(node)
        like, real = float_example(node), self._probed.operands.get(node)
        if like is None or real is None:
            return super().run_call(node)
        own = {operand: self.env[operand] for operand in node.all_input_nodes if float_example(operand) is not None}
        with ExitStack() as undo:
            undo.callback(self.env.update, own)
            for operand, value in own.items():
                self.env[operand] = value.to(wide(value.dtype), copy=operand in real)
                if operand in real:
                    self._overwrite(self.env[operand], real[operand])
            undo.enter_context(private.no_autocast())
            return super().run_call(node).to(like.dtype)

    def confirm(self, *, is_only_compiled: bool = True) -> None:
        """Of the values that were born in it, keeps those that the compiled code had at the same line."""
        with self.caller.session.lock:
            self._recorder.drain()
            births = self.caller.session.lineage.born_since(self._mark)
        births = [flow for flow in births if flow.site.place.stack in self._nodes and not flow.source.is_deliberate]
        has_gradients = any(flow.site.place.phase is Phase.BACKWARD for flow in births)
        try:
            passing_bad = self._probed.with_bad_gradients(self._gradients) if has_gradients else set()
        except Exception as error:  # the backend's, which may refuse the graph
            pass_on_signal(error)
            passing_bad = set()
        with private.unobserved():
            for flow in births:
                if (node := self._confirming(flow, passing_bad)) is None:
                    flow.doubt = flow.doubt or _UNCONFIRMED
                elif is_only_compiled:
                    flow.source.fused = Fused(self._unrounded_before(node))

    def _confirming(self, flow: Flow, passing_bad: set[fx.Node]) -> fx.Node | None:
        nodes, results = self._nodes[flow.site.place.stack], self._probed.results
        if flow.site.place.phase is Phase.BACKWARD:
            return next((node for node in nodes if node in passing_bad), None)
        return next((node for node in nodes if node in results and not results[node].isfinite().all()), None)

    def _unrounded_before(self, node: fx.Node) -> str | None:
        """The dtype of the nearest value on the way here that the compiled code held more exactly than that can."""
        nodes = list(node.all_input_nodes)
        for own in nodes:
            like, value = float_example(own), self._probed.results.get(own)
            if like is not None and value is not None and _would_round(value, like.dtype):
                return dtype_name(like.dtype)
            if len(nodes) < _MOST_ANCESTORS:
                nodes += [earlier for earlier in own.all_input_nodes if earlier not in nodes]
        return None

    def _overwrite(self, own: Tensor, real: Tensor) -> None:
        """With finite elements only: one that is not has to be born in an op, or it would have no history."""
        with self.caller.session.lock:
            memory = self._recorder.memories.find(own)
            with private.unobserved():
                own.data.copy_(real.where(real.isfinite(), own))
            if memory and memory.taint:
                memory.taint.is_fresh = False


def _would_round(value: Tensor, dtype: torch.dtype) -> bool:
    return dtype in HALVES and bool(((value.to(dtype) != value) & value.isfinite()).any())
