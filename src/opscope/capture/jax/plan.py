"""What is worked out once for a jitted function: its nodes, their roles and probes, and its executables."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from opscope.capture.arrays.values import Array, is_number
from opscope.capture.failures import pass_on_signal
from opscope.capture.jax import private, spanning
from opscope.capture.jax.figures import Figures
from opscope.capture.jax.host_ops import on_host
from opscope.capture.jax.instrument import Instrumenter, Tapped, Taps
from opscope.capture.jax.joint import Gathered
from opscope.capture.jax.op_location import Tracebacks
from opscope.capture.jax.probes import Probes
from opscope.capture.jax.program import Block, Branches, Loop, Op, Program, Sharded
from opscope.capture.jax.roles import Roles
from opscope.capture.jax.shards import Evaluate, Shards, shards_of


class Ran(NamedTuple):
    """One real call. `tapped` has the values that came out, in the order in which each block gave them.

    The probes do not vouch for the results that are `unsure`. `joint` is set if several processes made the call.
    """

    results: Sequence[Any]
    probes: Probes
    vector: Array
    tapped: list[Tapped]
    joint: Gathered | None = None
    unsure: frozenset[int] = frozenset()
    squares: float | None = None  # of the gradients, summed

    def whole(self, value: Any) -> Any:
        """An argument or a result, with the parts of other processes if those were gathered."""
        return self.joint.whole(value) if self.joint else value


class Executable(Protocol):
    def __call__(self, arguments: Sequence[Any], meanwhile: Callable[[Sequence[Any]], object] = ..., /) -> Ran:
        """`meanwhile` is given the results before the call is waited for."""


class CompiledBody(NamedTuple):
    """One iteration of a loop. `run` takes the values at `inputs`, and gives the results and the probes."""

    inputs: list[int]
    run: Callable[[list[Any]], tuple[list[Any], Array]]


class Plan:
    def __init__(
        self, params: private.Params, tracebacks: Tracebacks, *, is_transposed: bool, primal_count: int | None
    ) -> None:
        self.program = program = Program(params["jaxpr"], tracebacks)
        self.roles = Roles(program, is_transposed=is_transposed, primal_count=primal_count)
        self.figures = Figures(program, self.roles)
        self.probes = Probes(program, self.roles, self.figures.scalars, cover_results=jax.process_count() > 1)
        once = [op for op in program.ops if op.runs_once and op in self.roles.live]
        self.has_effects = bool(once)
        self.kept = frozenset(at for op in once for at in op.outputs if program.dtype(at))  # for a replay
        self.can_repeat = not any(op.runs_once and program.dtype(op.outputs[0]) for op in program.ops)
        self._params = params
        # Worked out only for the blocks that a replay comes to.
        self.ops_within = functools.cache(self._ops_within)
        self.last_uses = functools.cache(self._last_uses)
        self.compiled_body = functools.cache(self._compiled_body)
        self.evaluator = functools.cache(self._evaluator)
        self.shards: Callable[[Block], Shards] = functools.cache(lambda block: shards_of(block.shard_map))
        self.executable = functools.cache(self._executable)

    @functools.cached_property
    def guard_probes(self) -> Probes:
        return Probes(self.program, self.roles, self.figures.scalars, only_for_harm=True)

    def op_runs(self, vector: Array) -> int:
        return sum(len(block.items) * self.probes.runs_of(block, vector) for block in self.probes.spans)

    def can_hand_out(self, position: int) -> bool:
        dtype = self.program.dtype(position)
        return is_number(dtype) or (dtype or "").startswith("key")

    def iteration(self, position: int, runs_before: Sequence[int]) -> int | None:
        """The number of an iteration of the innermost loop around a node, as a replay would give it."""
        loop = next((block.loop for block in self.program.makers[position].block.and_ancestors() if block.loop), None)
        if loop is None:
            return None
        return loop.params["length"] - 1 - runs_before[-1] if loop.params.get("reverse") else runs_before[-1]

    def _executable(self, probes: Probes, taps: Taps, is_repeat: bool) -> Executable:
        received: list[Tapped] = []
        instrumenter = Instrumenter(self.program, probes, taps, received.append, is_repeat=is_repeat)
        gradients = [] if probes.only_for_harm and self.figures.inside else self.figures.gradients
        with jax.core.eval_context():
            jaxpr = instrumenter.whole(self._params["jaxpr"], gradients)
        execute = private.executable(private.with_more_results(self._params, jaxpr))
        count, returned = len(self.program.body.results), instrumenter.returned
        is_alone = jax.process_count() == 1

        def run(arguments: Sequence[Any], meanwhile: Callable[[Sequence[Any]], object] = _nothing) -> Ran:
            outputs = execute(*arguments)
            results, bits, at_top = outputs[:count], outputs[-1], []
            joint = None if is_alone or bits.is_fully_addressable else Gathered({})
            meanwhile(results)
            if returned:
                handed_out = (spanning.gathered(own) if joint else own for own in outputs[count:-1])
                at_top.append(Tapped((), dict(zip(returned, handed_out, strict=True))))
            vector = np.asarray(bits).view(np.float32)
            if gradients:
                return Ran(results, probes, vector[:-1], at_top, joint, squares=vector.item(-1))
            return Ran(results, probes, vector, at_top, joint)

        if len(returned) == len(taps.always | taps.once):
            return run
        one_at_a_time = threading.Lock()

        def run_with_callbacks(
            arguments: Sequence[Any], meanwhile: Callable[[Sequence[Any]], object] = _nothing
        ) -> Ran:
            with one_at_a_time:
                received.clear()
                ran = run(arguments, meanwhile)
                jax.effects_barrier()
                return ran._replace(tapped=ran.tapped + _in_order(received))

        return run_with_callbacks

    def _ops_within(self, block: Block) -> list[Op]:
        blocks = set(block.and_descendants())
        return [op for op in self.program.ops if op.block in blocks]

    def _reads(self, item: Op | Loop | Branches | Sharded) -> set[int]:
        if isinstance(item, Op):
            return {source for source in item.inputs if isinstance(source, int)}
        blocks = item.blocks
        ops = [*item.results, *(op for block in blocks for op in self.ops_within(block))]
        return set().union(*map(self._reads, ops), *(block.guards + block.results for block in blocks))

    def _last_uses(self, block: Block) -> list[list[int]]:
        """For each item, the block's own values that nothing after it reads."""
        needed, spent = set(block.results), []
        for item in reversed(block.items):
            reads = self._reads(item)
            spent.append([at for at in reads - needed if self.program.makers[at].block is block])
            needed |= reads
        return spent[::-1]

    def _evaluator(self, op: Op) -> Evaluate:
        """How a replay runs an op, or an edge of a `shard_map`."""
        program, position = self.program, op.outputs[0]
        if op.primitive in ("shard", "unshard"):
            sharded = op.block if op.primitive == "shard" else program.makers[op.inputs[0]].block  # type: ignore[index]
            assert sharded.parent is not None
            item = next(item for item in sharded.parent.items if isinstance(item, Sharded) and item.body is sharded)
            if op.primitive == "shard":
                return self.shards(sharded).split(item.equation.params["in_specs"][item.slices.index(op)])
            spec = item.equation.params["out_specs"][item.results.index(op)]
            return self.shards(sharded).merge(spec, program.avals[position])
        assert op.evaluate is not None
        if op.block.sharded is None:
            return on_host(op, program) or _eagerly_or_compiled(op.evaluate)
        ranks = [program.avals[at].ndim if isinstance(at, int) else np.ndim(at.value) for at in op.inputs]
        return self.shards(op.block.sharded).each(op.evaluate, ranks)

    def _compiled_body(self, body: Block) -> CompiledBody | None:
        program, ops = self.program, self.ops_within(body)
        needs_peers = jax.process_count() > 1 and any(block.shard_map for block in body.and_descendants())
        if needs_peers or any(at in self.kept for op in ops for at in op.outputs):
            return None
        computed = {
            at for op in ops for at in op.outputs if op.block is not body or op.primitive not in ("carry", "xs")
        }
        inputs = sorted(set(body.results).union(*map(self._reads, body.items)) - computed)
        instrumenter = Instrumenter(program, self.probes, Taps(), None, is_repeat=True)

        def iterate(*given: Any) -> list[Any]:
            values = dict(zip(inputs, given, strict=True))
            vector = instrumenter.block(body, values, ())
            return [*(values[position] for position in body.results), vector]

        ranks = [program.avals[position].ndim for position in inputs]
        compiled = self.shards(body.sharded).each(iterate, ranks) if body.sharded else jax.jit(iterate)

        def run(given: list[Any]) -> tuple[list[Any], Array]:
            # The replay has not computed what nothing needs.
            pairs = zip(inputs, given, strict=True)
            *results, vector = compiled(*(_zeros(program.avals[at]) if data is None else data for at, data in pairs))
            return results, np.mean(vector, axis=0) if body.sharded else np.asarray(vector)

        return CompiledBody(inputs, run)


def _eagerly_or_compiled(evaluate: Evaluate) -> Evaluate:
    """A library's own primitive need have no eager form, or one that takes NumPy's arrays. It did compile."""
    compiled = functools.cache(lambda: jax.jit(lambda *operands: evaluate(*operands)))

    def run(*operands: Any) -> Sequence[Any]:
        try:
            return evaluate(*operands)
        except Exception as error:
            pass_on_signal(error)
            return list(compiled()(*operands))

    return run


def _in_order(received: list[Tapped]) -> list[Tapped]:
    """Callbacks arrive in any order, and inside a `shard_map` one comes from each device."""
    runs: dict[tuple[tuple[int, ...], ...], list[Tapped]] = {}
    for tapped in sorted(received, key=lambda tapped: (tapped.iterations, tapped.device or 0)):
        runs.setdefault((tapped.iterations, tuple(tapped.values)), []).append(tapped)
    return [
        first
        if first.device is None
        else Tapped(
            first.iterations, {at: np.stack([part.values[at] for part in (first, *rest)]) for at in first.values}
        )
        for first, *rest in runs.values()
    ]


def _nothing(_results: Sequence[Any]) -> None:
    pass


def _zeros(aval: Any) -> Any:
    return jax.numpy.zeros(aval.shape, aval.dtype)
