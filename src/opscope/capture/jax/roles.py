"""What each op of a program is for. JAX has no variables and no call of `backward`, so it is read off the dataflow."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from opscope.capture.jax import primitives
from opscope.capture.jax.program import Block, Op, Program
from opscope.recording.vocabulary import Kind, Phase


class Roles:
    """Only the first `primal_count` results are the function's own; any others are kept for its gradient."""

    def __init__(self, program: Program, *, is_transposed: bool, primal_count: int | None) -> None:
        self._program, self._is_transposed = program, is_transposed
        self.losses = [op for op in program.ops if op.primitive == "grad" and not op.where.is_differentiated]
        results, effects = program.body.results, [op.outputs[0] for op in program.ops if _has_effect(op)]
        marks = [op.outputs[0] for op in program.ops if op.primitive == "grad"]
        self.used = self._upstream([*results, *effects])
        self.live = self._upstream([*results, *effects, *marks])
        forward = self._upstream([*results[:primal_count], *effects, *marks], self.is_gradient)
        self.factors: set[Op] = set()  # of derivatives, which JAX computes along with the forward pass
        self._has_plain_loss = bool(marks) and not any(map(self.is_gradient, self._upstream(marks)))
        self.phases = dict(self._phases(forward))
        self.has_gradient = not is_transposed and any(op.where.is_transposed for op in program.ops)
        self.has_optimizer = any(op.where.is_in_optimizer for op in self.live)
        self.can_turn_down = any(map(self._chooses_old_or_new, self.live))
        self.may_skip_gradient = bool(self.losses) and all(op.block.guards and not op.block.loop for op in self.losses)
        self.training_loop = self._training_loop()
        self.updates = [self._updated_argument(position) for position in results]  # by slot, as are the next two
        self.returns_state = [
            self.phase(position) == Phase.OPTIMIZER and argument is not None
            for position, argument in zip(results, self.updates, strict=True)
        ]
        self.returns_gradient = [
            self.phase(position) != Phase.FORWARD and not is_state and primal_count is None
            for position, is_state in zip(results, self.returns_state, strict=True)
        ]

    def phase(self, position: int) -> Phase:
        return self.phases[self._program.makers[position]]

    def _updated_argument(self, result: int) -> int | None:
        """The argument of which a result is the next value: the nearest that reaches it element by element."""
        program = self._program
        _, nearest = next(self._sources(result), (0, None)) if program.holds_floats(result) else (0, None)
        return nearest if nearest is not None and program.avals[nearest].shape == program.avals[result].shape else None

    @functools.cached_property
    def links(self) -> list[tuple[int, int]]:
        """The slot of each result with each argument that reaches it element by element, the nearest pairs first."""
        results = enumerate(self._program.body.results)
        found = sorted((distance, slot, at) for slot, result in results for distance, at in self._sources(result))
        return [(slot, at) for _, slot, at in found]

    def _sources(self, result: int) -> Iterator[tuple[int, int]]:
        """Of its own sort, floats or not, and each after its distance."""
        program = self._program
        queue, seen, is_float = deque([(0, result)]), {result}, program.holds_floats(result)
        while queue:
            distance, position = queue.popleft()
            op = program.makers[position]
            traits, size = primitives.traits_of(op.primitive), getattr(program.avals[position], "size", None)
            if op.primitive == "argument":
                yield distance, position
            elif self.phases[op] != Phase.BACKWARD and (traits.is_pointwise or traits.copies):
                inputs = [at for at in _positions(op) if at not in seen and program.holds_floats(at) == is_float]
                alike = (at for at in inputs if getattr(program.avals[at], "size", None) == size)
                queue += [(distance + 1, at) for at in (inputs if op.primitive.endswith("shard") else alike)]
                seen.update(inputs)

    def is_gradient(self, op: Op) -> bool:
        return op.where.is_transposed or (self._is_transposed and not op.where.is_recomputed)

    def _upstream(self, roots: Iterable[int], stops_at: Callable[[Op], bool] = lambda _: False) -> set[Op]:
        found: set[Op] = set()
        pending = list(roots)
        while pending:
            op = self._program.makers[pending.pop()]
            if op not in found and not stops_at(op):
                found.add(op)
                pending += _positions(op)
                pending += (guard for block in op.block.and_ancestors() for guard in block.guards)
        return found

    def _phases(self, forward: set[Op]) -> Iterator[tuple[Op, Phase]]:
        from_gradient: set[int] = set()
        from_model: set[int] = set()  # computed by running a model again, on the updated parameters
        before, call_is_needed = None, False
        for op in self._program.ops:
            where, inputs = op.where, _positions(op)
            is_same_call = before is not None and (before.callers, before.function) == (where.callers, where.function)
            # JAX computes the factors of a derivative right after the op itself, and nothing else needs them.
            follows_its_op = where == before or (is_same_call and call_is_needed)
            is_in_rule = self._has_plain_loss and where.is_differentiated and not where.is_recomputed
            is_only_for_gradient = op in self.live and op not in forward and not self.is_gradient(op)
            if is_factor := (follows_its_op or is_in_rule) and is_only_for_gradient and op.evaluate is not None:
                self.factors.add(op)
            before, call_is_needed = where, op in forward or (is_same_call and call_is_needed)
            if self.is_gradient(op) or is_factor:
                phase = Phase.BACKWARD
            elif where.is_in_optimizer:
                phase = Phase.OPTIMIZER
            else:
                is_layer = primitives.kind_of(op.primitive) == Kind.MATMUL and self._program.shape(op.outputs[0])
                is_model = where.is_differentiated or (is_layer and not from_gradient.issuperset(inputs))
                is_update = not is_model and not from_gradient.isdisjoint(inputs) and from_model.isdisjoint(inputs)
                phase = Phase.OPTIMIZER if is_update else Phase.FORWARD
            if phase != Phase.FORWARD and not is_factor:
                from_gradient.update(op.outputs)
            elif not (from_gradient.isdisjoint(inputs) and from_model.isdisjoint(inputs)):
                from_model.update(op.outputs)
            yield op, phase

    def _chooses_old_or_new(self, op: Op) -> bool:
        """Whether it keeps a value or takes its update, by what the gradient led to, as a Metropolis step does."""
        makers = [self._program.makers[position] for position in _positions(op)]
        if op.primitive not in ("select_n", "cond") or self.phases[op] != Phase.OPTIMIZER or len(makers) < 3:
            return False
        decision = makers.pop(-1 if op.primitive == "cond" else 0)
        return self.phases[decision] == Phase.OPTIMIZER and any(map(self._is_given, makers))

    def _is_given(self, op: Op) -> bool:
        """Whether it is an argument or a carry, perhaps in another shape or type."""
        while (
            (op.evaluate or op.primitive == "shard")
            and primitives.moves_only(op.primitive)
            and len(inputs := _positions(op)) == 1
        ):
            op = self._program.makers[inputs[0]]
        return op.primitive in ("argument", "carry")

    def _training_loop(self) -> Block | None:
        """The loop whose passes are steps. A loop beside the outermost loss, such as a line search, is not one."""
        loops = [[block for block in op.block.and_ancestors() if block.loop] for op in self.losses]
        outermost = min(loops, key=len) if loops else []
        return outermost[0] if outermost else None


def _positions(op: Op) -> list[int]:
    return [source for source in op.inputs if isinstance(source, int)]


def _has_effect(op: Op) -> bool:
    return op.runs_once and bool(op.equation.effects)
