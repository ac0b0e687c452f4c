"""Compiles a graph again, with the program's own backend, so that it shows what each op was given and gave."""

import operator
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from opscope.capture.torch import draws, private
from opscope.capture.torch.compiled.graphs import Graph
from opscope.capture.torch.compiled.writes import examples, is_fresh
from opscope.capture.torch.values import NATIVE_FLOATS

HALVES = (torch.float16, torch.bfloat16)


def float_example(node: fx.Node) -> Tensor | None:
    """The compiler's stand-in for its result, if that is one tensor of floats."""
    example = node.meta.get("example_value")
    is_floats = isinstance(example, Tensor) and example.dtype in NATIVE_FLOATS and example.layout is torch.strided
    return example if is_floats else None


def wide(dtype: torch.dtype) -> torch.dtype:
    """That in which a fused kernel computes."""
    return torch.float32 if dtype in HALVES else dtype


class Probed:
    """One run. It changes neither `args` nor the random state.

    A value is read in float32, since a fused kernel does not round what it never stores. Each op that has a gradient
    gets a zero added to its operands, and the gradient of that zero is finite only if theirs are.
    """

    def __init__(self, graph: Graph, args: Sequence[Any]) -> None:
        self.operands: dict[fx.Node, dict[fx.Node, Tensor]] = {}  # of each op that computes a tensor of its own
        drawn = draws.before(args)
        with draws.repeated(drawn), _as_without_opscope():
            given = [_copy(value) for value in args]
            probing = _Probing(graph.nodes)
            self._zeros = {
                node: torch.zeros((), dtype=like.dtype, device=like.device, requires_grad=True)
                for node, like in probing.zeros.items()
            }
            given += self._zeros.values()
            compiled = graph.backend(fx.GraphModule(graph.owner, probing.graph), given)
            with draws.repeated(drawn):
                values = compiled(*given)
        self.outputs: Sequence[Any] = values[: probing.output_count]
        for node, places in probing.operands.items():
            self.operands[node] = {operand: values[at] for operand, at in places.items()}
        self.results = {node: values[at] for node, at in probing.results.items()}

    def with_bad_gradients(self, gradients: dict[int, Tensor]) -> set[fx.Node]:
        """The ops that pass back a non-finite gradient, when the outputs at these positions get these."""
        roots = {at: self.outputs[at] for at in gradients if self.outputs[at].requires_grad}
        if not (roots and self._zeros):
            return set()
        with _as_without_opscope():
            seeds, zeros = [gradients[at] for at in roots], list(self._zeros.values())
            sums = torch.autograd.grad(list(roots.values()), zeros, seeds, allow_unused=True)
            return {node for node, own in zip(self._zeros, sums, strict=True) if own is not None and not own.isfinite()}


class _Probing:
    """Builds the graph. `operands` and `results` have positions among its outputs."""

    def __init__(self, original: fx.Graph) -> None:
        self.graph = fx.Graph()
        self.operands: dict[fx.Node, dict[fx.Node, int]] = {}
        self.results: dict[fx.Node, int] = {}
        self._copies = {node: self.graph.placeholder(node.name) for node in original.find_nodes(op="placeholder")}
        computing = {node: None for node in original.nodes if node.op.startswith("call_") and is_fresh(node)}
        self.zeros = {
            node: trained[0]
            for node in computing
            if any(own.requires_grad for own in examples(node)) and (trained := list(_trained(node).values()))
        }
        self._zeros = {node: self.graph.placeholder(f"zero_of_{node.name}") for node in self.zeros}
        returned = original.find_nodes(op="output")[0].args[0]
        self.output_count, self._read, self._fresh = len(returned), list[fx.Node](), dict[fx.Node, int]()
        for node in original.nodes:
            if node.op not in ("placeholder", "output"):
                self._add(node, computes=node in computing)
        self.graph.output((*fx.map_arg(returned, self._copies.__getitem__), *self._read))

    def _add(self, node: fx.Node, *, computes: bool) -> None:
        given = {operand: self._copies[operand] for operand in node.all_input_nodes}
        if computes:
            floats = (own for own in given if own.op != "placeholder" and float_example(own) is not None)
            self.operands[node] = {operand: self._position_of(operand) for operand in floats}
        for operand, like in _trained(node).items() if node in self._zeros else ():
            zero = self.graph.call_method("to", (self._zeros[node], like.device, like.dtype))
            given[operand] = self.graph.call_function(operator.add, (given[operand], zero))
        self._copies[node] = self.graph.node_copy(node, given.__getitem__)
        self._copies[node].meta = {}  # the compiler's stand-ins belong to a compilation that is over
        if not computes:
            self._fresh.clear()  # it may have written to any of them
        if node.op.startswith("call_") and float_example(node) is not None:
            self.results[node] = self._position_of(node)

    def _position_of(self, node: fx.Node) -> int:
        if node not in self._fresh:
            detached, dtype = self.graph.call_method("detach", (self._copies[node],)), examples(node)[0].dtype
            self._fresh[node] = self.output_count + len(self._read)
            self._read.append(self.graph.call_method("to", (detached, wide(dtype)), {"copy": True}))
        return self._fresh[node]


def _trained(node: fx.Node) -> dict[fx.Node, Tensor]:
    found = ((operand, float_example(operand)) for operand in node.all_input_nodes)
    return {operand: like for operand, like in found if like is not None and like.requires_grad}


def _copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    copy = value.detach().requires_grad_(value.requires_grad)
    return copy.clone()  # which is no leaf, so that the graph may write to it


@contextmanager
def _as_without_opscope() -> Iterator[None]:
    """A compiler may draw random numbers, and has given its warnings once already."""
    state = random.getstate()
    try:
        with private.without_modes(), private.untapped(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        random.setstate(state)
