"""Keeps what `opscope repro` needs of a birth: its op's arguments, and for a gradient, those of the forward op."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from opscope.capture.failures import absorb, pass_on_signal
from opscope.capture.lineage import Flow, Lineage, OperandRow
from opscope.capture.recipe import IngredientRow, Recipe
from opscope.capture.rules import cuttings
from opscope.capture.rules.invocations import Given, Invocation, Spelling, Unrepeatable
from opscope.capture.rules.runs import Array, ArrayOps, OpRun, Result
from opscope.recording.vocabulary import MADE_BY_AN_OP, Ingredient, Kind, Phase, Provenance

_OPS_SEARCHED = 4
_MOST_TENSORS = 32


class Recipes:
    def __init__(self, lineage: Lineage, ops: ArrayOps) -> None:
        self._lineage, self._ops = lineage, ops

    def born(self, birth: Flow, run: OpRun, result: Result, evidence: list[OperandRow]) -> None:
        """The values that are in `evidence` are not copied again."""
        if birth.source.cause not in MADE_BY_AN_OP or run.invocation is None:
            return
        data = {(row["position"], row["name"]): row.get("data") for row in evidence}
        copies = {
            id(own.array): data.get((at if own.position is None else own.position, own.name))
            for at, own in enumerate(run.operands)
        }
        birth.source.recipe = recipe = Recipe()
        try:
            invocation = run.invocation(next(slot for slot, own in enumerate(run.results) if own is result))
            given = self._keepable(invocation, run, result, birth)
            recipe.ingredients += self._rows(birth, Ingredient.OP, given, copies)
            recipe.op = _spelling(invocation) | {"pointwise": run.traits.is_pointwise}
            with suppress(Unrepeatable):  # the gradient's own op is left
                self._add_forward(birth, recipe, run, copies)
        except Unrepeatable as obstacle:
            recipe.obstacle = str(obstacle)
        except Exception as error:
            absorb(error)

    def carried(self, birth: Flow, run: OpRun, copies: dict[int, bytes | None] | None = None) -> None:
        """A derivative may be infinite some ops before it meets the incoming gradient, which the reader picks out."""
        recipe, place = birth.source.recipe, run.event[1].place
        if recipe is None or not recipe.ops_to_search or place.forward is not birth.site.place.forward:
            return
        recipe.ops_to_search -= 1
        # A sum joins this gradient to another.
        for operand in () if place.type.kind == Kind.ADD else run.operands:
            if operand.seq is not None and operand.taint is None and self._ops.holds_floats(operand.array):
                with suppress(Unrepeatable):
                    (row,) = self._rows(birth, Ingredient.CANDIDATE, [Given(operand.name, operand.array)], copies or {})
                    recipe.ingredients.append(row | {"position": len(recipe.ingredients), "seq": operand.seq})

    def _add_forward(self, birth: Flow, recipe: Recipe, run: OpRun, copies: dict[int, bytes | None]) -> None:
        site = birth.site.place.forward
        if site is None or site.place.phase == Phase.BACKWARD or birth.is_scaled or run.forward is None:
            return
        if not (forward := run.forward()).differentiated:
            return
        incoming = [] if forward.incoming is None else [Given("gradient", forward.incoming)]
        rows = self._rows(birth, Ingredient.FORWARD, forward.tensors, copies)
        recipe.ingredients += rows + self._rows(birth, Ingredient.GRADIENT, incoming, copies)
        recipe.forward = _spelling(forward) | {"differentiated": forward.differentiated}
        recipe.ops_to_search = 0 if incoming else _OPS_SEARCHED
        self.carried(birth, run, copies)

    def _keepable(self, invocation: Invocation, run: OpRun, result: Result, birth: Flow) -> list[Given]:
        """Anything but the op's real and whole operands is tried first, and must give the same non-finite values."""
        given, ops = invocation.tensors, self._ops
        if run.traits.type.kind == Kind.FILL:
            raise Unrepeatable("it only writes the constant with which a larger function says that it is undefined")
        if len(given) > _MOST_TENSORS:
            raise Unrepeatable(f"it has more than {_MOST_TENSORS} operands")
        is_lost = any(own.provenance == Provenance.STAND_IN for own in given)
        is_large = not all(self._lineage.has_room(own.array.nbytes) for own in given)
        if not (is_lost or is_large):
            return given
        wanted: Array = result.array
        if not birth.is_scaled:  # which a healthy run has many of
            if is_large:
                given, wanted = cuttings.around_first_offender(given, wanted, run.traits, ops)
            for fill in self._fills(wanted)[: None if is_lost else 1]:
                tried = [
                    replace(own, array=fill(own.array)) if own.provenance == Provenance.STAND_IN else own
                    for own in given
                ]
                if self._gives(invocation, tried, wanted):
                    return tried
        raise Unrepeatable("its operands were too large to keep" if is_large else "it overwrote its operand in place")

    def _fills(self, wanted: Array) -> list[Callable[[Array], Array]]:
        ops = self._ops

        def zeros_where_it_offends(array: Array) -> Array:
            zeros = ops.xp.zeros_like(array)
            return ops.with_ones(zeros, ~ops.non_finite(wanted)) if array.shape == wanted.shape else zeros

        return [ops.xp.ones_like, zeros_where_it_offends]

    def _gives(self, invocation: Invocation, given: list[Given], wanted: Array) -> bool:
        ops = self._ops
        if invocation.evaluate is None or not all(self._lineage.has_room(own.array.nbytes) for own in given):
            return False
        try:
            again = invocation.evaluate([own.array for own in given])
        except Exception as error:  # the op refuses these shapes
            pass_on_signal(error)
            return False
        tests = (ops.non_finite, lambda array: ops.xp.isnan(ops.as_real(array)))
        return again.shape == wanted.shape and all(bool((test(again) == test(wanted)).all()) for test in tests)

    def _rows(
        self, birth: Flow, role: Ingredient, given: list[Given], copies: dict[int, bytes | None]
    ) -> list[IngredientRow]:
        rows = []
        for position, own in enumerate(given):
            dtype = self._ops.dtype_of(own.array)
            if (data := copies.get(id(own.array))) is None:
                if not self._lineage.has_room(own.array.nbytes):
                    raise Unrepeatable("its operands were too large to keep")
                kept_as, data = self._ops.raw_bytes(own.array) if self._ops.holds_numbers(own.array) else (None, b"")
                if kept_as != dtype:
                    raise Unrepeatable(f"operands of {dtype} are not kept")
                self._lineage.hold(birth, len(data))
            layout = {"dtype": dtype, "shape": list(own.array.shape), "strides": own.strides, "device": own.device}
            rows.append(
                {"role": role, "position": position, "name": own.name, "provenance": own.provenance, "data": data}
                | layout
            )
        return rows


def _spelling(invocation: Invocation) -> dict[str, Spelling]:
    return {"steps": invocation.steps, "result": invocation.result, "xla": invocation.is_xla}
