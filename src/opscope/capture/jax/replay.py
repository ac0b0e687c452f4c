"""Runs a call again op by op, on the arguments that it had, to follow its non-finite elements."""

import functools
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opscope.capture.allowance import allowance
from opscope.capture.arrays.calls import Call, Graph
from opscope.capture.arrays.forward_runs import ForwardRuns
from opscope.capture.arrays.triage import pattern_of
from opscope.capture.arrays.values import Array, is_number, summarize
from opscope.capture.jax import invocations, primitives, wide
from opscope.capture.jax.context import Context
from opscope.capture.jax.plan import Plan
from opscope.capture.jax.program import Block, Branches, Constant, Loop, Op, Sharded, Source
from opscope.capture.jax.shards import Evaluate
from opscope.capture.jax.value_records import to_host
from opscope.capture.rules.discards import Discard
from opscope.capture.rules.follower import doubt_births
from opscope.capture.rules.invocations import Invocation, Unrepeatable
from opscope.capture.rules.runs import Event, Operand, OpRun, Result, Taint, Traits
from opscope.recording.summary import UNMEASURED

# Past this many ops, an iteration of a loop runs compiled, and is followed only if its like has not been yet.
_OPS_FOLLOWED_IN_FULL = 2000
_REPEATS_FOLLOWED = 2
_OPS_FOR_NEW_STALLS = 50_000
_PASS_THROUGH = ("copy", "optimization_barrier", "sharding_constraint", "pvary", "name")


@dataclass(eq=False, slots=True)
class Value:
    data: Any
    array: Array | None
    taint: Taint | None = None
    seq: int | None = None
    means_undefined: bool = False


class BadLoss(NamedTuple):
    op: Op
    taint: Taint
    size: int
    event: Event


class Replay:
    """`vector` has the real call's probes. `kept` has real values to use in place of its own, run by run."""

    def __init__(
        self, context: Context, plan: Plan, graph: Graph, call: Call, vector: Array, kept: dict[int, deque[Array]]
    ) -> None:
        self.finite = list(call.finite)
        self.strays: set[int] = set()  # nodes at which it made a non-finite value that the real call did not have
        self.losses: dict[Hashable, BadLoss] = {}
        self.discarded_losses: set[Op] = set()  # in passes that have ended
        self.choices: set[Op] = set()  # those that met a NaN
        self.passes = 1  # of the training loop, that have begun
        self._context, self._plan, self._nodes, self._call = context, plan, graph.nodes, call
        self._vector, self._kept = vector, kept
        self._values: dict[int, Value] = {}
        self._iteration: int | None = None
        self._op_count = 0
        self._forward_runs = ForwardRuns()
        self._has_trained_in_pass = False
        self._followed: Counter[Hashable] = Counter()
        self._outcomes: dict[Hashable, tuple[list[Taint | None], Discard | None]] = {}

    def run(self, inputs: Sequence[Any], taints: Sequence[Taint | None]) -> list[Value]:
        program = self._plan.program
        for position, data, taint in zip(program.inputs, inputs, taints, strict=True):
            array = to_host(data)
            is_placed = array is None or isinstance(data, jax.Array)  # else NumPy's dtype may be wider than JAX's
            self._pass_on(position, Value(data if is_placed else array, array, taint))
        return self._block(program.body)

    def _block(self, block: Block) -> list[Value]:
        for item, spent in zip(block.items, self._plan.last_uses(block), strict=True):
            if isinstance(item, Branches):
                self._branches(item)
            elif isinstance(item, Loop):
                self._loop(item)
            elif isinstance(item, Sharded):
                self._sharded(item)
            elif item in self._plan.roles.live:
                self._op(item)
            for position in spent:
                self._values.pop(position, None)
        return [self._read(position) for position in block.results]

    def _read(self, source: Source) -> Value:
        if isinstance(source, Constant):
            return Value(source.value, to_host(source.value), means_undefined=source.means_undefined)
        return self._values.get(source) or Value(None, None)  # which nothing that is needed reads

    def _op(self, op: Op) -> None:
        given, traits = [self._read(source) for source in op.inputs], primitives.traits_of(op.primitive)
        self._op_count += 1
        if op.runs_once:
            return self._give(op, given, self._real_or(op, [None] * len(op.outputs)), traits, None)
        if op.primitive in _PASS_THROUGH and all(isinstance(source, int) for source in op.inputs):
            for position, value in zip(op.outputs, given, strict=True):
                self._pass_on(position, value)
            return
        evaluate = self._plan.evaluator(op)
        traits = primitives.as_factor(traits) if op in self._plan.roles.factors else traits
        outputs = self._real_or(op, evaluate(*(value.data for value in given)))
        if any(value.means_undefined for value in given):
            if len(given) == 1 and primitives.moves_only(op.primitive):
                return self._pass_on(op.outputs[0], Value(outputs[0], to_host(outputs[0]), means_undefined=True))
            if traits.masks:
                # The function made this NaN itself, unless it only answers one that it was given.
                given = [_as_finite(value) if value.means_undefined else value for value in given]
                is_answer = any(value.taint and value.taint.parts for value in given)
                traits = Traits(traits.type) if is_answer and summarize(np.asarray(outputs[0])).bad else traits
        if traits.chooses or traits.picks:
            if not self._plan.probes.met_nan(op, self._vector):
                traits = traits._replace(chooses=False, picks=False)
            elif given[0].array is not None and summarize(given[0].array).nan:
                self.choices.add(op)
        if op.primitive == "select_n" and self._is_one_answer(op.inputs[0]) and given[0].array is not None:
            given[0] = replace(given[0], array=np.asarray(given[0].array.flat[0]))
        scaling, program = self._context.scaling, self._plan.program
        if scaling.is_undecided and self._plan.roles.is_gradient(op) and program.holds_floats(op.outputs[0]):
            scaling.gradient_op_ran(traits.type.kind, program.shape(op.outputs[0]), lambda: to_host(outputs[0]))
        if self._forward_runs.wants(site := self._nodes[op.outputs[0]].site, traits, self._iteration):
            self._forward_runs.add(site, (own.array for own in given), functools.partial(_as_forward, op, given))
        self._give(op, given, outputs, traits, evaluate)
        if op in self._plan.roles.losses:
            scaling.gradient_began()
            if not op.where.is_allowed:
                self._note_loss(op)

    def _is_one_answer(self, condition: Source) -> bool:
        """`where` broadcasts its condition first, which hides that it chooses between whole arrays."""
        program = self._plan.program
        if not isinstance(condition, int) or (op := program.makers[condition]).primitive != "broadcast_in_dim":
            return False
        return (
            isinstance(op.inputs[0], int) and program.shape(op.inputs[0]) == () and 0 not in op.equation.params["shape"]
        )

    def _real_or(self, op: Op, outputs: Sequence[Any]) -> list[Any]:
        pairs = zip(op.outputs, outputs, strict=False)
        return [self._kept[position].popleft() if self._kept.get(position) else own for position, own in pairs]

    def _note_loss(self, op: Op) -> None:
        loss = self._values[op.outputs[0]]
        if loss.taint and loss.taint.parts and loss.array is not None:
            flow = loss.taint.flows[0]
            self.losses.setdefault(
                (op, flow.source.key),
                BadLoss(op, loss.taint, self._plan.program.avals[op.outputs[0]].size, (flow.seq, flow.site)),
            )

    def _give(
        self, op: Op, given: Sequence[Value], outputs: Sequence[Any], traits: Traits, evaluate: Evaluate | None
    ) -> None:
        results = [self._result(at, to_host(data)) for at, data in zip(op.outputs, outputs, strict=False)]
        taints: Sequence[Taint | None] = [None] * len(results)
        if any(value.taint for value in given) or any(result.summary.bad for result in results):
            names = (primitives.operand_name(op.primitive, at, len(given)) for at in range(len(given)))
            operands = [Operand(name, v.array, v.taint, v.seq) for name, v in zip(names, given, strict=True)]
            if op.block.sharded and traits.is_pointwise and results[0].array is not None:
                _line_up(operands, results[0].array.ndim)
            settings = primitives.settings_of(op.equation) if op.equation else ()
            operands += [Operand(name, np.asarray(setting), None, None) for name, setting in settings]
            rerun = evaluate and functools.partial(_rerun, op, evaluate, given)
            event = self._call.seq + op.outputs[0], self._nodes[op.outputs[0]].site
            run = OpRun(traits, event, operands, results, rerun, self._iteration)
            run.invocation = functools.partial(_invocation, op, given)
            run.forward = functools.partial(self._forward_runs.behind, event[1])
            with allowance.extended(op.where.is_allowed):
                taints = self._context.follower.follow(run)
            self._doubt(op, taints)
        for position, data, result, taint in zip(op.outputs, outputs, results, taints, strict=False):
            self._values[position] = Value(data, result.array, taint, result.seq)

    def _doubt(self, op: Op, taints: Sequence[Taint | None]) -> None:
        if op.hides_code:
            doubt_births(taints, f"it arose inside {op.primitive}, which opscope cannot enter")
        for position, taint in zip(op.outputs, taints, strict=False):
            if taint and self._call.finite[position] and any(flow.birth is flow for flow in taint.flows):
                self.strays.add(position)
                doubt_births(
                    [taint], "a replay op by op, which rounds differently, went wrong where the real call did not"
                )

    def _result(self, position: int, array: Array | None) -> Result:
        summary = UNMEASURED if array is None else summarize(array)
        if array is not None and not (summary.bad and self._call.finite[position]):
            self._call.measure(position, array, summary, self._iteration)
            self.finite[position] = not summary.bad and self.finite[position] is not False
        return Result(array, self._call.seq + position, self._nodes[position].site, summary)

    def _pass_on(self, position: int, value: Value) -> None:
        """The same value under another node. Its history need not say so."""
        seq = self._result(position, value.array).seq
        self._values[position] = Value(value.data, value.array, value.taint, seq, value.means_undefined)

    def _branches(self, branches: Branches) -> None:
        if (selector := self._read(branches.selector).array) is not None:
            taken = branches.blocks[min(max(int(_same_on_all(selector)), 0), len(branches.blocks) - 1)]
            for end, value in zip(branches.results, self._block(taken), strict=True):
                self._pass_on(end.outputs[0], value)

    def _sharded(self, sharded: Sharded) -> None:
        live = self._plan.roles.live
        for edge in filter(live.__contains__, sharded.slices):
            self._move(edge, [self._read(edge.inputs[0])], self._plan.evaluator(edge))
        for end, value in zip(sharded.results, self._block(sharded.body), strict=True):
            if end in live:
                self._move(end, [value], self._plan.evaluator(end))

    def _loop(self, loop: Loop) -> None:
        if self._plan.roles.live.isdisjoint([*loop.results, *self._plan.ops_within(loop.body)]):
            return
        count, outer = len(loop.carries), self._iteration
        carries, columns = ([self._read(edge.inputs[0]) for edge in edges] for edges in (loop.carries, loop.slices))
        rows: dict[int, list[Value]] = {}
        for number in _iterations(loop, self._plan.probes.runs_of(loop.body, self._vector)):
            if loop.equation.primitive.name == "while" and not _goes_on(loop, carries[0]):
                break
            self._iteration = number
            if self._holds_training(loop.body):
                self._end_passes(int(self._has_trained_in_pass))
                self._has_trained_in_pass = loop.body is self._plan.roles.training_loop
            for edge, value in zip(loop.carries, carries, strict=True):
                self._pass_on(edge.outputs[0], value)
            for edge, column in zip(loop.slices, columns, strict=True):
                if column.data is not None:
                    self._move(
                        edge, [column], functools.partial(_row, number, self._plan.program.avals[edge.outputs[0]].ndim)
                    )
            results = self._iterate(loop)
            carries, rows[number] = results[:count], results[count:]
        self._iteration = outer
        for end, value in zip(loop.results, carries, strict=False):
            self._pass_on(end.outputs[0], value)
        for at, end in enumerate(loop.results[count:]):
            if end in self._plan.roles.live:
                stack = functools.partial(
                    _stacked, self._plan.program.avals[end.outputs[0]], loop.body.sharded is not None
                )
                self._move(end, [rows[number][at] for number in sorted(rows)], stack)

    def _move(self, edge: Op, given: list[Value], evaluate: Evaluate) -> None:
        """Take a row, or stack the rows. Most rows of a spoiled array are sound, and those need no following."""
        (data,) = outputs = evaluate(*(value.data for value in given))
        array = to_host(data)
        if array is not None and summarize(array).bad:
            self._give(edge, given, outputs, primitives.traits_of(edge.primitive), evaluate)
        else:
            self._pass_on(edge.outputs[0], Value(data, array))

    def _iterate(self, loop: Loop) -> list[Value]:
        body = loop.body
        compiled = self._plan.compiled_body(body) if self._op_count > _OPS_FOLLOWED_IN_FULL else None
        if compiled is None:
            return self._block(body)
        given = [self._read(position) for position in compiled.inputs]
        outputs, vector = compiled.run([value.data for value in given])
        arrays = [to_host(data) for data in outputs]
        kinds = tuple(array is not None and tuple(map(bool, summarize(array)[:3])) for array in arrays)
        pattern = body, kinds, pattern_of(vector, (value.taint for value in given))
        self._followed[pattern] += 1
        discards, (taints, discard) = self._context.harm.discards, self._outcomes.get(pattern, ([], None))
        may_begin_stall = discard and discard.is_lost and not discards.stall and self._op_count < _OPS_FOR_NEW_STALLS
        if self._followed[pattern] <= _REPEATS_FOLLOWED or may_begin_stall:
            results, is_pass = self._block(body), body is self._plan.roles.training_loop
            if is_pass:
                self._drop_discarded_losses()
            self._outcomes[pattern] = [value.taint for value in results], discards.of_step if is_pass else None
            return results
        if discard:
            discards.repeat(discard, self._context.clock.now())
        if (training := self._plan.roles.training_loop) and training is not body and self._holds_training(body):
            self._end_passes(self._plan.probes.runs_of(training, vector, within=body) - 1)
            self._has_trained_in_pass = True
        results = []
        for position, data, array, known in zip(body.results, outputs, arrays, taints, strict=True):
            taint = None
            if known and known.parts and array is not None and (result := self._result(position, array)).summary.bad:
                taint = self._context.follower.carried(known, result)
            results.append(Value(data, array, taint, self._call.seq + position))
        return results

    def _holds_training(self, body: Block) -> bool:
        training = self._plan.roles.training_loop
        return training is not None and body in training.and_ancestors()

    def _end_passes(self, count: int) -> None:
        for _ in range(min(count, self._plan.probes.passes(self._vector) - self.passes)):
            self._drop_discarded_losses()
            self._context.pass_ended()
            self.passes += 1

    def _drop_discarded_losses(self) -> None:
        """The others wait for the end of the call, which shows whether they were only trials."""
        for key, loss in list(self.losses.items()):
            flow = loss.taint.flows[0]
            if flow.step == self._context.session.steps.current and self._context.harm.discards.covers_loss(flow):
                self.discarded_losses.add(self.losses.pop(key).op)


def _iterations(loop: Loop, real_runs: int) -> Iterable[int]:
    """A scan's are numbered by row, so that a gradient has the number of its forward iteration."""
    if loop.equation.primitive.name == "while":
        return range(2 * real_runs + 1)  # rounded differently, the replay might never meet the condition
    numbers = range(loop.equation.params["length"])
    return reversed(numbers) if loop.equation.params["reverse"] else numbers


def _is_plain(data: Any) -> bool:
    return is_number(str(getattr(data, "dtype", "float32")))


def _same_on_all(decisions: Any) -> Any:
    if (decisions != decisions.flat[0]).any():
        raise NotImplementedError("the devices of a shard_map took different ways through a branch or a loop")
    return decisions.flat[0]


def _goes_on(loop: Loop, answer: Value) -> bool:
    lanes = np.asarray(answer.data)
    return bool(_same_on_all(lanes.reshape(len(lanes), -1).any(axis=1)) if loop.body.sharded else lanes.any())


def _row(number: int, rank: int, column: Any) -> list[Any]:
    index: Any = (..., number, *[slice(None)] * rank)  # past any axis of devices
    return [np.asarray(column)[index] if _is_plain(column) else column[index]]


def _stacked(aval: Any, has_devices: bool, *rows: Any) -> list[Any]:
    if not rows:
        return [jnp.zeros(aval.shape, aval.dtype)]
    if not _is_plain(aval):
        return [jnp.stack(rows, int(has_devices))]
    return [np.stack([np.asarray(row, aval.dtype) for row in rows], int(has_devices))]


def _line_up(operands: list[Operand], rank: int) -> None:
    """A scalar on each device is a vector here, which would broadcast along the wrong axis."""
    for operand in operands:
        if operand.array is not None and operand.array.ndim == 1 < rank:
            operand.array = operand.array.reshape(-1, *[1] * (rank - 1))


def _as_finite(value: Value) -> Value:
    assert value.array is not None
    return Value(value.data, np.ones_like(value.array))


def _invocation(op: Op, given: Sequence[Value], slot: int) -> Invocation:
    if op.equation is None or op.runs_once or op.block.sharded:
        raise Unrepeatable("it is in a shard_map, calls back, or is no primitive")
    names = [primitives.operand_name(op.primitive, at, len(given)) for at in range(len(given))]
    return invocations.of_equation(op.equation, names, [value.data for value in given], slot)


def _as_forward(op: Op, given: Sequence[Value]) -> Invocation:
    variables = [at for at, source in enumerate(op.inputs) if isinstance(source, int)]
    return invocations.as_forward(_invocation(op, given, 0), variables)


def _rerun(op: Op, evaluate: Evaluate, given: Sequence[Value], arrays: list[Array | None]) -> list[Array | None]:
    operands = [
        value.data if array is value.array or array is None else array.reshape(np.shape(value.data))
        for value, array in zip(given, arrays, strict=False)
    ]
    if wide.is_widened(arrays, [value.array for value in given]):
        return wide.of_equation(op.equation, operands) if op.equation else [None] * len(op.outputs)
    return [to_host(data) for data in evaluate(*operands)]
