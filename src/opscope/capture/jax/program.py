"""Flattens a jaxpr, with its callees, branches and loops, into numbered nodes: one for each output of each op."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from opscope.capture.arrays.values import is_float, summarize
from opscope.capture.jax import equations, primitives, private, shards
from opscope.capture.jax.nnx_names import with_paths
from opscope.capture.jax.op_location import Tracebacks, Where, is_library_function

# Their rules for differentiation are spent by the time that they run, so only the callee matters.
CALLEES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class CannotEnter(Exception):
    """Completes the sentence "it was not entered, because"."""


class Constant(NamedTuple):
    value: Any
    is_finite: bool
    means_undefined: bool  # a NaN that a function of JAX's gives for arguments outside its domain


Source = int | Constant  # a node's position, or a literal


@dataclass(eq=False, slots=True)
class Op:
    """`evaluate` is None at the edge of a block: the loop, the branch or the call supplies the value."""

    primitive: str
    where: Where
    block: "Block"
    inputs: list[Source]
    outputs: range
    evaluate: Callable[..., Sequence[Any]] | None = None
    equation: Any = None
    runs_once: bool = False
    hides_code: bool = False  # it runs code of the program's that is not followed


@dataclass(eq=False, slots=True)
class Block:
    """Ops that run together: the function itself, the body of a loop, or a branch."""

    parent: "Block | None"
    loop: Any = None  # the equation, if it is the body of one
    shard_map: Any = None  # the equation, if it is the body of one
    guards: list[int] = field(default_factory=list)  # the nodes that decide whether it runs
    items: list["Op | Loop | Branches | Sharded"] = field(default_factory=list)
    results: list[int] = field(default_factory=list)

    @property
    def children(self) -> Iterator["Block"]:
        for item in self.items:
            yield from () if isinstance(item, Op) else item.blocks

    @property
    def sharded(self) -> "Block | None":
        """The body of the `shard_map` that it is in."""
        return next((block for block in self.and_ancestors() if block.shard_map), None)

    def and_descendants(self) -> Iterator["Block"]:
        yield self
        for child in self.children:
            yield from child.and_descendants()

    def and_ancestors(self) -> Iterator["Block"]:
        yield self
        yield from self.parent.and_ancestors() if self.parent else ()


class Loop(NamedTuple):
    """A `scan`, or a `while` whose first carry says whether to go on. The body returns the carries, then any rows."""

    equation: Any
    carries: list[Op]
    slices: list[Op]
    body: Block
    results: list[Op]

    @property
    def blocks(self) -> list[Block]:
        return [self.body]


class Sharded(NamedTuple):
    """A `shard_map`. Its body runs on each device, on the `slices` of its operands."""

    equation: Any
    slices: list[Op]
    body: Block
    results: list[Op]

    @property
    def blocks(self) -> list[Block]:
        return [self.body]


class Branches(NamedTuple):
    equation: Any
    selector: int
    blocks: list[Block]
    results: list[Op]


class Program:
    """`inputs` are the nodes of the arguments, and then those of the `constants` that the function closes over."""

    def __init__(self, closed: Any, tracebacks: Tracebacks) -> None:
        self.ops: list[Op] = []
        self.makers: list[Op] = []  # by position, as is `avals`
        self.avals: list[Any] = []
        self.constants: list[Any] = []
        self.weights: list[tuple[int, Where]] = []  # what is differentiated, which is marked only for the checks
        self.argument_names = with_paths(private.argument_names(closed))
        self.body = Block(None)
        self._tracebacks = tracebacks
        self._constant_nodes: dict[int, int] = {}
        if closed.is_high:
            raise CannotEnter("it uses types of its own")
        arguments = [self._edge("argument", Where(), self.body, [], aval).outputs[0] for aval in closed.in_avals]
        self.inputs = arguments[:]
        self.body.results = self._nodes(self._inline(closed, arguments, Where(), self.body), Where(), self.body)

    def dtype(self, position: int) -> str | None:
        return str(self.avals[position].dtype) if isinstance(self.avals[position], jax.core.ShapedArray) else None

    def shape(self, position: int) -> tuple[int, ...] | None:
        """Inside a `shard_map`, that of the values of all devices together."""
        if self.dtype(position) is None:
            return None
        sharded, shape = self.makers[position].block.sharded, tuple(self.avals[position].shape)
        return (sharded.shard_map.params["mesh"].size, *shape) if sharded else shape

    def holds_floats(self, position: int) -> bool:
        return is_float(self.dtype(position))

    def _add(self, primitive: str, where: Where, block: Block, inputs: Sequence[Source], avals: Sequence[Any]) -> Op:
        if any(map(primitives.is_mutable, avals)):
            raise CannotEnter("it uses mutable arrays")
        avals, first = avals or [None], len(self.avals)
        op = Op(primitive, where, block, list(inputs), range(first, first + len(avals)))
        self.ops.append(op)
        self.avals += avals
        self.makers += [op] * len(avals)
        return op

    def _edge(self, name: str, where: Where, block: Block, inputs: Sequence[Source], aval: Any) -> Op:
        return self._add(name, where._replace(function=None), block, inputs, [aval])

    def _step(self, op: Op, evaluate: Callable[..., Sequence[Any]]) -> list[Source]:
        op.evaluate = evaluate
        op.block.items.append(op)
        return list(op.outputs)

    def _nodes(self, sources: Sequence[Source], where: Where, block: Block) -> list[int]:
        """Literals get nodes of their own."""
        positions = []
        for source in sources:
            if isinstance(source, Constant):
                op = self._add("full", where, block, [source], [jax.typeof(source.value)])
                self._step(op, lambda value: [jax.numpy.asarray(value)])
                source = op.outputs[0]
            positions.append(source)
        return positions

    def _constant(self, value: Any) -> int:
        if id(value) not in self._constant_nodes:
            position = self._edge("constant", Where(), self.body, [], jax.typeof(value)).outputs[0]
            self._constant_nodes[id(value)] = position
            self.constants.append(value)
            self.inputs.append(position)
        return self._constant_nodes[id(value)]

    def _inline(self, callee: Any, arguments: Sequence[Source], outer: Where, block: Block) -> list[Source]:
        jaxpr = private.opened(callee)
        constants = map(self._constant, getattr(callee, "consts", ()))
        bound: dict[Any, Source] = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any, where: Where) -> Source:
            return _literal(atom.val, where) if isinstance(atom, Literal) else bound[atom]

        for equation in jaxpr.eqns:
            source = equation.source_info
            where = outer.at(self._tracebacks.frames(source.traceback)).named(source.name_stack)
            results = self._equation(equation, [read(atom, where) for atom in equation.invars], where, block)
            bound.update(zip(equation.outvars, results, strict=False))
        return [read(atom, outer) for atom in jaxpr.outvars]

    def _equation(self, equation: Any, inputs: list[Source], where: Where, block: Block) -> list[Source]:
        name, params = equation.primitive.name, equation.params
        if name in CALLEES:
            return self._call(equation, inputs, where, block)
        if name == "scan":
            return self._scan(equation, inputs, where, block)
        if name == "while":
            return self._while(equation, inputs, where, block)
        if name == "cond" and "branches_platforms" not in params:
            return self._cond(equation, inputs, where, block)
        if name == "shard_map" and shards.can_enter(equation) and not primitives.calls_back(equation):
            return self._shard_map(equation, inputs, where, block)
        if where.weight is not None:
            self.weights += [(at, where) for at in inputs if isinstance(at, int) and not where.is_differentiated]
            return inputs
        if name == "convert_element_type" and params["new_dtype"] == equation.invars[0].aval.dtype:
            name = "copy"  # it only settles whether the type is weak
        op = self._add("grad" if where.is_loss else name, where, block, inputs, [v.aval for v in equation.outvars])
        if where.is_loss:
            return self._step(op, lambda loss: [loss])
        op.equation, op.runs_once = equation, primitives.runs_once(equation)
        op.hides_code = not where.is_in_library and not where.function and primitives.hides_code(equation)
        return self._step(op, functools.partial(shards.UNCHECKED.get(name, equations.bind), equation))

    def _call(self, equation: Any, inputs: list[Source], where: Where, block: Block) -> list[Source]:
        params = equation.params
        callee = params[CALLEES[equation.primitive.name]]
        if params.get("differentiated") and params["prevent_cse"]:
            inputs = self._behind_barrier(inputs, params["prevent_cse"], where, block)
        if equation.primitive.name != "jit":
            return self._inline(callee, inputs, where, block)
        inner = where
        if is_library_function(callee) and not where.is_in_library:
            inner = where._replace(is_in_library=True, function=where.function or params["name"].strip("_"))
        results = self._inline(callee, self._sharded(inputs, params["in_shardings"], where, block), inner, block)
        return self._sharded(results, params["out_shardings"], where, block)

    def _behind_barrier(self, inputs: list[Source], which: Any, where: Where, block: Block) -> list[Source]:
        """As JAX does, or the compiler would keep what `remat` is there to compute again."""
        chosen = {
            at: source
            for at, source in enumerate(inputs)
            if isinstance(source, int) and (which is True or which[at]) and self.holds_floats(source)
        }
        if not chosen:
            return inputs
        avals = [self.avals[source] for source in chosen.values()]
        op = self._add("optimization_barrier", where, block, list(chosen.values()), avals)
        behind = dict(zip(chosen, self._step(op, lambda *values: jax.lax.optimization_barrier(values)), strict=True))
        return [behind.get(at, source) for at, source in enumerate(inputs)]

    def _sharded(self, sources: list[Source], shardings: Sequence[Any], where: Where, block: Block) -> list[Source]:
        """What a nested `jit` asks for at its boundary."""
        for at, (source, sharding) in enumerate(zip(sources, shardings, strict=True)):
            is_automatic = isinstance(sharding, jax.NamedSharding) and not sharding.mesh.explicit_axes
            if is_automatic and isinstance(source, int):
                op = self._add("sharding_constraint", where, block, [source], [self.avals[source]])
                (sources[at],) = self._step(op, functools.partial(equations.constrained, sharding))
        return sources

    def _scan(self, equation: Any, inputs: list[Source], where: Where, block: Block) -> list[Source]:
        jaxpr, (start, carried) = equation.params["jaxpr"], private.scan_counts(equation.params)
        end = start + carried
        sources, body = self._nodes(inputs[start:], where, block), Block(block, loop=equation)
        edges = [
            self._edge("carry" if at < end else "xs", where, body, [source], jaxpr.in_avals[at])
            for at, source in enumerate(sources, start)
        ]
        results = self._inline(jaxpr, [*inputs[:start], *(edge.outputs[0] for edge in edges)], where, body)
        avals = [variable.aval for variable in equation.outvars]
        return self._loop(equation, edges[: end - start], edges[end - start :], body, results, avals, where)

    def _while(self, equation: Any, inputs: list[Source], where: Where, block: Block) -> list[Source]:
        test, step = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        middle = equation.params["cond_nconsts"]
        start = middle + equation.params["body_nconsts"]
        first = [*self._inline(test, inputs[:middle] + inputs[start:], where, block), *inputs[start:]]
        sources, body = self._nodes(first, where, block), Block(block, loop=equation)
        avals = [*test.out_avals, *step.out_avals]
        carries = [self._edge("carry", where, body, [at], aval) for at, aval in zip(sources, avals, strict=True)]
        goes_on, *before = [carry.outputs[0] for carry in carries]
        body.guards.append(goes_on)
        after = self._inline(step, [*inputs[middle:start], *before], where, body)
        if avals[0].shape:  # under vmap every lane runs until the last has finished
            for at, (old, new) in enumerate(zip(before, after, strict=True)):
                op = self._edge("finished", where, body, [goes_on, old, new], avals[1 + at])
                (after[at],) = self._step(op, _unless_finished)
        results = [*self._inline(test, inputs[:middle] + after, where, body), *after]
        return self._loop(equation, carries, [], body, results, avals, where)[1:]

    def _loop(
        self,
        equation: Any,
        carries: list[Op],
        slices: list[Op],
        body: Block,
        results: list[Source],
        avals: list[Any],
        where: Where,
    ) -> list[Source]:
        assert body.parent is not None
        body.results = self._nodes(results, where, body)
        name, ends = equation.primitive.name, []
        for at, (result, aval) in enumerate(zip(body.results, avals, strict=True)):
            if at < len(carries):
                carries[at].inputs.append(result)
            ends.append(
                self._edge(name, where, body.parent, carries[at].inputs if at < len(carries) else [result], aval)
            )
        body.parent.items.append(Loop(equation, carries, slices, body, ends))
        return [end.outputs[0] for end in ends]

    def _shard_map(self, equation: Any, inputs: list[Source], where: Where, block: Block) -> list[Source]:
        jaxpr, body = equation.params["jaxpr"], Block(block, shard_map=equation)
        given = zip(self._nodes(inputs, where, block), jaxpr.invars, strict=True)
        slices = [self._edge("shard", where, body, [source], variable.aval) for source, variable in given]
        body.results = self._nodes(self._inline(jaxpr, [edge.outputs[0] for edge in slices], where, body), where, body)
        returned = zip(body.results, equation.outvars, strict=True)
        ends = [self._edge("unshard", where, block, [result], variable.aval) for result, variable in returned]
        block.items.append(Sharded(equation, slices, body, ends))
        return [end.outputs[0] for end in ends]

    def _cond(self, equation: Any, inputs: list[Source], where: Where, block: Block) -> list[Source]:
        (selector,), blocks = self._nodes(inputs[:1], where, block), []
        for callee in equation.params["branches"]:
            blocks.append(branch := Block(block, guards=[selector]))
            branch.results = self._nodes(self._inline(callee, inputs[1:], where, branch), where, branch)
        ends = [
            self._edge("cond", where, block, [*(branch.results[at] for branch in blocks), selector], variable.aval)
            for at, variable in enumerate(equation.outvars)
        ]
        block.items.append(Branches(equation, selector, blocks, ends))
        return [end.outputs[0] for end in ends]


def _literal(value: Any, where: Where) -> Constant:
    summary = summarize(np.asarray(value))
    if not summary.bad:
        return Constant(value, True, False)
    is_density = any(frame.file.path.startswith(private.DENSITIES) for frame in where.frames)
    return Constant(value, False, is_density or bool(summary.nan and primitives.fills_in_for_undefined(where.function)))


def _unless_finished(goes_on: Any, old: Any, new: Any) -> list[Any]:
    lanes = jax.lax.broadcast_in_dim(goes_on, np.shape(old), range(np.ndim(goes_on)))
    return [jax.lax.select(lanes, jax.numpy.broadcast_to(new, np.shape(old)), old)]
