"""Traces a program again, so that it also returns its probes and hands out the values that are asked for."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opscope.capture.checking.gauges import head
from opscope.capture.jax import equations, private
from opscope.capture.jax.probes import Probes
from opscope.capture.jax.program import Block, Branches, Constant, Loop, Op, Program, Sharded
from opscope.capture.jax.sums import sum_of, sum_of_squares, sums_of

Values = dict[int, Any]  # by position
Iterations = tuple[Any, ...]  # of each loop around a block, counted in the order of running


class Tapped(NamedTuple):
    """The values of one run of one block."""

    iterations: tuple[int, ...]
    values: dict[int, Any]  # each stays on its device until NumPy is given it
    device: int | None = None  # inside a `shard_map`


class Taps(NamedTuple):
    """The nodes whose values are to come out: in every run of their block, or only in its first.

    Of those among them that are `cut`, the first rows are enough.
    """

    always: frozenset[int] = frozenset()
    once: frozenset[int] = frozenset()
    cut: frozenset[int] = frozenset()


class Instrumenter:
    """A call that `is_repeat` leaves out whatever must not run twice."""

    def __init__(
        self, program: Program, probes: Probes, taps: Taps, sink: Callable[[Tapped], None] | None, *, is_repeat: bool
    ) -> None:
        self._program, self._probes, self._taps, self._sink, self._is_repeat = program, probes, taps, sink, is_repeat
        self.returned = self._within(program.body, taps.always | taps.once)  # the others go to the sink

    def whole(self, closed: Any, squared: Sequence[int]) -> Any:
        """A jaxpr that returns the results of `closed`, then the `returned` values, then the bits of the probes.

        If any nodes are to be `squared`, the sum of that follows the last probe.
        """
        program = self._program

        def instrumented(*arguments: Any) -> list[Any]:
            values = dict(zip(program.inputs, [*arguments, *program.constants], strict=True))
            vector = self.block(program.body, values, ())
            if squared:
                vector = jnp.append(vector, sum_of_squares([values[position] for position in squared]))
            typed = zip(program.body.results, closed.out_avals, strict=True)  # a loop may have settled a weak type
            results = [private.with_weak_type_of(aval, values[at]) for at, aval in typed]
            handed_out = (
                head(_plain(values[at])) if at in self._taps.cut else _plain(values[at]) for at in self.returned
            )
            # As integers, or `jax_debug_nans` would raise on them.
            return [*results, *handed_out, lax.bitcast_convert_type(vector, np.int32)]

        return private.trace(instrumented, closed.in_avals)

    def block(self, block: Block, values: Values, iterations: Iterations) -> Any:
        """Adds the block's values to `values`, and returns its vector of probes."""
        inner = []
        for item in block.items:
            if isinstance(item, Op):
                self._op(item, values)
                continue
            with equations.context_of(item.equation):
                if isinstance(item, Branches):
                    results, vector = self._branches(item, values, iterations)
                elif isinstance(item, Sharded):
                    results, vector = self._sharded(item, values, iterations)
                else:
                    results, vector = self._loop(item, values, iterations)
            values.update((end.outputs[0], result) for end, result in zip(item.results, results, strict=True))
            inner.append(vector)
        if block.parent is not None and self._sink is not None:
            self._tap(block, values, iterations)
        own = [sum_of(values[position]) for position in self._probes.sums[block]]
        own += [_nan_if_any(values[op.inputs[0]]) for op in self._probes.choices[block]]  # type: ignore[index]
        bundled = [sums_of([values[position] for position in bundle]) for bundle in self._probes.bundles[block]]
        return jnp.concatenate([jnp.stack([np.float32(1), *own]), *bundled, *inner])

    def _op(self, op: Op, values: Values) -> None:
        if op.evaluate is not None and not (self._is_repeat and op.runs_once):
            operands = [source.value if isinstance(source, Constant) else values[source] for source in op.inputs]
            values.update(zip(op.outputs, op.evaluate(*operands), strict=False))

    def _loop(self, loop: Loop, values: Values, iterations: Iterations) -> tuple[list[Any], Any]:
        count, params = len(loop.carries), loop.equation.params

        def step(state: tuple[Any, Any, list[Any]], rows: Sequence[Any] = ()) -> tuple[Any, list[Any]]:
            number, total, carries = state
            edges = zip([*loop.carries, *loop.slices], [*carries, *rows], strict=True)
            inner = values | {edge.outputs[0]: value for edge, value in edges}
            vector = self.block(loop.body, inner, (*iterations, number))
            results = [inner[position] for position in loop.body.results]
            return (number + 1, total + vector, results[:count]), results[count:]

        first, rows = ([values[edge.inputs[0]] for edge in edges] for edges in (loop.carries, loop.slices))  # type: ignore[index]
        start = np.int32(0), self._zeros(loop.body), first
        if loop.equation.primitive.name == "while":
            _, total, last = lax.while_loop(lambda state: jnp.any(state[2][0]), lambda state: step(state)[0], start)
            return last, total
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        (_, total, last), stacked = lax.scan(step, start, rows, **options)
        return [*last, *stacked], total

    def _branches(self, branches: Branches, values: Values, iterations: Iterations) -> tuple[list[Any], Any]:
        def take(taken: Block) -> tuple[list[Any], Any]:
            inner = dict(values)
            vectors = [
                self.block(block, inner, iterations) if block is taken else self._zeros(block)
                for block in branches.blocks
            ]
            return [inner[position] for position in taken.results], jnp.concatenate(vectors)

        results, vector = lax.switch(values[branches.selector], [functools.partial(take, b) for b in branches.blocks])
        return results, vector

    def _sharded(self, sharded: Sharded, values: Values, iterations: Iterations) -> tuple[list[Any], Any]:
        params = sharded.equation.params

        def on_device(numbers: Iterations, slices: Sequence[Any]) -> tuple[tuple[Any, ...], Any]:
            inner = values | {edge.outputs[0]: value for edge, value in zip(sharded.slices, slices, strict=True)}
            vector = self.block(sharded.body, inner, numbers)
            results = tuple(inner[position] for position in sharded.body.results)
            return results, lax.pmean(vector, params["mesh"].axis_names)

        whole = jax.sharding.PartitionSpec()
        specs = {"in_specs": (whole, params["in_specs"]), "out_specs": (params["out_specs"], whole)}
        mapped = jax.shard_map(on_device, mesh=params["mesh"], check_vma=False, **specs)
        results, vector = mapped(iterations, tuple(values[edge.inputs[0]] for edge in sharded.slices))  # type: ignore[index]
        return list(results), vector

    def _tap(self, block: Block, values: Values, iterations: Iterations) -> None:
        """By a callback, since a `while` has no room for the values of each iteration."""
        sink = self._sink
        assert sink is not None

        def send(positions: list[int]) -> None:
            def receive(numbers: Sequence[Any], arrays: Sequence[Any], device: Any) -> None:
                received = dict(zip(positions, map(np.array, arrays), strict=True))
                sink(Tapped(tuple(map(int, numbers)), received, None if device is None else int(device)))

            if positions:
                device = block.sharded and lax.axis_index(block.sharded.shard_map.params["mesh"].axis_names)
                jax.debug.callback(receive, iterations, [_plain(values[position]) for position in positions], device)

        always, once = self._within(block, self._taps.always), self._within(block, self._taps.once)
        if once and all(outer.loop or outer.shard_map or outer.parent is None for outer in block.and_ancestors()):
            lax.cond(sum(iterations, np.int32(0)) == 0, lambda: send(sorted(always + once)), lambda: send(always))
        else:  # the first run of a branch can come in any iteration
            send(sorted(always + once))

    def _within(self, block: Block, positions: Collection[int]) -> list[int]:
        return sorted(position for position in positions if self._program.makers[position].block is block)

    def _zeros(self, block: Block) -> Any:
        span = self._probes.spans[block]
        return jnp.zeros(span.stop - span.start, np.float32)


def _nan_if_any(value: Any) -> Any:
    return lax.select(jnp.any(jnp.isnan(value)), np.float32("nan"), np.float32(0))


def _plain(value: Any) -> Any:
    return jax.random.key_data(value) if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) else value
