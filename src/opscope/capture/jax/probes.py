"""Chooses the few values whose sums show whether every value of a call was finite, and reads those sums."""

import itertools
from collections.abc import Hashable, Iterable, Sequence

import jax
import numpy as np

from opscope.capture.arrays.values import SMALL_ENOUGH_TO_BUNDLE, Array
from opscope.capture.jax import primitives
from opscope.capture.jax.program import Block, Constant, Op, Program
from opscope.capture.jax.roles import Roles
from opscope.recording.vocabulary import Kind, Phase

_LARGEST_BUNDLE = 64


class Probes:
    """A call returns one vector. For each block it has the number of runs, the block's probes, then its children's.

    Only an op that can make a non-finite value needs a probe, and one that can only overflow needs none if its result
    flows on to another probe through ops that would keep an infinity. Those of guard mode are `only_for_harm`: they
    cover the checks and the results, and nothing in between. They also `cover_results` in a job of several processes,
    where none knows whether the parts of an argument that the others hold are finite. Scalars that are `wanted`
    get a probe for the sake of their value.
    """

    def __init__(
        self,
        program: Program,
        roles: Roles,
        wanted: Iterable[int],
        *,
        only_for_harm: bool = False,
        cover_results: bool = False,
    ) -> None:
        self._program, self._roles, self.only_for_harm = program, roles, only_for_harm
        self.sums: dict[Block, list[int]] = {block: [] for block in program.body.and_descendants()}
        self.choices: dict[Block, list[Op]] = {block: [] for block in self.sums}  # their probes tell only of NaN
        self.spans: dict[Block, slice] = {}
        self._covering_probes: dict[int, int] = {}  # by position, the probed node that is finite only if this one is
        self.undefined = _undefined(program)
        leaving = {*program.body.results, *_tested_for_the_caller(program)} if only_for_harm or cover_results else set()
        self._choose(leaving)
        for position in wanted:
            self._probe(position)
        self.bundles = {block: _take_bundles(program, sums) for block, sums in self.sums.items()}
        self._sum_at: dict[int, int] = {}
        self._choice_at: dict[Op, int] = {}
        self._lay_out(program.body, 0)
        self._counter_at = np.array([self.spans[op.block].start for op in program.makers], int)
        self._is_live = np.array([op in roles.live for op in program.makers], bool)
        self.counters = np.array([span.start for span in self.spans.values()])
        checked = [op for op in program.ops if op in roles.live and self._is_check(op)] + roles.losses
        covering = (self._covering_probes.get(at) for op in checked for at in op.inputs if isinstance(at, int))
        self._checks = [self._sum_at[at] for at in covering if at is not None]
        self._checks += self._choice_at.values()

    def runs_of(self, block: Block, vector: Array, within: Block | None = None) -> int:
        """`within` is the block whose vector it is, if not the whole program's."""
        return round(float(vector[self.spans[block].start - (self.spans[within].start if within else 0)]))

    def passes(self, vector: Array) -> int:
        """How many steps of training the call made in a loop of its own."""
        return self.runs_of(self._roles.training_loop, vector) if self._roles.training_loop else 0

    def skipped_gradient(self, vector: Array) -> bool:
        return self._roles.may_skip_gradient and not any(self.runs_of(op.block, vector) for op in self._roles.losses)

    def ran(self, vector: Array, wanted: Iterable[int]) -> list[bool] | None:
        """An op that nothing needs does not run, unless it is `wanted`."""
        is_needed = self._is_live.copy()
        is_needed[list(wanted)] = True
        ran = is_needed & (vector[self._counter_at] > 0)
        return None if ran.all() else list(ran.tolist())

    def first_input(self, op: Op, vector: Array) -> float:
        """The sum of what a loss or a print was given."""
        return float(vector.item(self._sum_at[op.inputs[0]])) if op.inputs[0] in self._sum_at else 0.0

    def value_of(self, scalar: int, vector: Array) -> float | None:
        """None unless its block ran just once."""
        return vector.item(self._sum_at[scalar]) if vector.item(self._counter_at[scalar]) == 1 else None

    def met_nan(self, choice: Op, vector: Array) -> bool:
        return choice in self._choice_at and bool(np.isnan(vector[self._choice_at[choice]]))

    def met_a_check(self, vector: Array) -> bool:
        """Whether a loss, a choice, a print or a test of a gradient may have been given something non-finite."""
        return not np.isfinite(vector[self._checks]).all()

    def finite(self, vector: Array, bad_inputs: Sequence[int]) -> list[bool | None]:
        """What is certain without a replay. A sum that is not finite proves nothing, as it may have overflowed."""
        program, is_fine = self._program, np.isfinite(vector)
        finite: list[bool | None] = [None] * len(program.avals)
        for op in program.ops:
            stays = not self._can_give_birth(op) and all(finite[at] for at in op.inputs if isinstance(at, int))
            for position in op.outputs:
                if position in bad_inputs or position in self.undefined:
                    finite[position] = False
                elif program.dtype(position) is not None:
                    covering_probe = self._covering_probes.get(position)
                    is_covered = covering_probe is not None and is_fine[self._sum_at[covering_probe]]
                    finite[position] = bool(stays or is_covered or not program.holds_floats(position)) or None
        return finite

    def doubted_results(self, vector: Array) -> frozenset[int]:
        """Those that are covered by a probe which is not finite."""
        covering = ((at, self._covering_probes.get(at)) for at in self._program.body.results)
        return frozenset(
            at for at, probe in covering if probe is not None and not np.isfinite(vector[self._sum_at[probe]])
        )

    def bad(self, vector: Array) -> list[int]:
        """The nodes whose own probes are not finite, in order."""
        return sorted(position for position, at in self._sum_at.items() if not np.isfinite(vector[at]))

    def corrected(self, vector: Array, real: "Probes", real_vector: Array) -> Array:
        """The vector of a call that was made again, with what the real call showed of the same values."""
        vector = vector.copy()
        for position in self._sum_at.keys() & real._sum_at.keys():
            vector[self._sum_at[position]] = real_vector[real._sum_at[position]]
        for op, at in self._choice_at.items():
            vector[at] = real_vector[real._choice_at[op]]
        return vector

    def _choose(self, leaving: set[int]) -> None:
        program, roles = self._program, self._roles
        for op in reversed(program.ops):
            if op not in roles.live:
                continue
            floats = [at for at in op.inputs if isinstance(at, int) and program.holds_floats(at)]
            for position in filter(program.holds_floats, op.outputs):
                if position in leaving and position not in self._covering_probes:
                    self._probe(position)
            if not self.only_for_harm and self._can_give_birth(op):
                for position in filter(program.holds_floats, op.outputs):
                    if position not in self._covering_probes or op.primitive not in primitives.OVERFLOWS:
                        self._probe(position)
            if op.primitive == "grad" or self._is_check(op):
                for position in floats:
                    self._probe(position)
            traits = primitives.traits_of(op.primitive)
            if floats and (traits.chooses or (traits.picks and len(op.outputs) > 1)):
                self.choices[op.block].append(op)
            if op.equation is not None and (covering_probe := self._covering_probes.get(op.outputs[0])) is not None:
                for at, source in enumerate(op.inputs):
                    is_beside = isinstance(source, int) and program.makers[source].block is op.block
                    if isinstance(source, int) and is_beside and primitives.keeps_non_finite(op.equation, at):
                        self._covering_probes.setdefault(source, covering_probe)

    def _is_check(self, op: Op) -> bool:
        """A print, or a test by which an update may be skipped."""
        traits = primitives.traits_of(op.primitive)
        is_test = traits.is_test or (
            traits.is_comparison and isinstance(op.inputs[0], int) and op.inputs[0] == op.inputs[1]
        )
        may_skip = self._roles.phases[op] == Phase.OPTIMIZER or self._roles.may_skip_gradient
        return traits.type.kind == Kind.READ or (is_test and may_skip)

    def _probe(self, position: int) -> None:
        if self._covering_probes.get(position) != position:
            self._covering_probes[position] = position
            self.sums[self._program.makers[position].block].append(position)

    def _can_give_birth(self, op: Op) -> bool:
        if op.outputs[0] in self.undefined:
            return False
        has_literal = any(at in self.undefined if isinstance(at, int) else not at.is_finite for at in op.inputs)
        return has_literal or (op.equation is not None and primitives.can_give_birth(op.equation))

    def _lay_out(self, block: Block, start: int) -> int:
        end = start + 1
        for position in self.sums[block]:
            self._sum_at[position], end = end, end + 1
        for op in self.choices[block]:
            self._choice_at[op], end = end, end + 1
        for position in itertools.chain.from_iterable(self.bundles[block]):
            self._sum_at[position], end = end, end + 1
        for child in block.children:
            end = self._lay_out(child, end)
        self.spans[block] = slice(start, end)
        return end


def _take_bundles(program: Program, sums: list[int]) -> list[list[int]]:
    """Takes out the small values that are alike, which one reduction can sum.

    Not with several devices, where joining two arrays could change how the compiler spreads them.
    """
    alike: dict[Hashable, list[int]] = {}
    for position in sums if jax.device_count() == 1 else ():
        aval = program.avals[position]
        if 0 < aval.size <= SMALL_ENOUGH_TO_BUNDLE and aval.dtype.kind != "c" and aval.sharding.mesh.empty:
            alike.setdefault(aval, []).append(position)
    chunks = (own[at : at + _LARGEST_BUNDLE] for own in alike.values() for at in range(0, len(own), _LARGEST_BUNDLE))
    bundles = [chunk for chunk in chunks if len(chunk) > 1]
    bundled = set().union(*bundles)
    sums[:] = [position for position in sums if position not in bundled]
    return bundles


def _undefined(program: Program) -> set[int]:
    """The NaNs that functions such as `var` hold ready. Only the op that may select one needs a probe."""
    found: set[int] = set()
    for op in program.ops:
        if op.equation and len(op.inputs) == len(op.outputs) == 1 and primitives.moves_only(op.primitive):
            (source,), position = op.inputs, op.outputs[0]
            is_undefined = source.means_undefined if isinstance(source, Constant) else source in found
            if is_undefined and program.holds_floats(position) and position not in op.block.results:
                found.add(position)
    return found


def _tested_for_the_caller(program: Program) -> set[int]:
    """The floats behind a result that says yes or no, such as whether all is finite."""
    asked = {at for at in program.body.results if program.dtype(at) == "bool" and not program.shape(at)}
    tested = set[int]()
    for op in (op for op in reversed(program.ops) if not asked.isdisjoint(op.outputs)):
        inputs, traits = [at for at in op.inputs if isinstance(at, int)], primitives.traits_of(op.primitive)
        asked.update(at for at in inputs if program.dtype(at) == "bool")
        tested.update(inputs if traits.is_test or traits.is_comparison else ())
    return tested
