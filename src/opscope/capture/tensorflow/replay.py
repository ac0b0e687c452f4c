"""Runs a call again op by op, to follow its non-finite elements. It changes nothing that the program can see.

Variables that the call writes are stood in for by scratch copies. Ops with other side effects are not run: what they
gave in the real call was kept. Where the replay and the probes disagree, the probes are right.
"""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from opscope.capture.allowance import allowance
from opscope.capture.arrays import values
from opscope.capture.arrays.forward_runs import ForwardRuns
from opscope.capture.arrays.values import Array, holds_floats, non_finite, summarize
from opscope.capture.lineage import Fused
from opscope.capture.rules.follower import doubt_births
from opscope.capture.rules.indices import Lookup, out_of_range
from opscope.capture.rules.runs import Operand, OpRun, Result, Taint, TaintedElements
from opscope.capture.tensorflow import invocations, ops, private
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.fusions import Fusion
from opscope.capture.tensorflow.kernels import (
    SPARE_ZERO_GRADIENTS,
    as_in_xla,
    made_finite,
    rerun_node,
    run_node,
    scratch_variable,
)
from opscope.capture.tensorflow.passes import Passes
from opscope.capture.tensorflow.plan import Body, Op, Plan, Role, Value, Variable, Write
from opscope.capture.tensorflow.reports import Report
from opscope.capture.tensorflow.tensors import ValueRecord, numbers_in, read_variable
from opscope.capture.tensorflow.v1_flow import leaving_v1_flow
from opscope.recording.summary import FINITE, UNMEASURED
from opscope.recording.vocabulary import Phase

_MOST_OPS = 300_000
_MOST_XLA_CHECKS = 16
# The axis of its first input that the second indexes, unless a third gives it.
_LOOKUPS = {"ResourceGather": 0, "GatherV2": 0, "SparseSoftmaxCrossEntropyWithLogits": -1}


class CannotReplay(Exception):
    """The message says why, and follows "because"."""


class Refusal(Exception):
    """The replay of a call that failed has met the op that would not take a non-finite value, or an index."""


@dataclass(slots=True)
class Cell:
    """A value during the replay. `tensor` is None if it is not known; for a variable it is a handle."""

    tensor: Any = None
    taint: Taint | None = None
    seq: int | None = None
    known: ValueRecord | None = None  # of a variable
    fusion: Fusion | None = None


class Replay:
    def __init__(
        self, context: Context, plan: Plan, passes: Passes, variables: dict[Variable, Cell], *, failed: bool
    ) -> None:
        self.variables = variables
        self.explained: set[Value] = set()  # those that the replay, too, found not to be finite
        self.lacks_draws = False  # what a random op gave could not be kept
        self.before: dict[Variable, Any] = {}  # their values as the last step began that met no fault before it
        self._context, self._plan, self._passes, self._has_failed = context, plan, passes, failed
        self._cells: dict[Value, Cell] = {}
        self._scratch: set[Variable] = set()
        self._forward_runs = ForwardRuns()
        self._report, self._first_cell = Report(None, {}), 0
        self._iteration: int | None = None
        self._is_after_pass = False
        self._ops_left, self._xla_checks_left = _MOST_OPS, _MOST_XLA_CHECKS

    def run(self, report: Report, arguments: list[Cell]) -> list[Cell]:
        top = self._plan.top
        self._restore(top, report)
        for value, cell in zip(top.own_arguments, arguments, strict=True):
            self._set(value, cell)
        return self._body(top)

    @functools.cached_property
    def updates(self) -> bool:
        """Whether the call holds an update, and does not just compute or accumulate gradients."""
        writes = (
            (self.variables.get(own.variable, Cell()).known, own.value.site) for own in self._plan.gradient_writes
        )
        return not all(itertools.starmap(self._context.tracker.accumulates, writes))

    def adopt(self, taint: Taint | None, array: Array | None, value: Value, doubt: str) -> Taint | None:
        """The taint of a real value, given that of its replayed shadow."""
        if array is None or not holds_floats(array):
            return taint
        if not (summary := summarize(array)).bad:
            return None
        result = Result(array, self._seq(value), value.site, summary)
        if taint is None or not taint.parts or (summary.nan and not any(flow.summary.nan for flow in taint.flows)):
            return self._context.follower.doubtful(result, doubt)
        masks = [held.mask for held in taint.parts if held.mask is not None and held.mask.shape == array.shape]
        is_same = len(taint.parts) == 1 or (masks and np.array_equal(np.any(masks, axis=0), non_finite(array)))
        return taint if is_same else self._context.follower.carried(taint, result)

    def _restore(self, body: Body, report: Report) -> None:
        """Go to the state that a real run of `body` began in."""
        self._report, self._first_cell = report, body.cells.start
        if self._plan.passes_within(body) and not self._context.session.has_fault:
            self.before |= report.old_values
        for variable in body.written():
            cell, before = self.variables.setdefault(variable, Cell()), report.old_values.get(variable)
            cell.tensor = scratch_variable(variable.dtype, before)
            self._scratch.add(variable)
            if before is not None and (body.reports or not cell.taint):
                reason = f"the variable {variable.name} already held it, and no recorded op had written it there"
                cell.taint = self.adopt(cell.taint, numbers_in(before), self._plan.last_writes[variable], reason)

    def _body(self, body: Body) -> list[Cell]:
        if self._is_after_pass and self._plan.passes_within(body):
            self._next_pass()
        if body in self._plan.passes:
            self._context.scaling.gradient_began()
        for op in body.ops:
            self._ops_left -= 1
            if self._ops_left < 0:
                raise CannotReplay(f"a replay of the call would take more than {_MOST_OPS:,} ops")
            with allowance.extended(op.note.is_allowed):
                self._op(body, op)
            for value in op.last_to_read if not op.first.is_in_v1_flow else ():
                self._cells.pop(value, None)
        self._is_after_pass |= body in self._plan.passes
        return [self._get(value) for value in body.results]

    def _op(self, body: Body, op: Op) -> None:
        if op.role in (Role.COMPUTE, Role.TAPED):
            return self._compute(body, op)
        if op.role is Role.LOOP:
            cells = self._reported_loop(op) if op.bodies[1].reports and not self._has_failed else self._whole_loop(op)
        else:
            cells = self._body(op.bodies[0] if op.role is Role.CALL else self._branch_taken(op))
        for value, cell in zip(op.outputs, cells, strict=False):
            if (real := self._report.held.get(value)) is not None and not value.variable:
                reason = f"a replay of {op.first.site.node} did not make it again"
                cell = Cell(real, self.adopt(cell.taint, numbers_in(real), value, reason))
            self._set(value, cell)

    def _branch_taken(self, op: Op) -> Body:
        if len(taken := [body for body in op.bodies if body.is_probed and self._probe(body.cells.start)]) == 1:
            return taken[0]
        choice = self._decision(self._get(op.inputs[0]))
        if len(op.bodies) == 2 and "If" in op.node.op:
            return op.bodies[bool(choice.size if choice.ndim else choice)]
        return op.bodies[int(choice) if 0 <= choice < len(op.bodies) else -1]

    def _whole_loop(self, op: Op) -> list[Cell]:
        (condition, body), outer = op.bodies, self._iteration
        cells = [self._get(value) for value in op.inputs]
        for self._iteration in itertools.count():
            for value, cell in zip(body.arguments, cells, strict=True):
                if value and value.body is body:
                    self._set(value, cell)
            if not self._decision(self._body(condition)[0]).all():
                break
            cells = [
                new if value else old for new, old, value in zip(self._body(body), cells, body.results, strict=True)
            ]
        self._iteration = outer
        return cells

    def _reported_loop(self, op: Op) -> list[Cell]:
        """Only the iterations that went bad are replayed, each from the state that it reported."""
        body, passes, outer = op.bodies[1], self._passes, (self._report, self._first_cell, self._iteration)
        cells = [self._get(value) for value in op.inputs]
        first_pass = passes.index + self._is_after_pass
        discards, discard = self._context.harm.discards, None
        for report in self._report.inner.get(body, ()):
            if self._plan.passes_within(body):
                self._is_after_pass = False
                for dropped in report.dropped:
                    passes.move_to(first_pass + dropped)
                    if discard:
                        discards.repeat(discard, self._context.clock.now())
                passes.move_to(first_pass + report.passes)
            self._iteration = report.iteration
            self._restore(body, report)
            for value, cell in zip(body.arguments, cells, strict=True):
                if value and value.body is body:
                    real, reason = report.held.get(value), "it came from an iteration of a loop that was not kept"
                    self._set(value, Cell(real, self.adopt(cell.taint, numbers_in(real), value, reason)))
            cells = self._body(body)
            if self._plan.passes_within(body) and self.updates:
                self._context.harm.update_begins()
                discard = discards.of_step
        self._report, self._first_cell, self._iteration = outer
        return [Cell(None, cell.taint) for cell in cells]

    def _compute(self, body: Body, op: Op) -> None:
        given = [self._get(value) for value in op.inputs]
        before = {write.handle: self._value_of(write.variable) for write in op.writes}
        tensors = self._outputs(body, op, given)
        if fused := self._as_fused(body, op, given, tensors):
            given, tensors = fused
        tensors += [self._written(op, write) for write in op.writes if write.value not in op.outputs]
        results = [self._result(value, tensor) for value, tensor in zip(op.values, tensors, strict=True)]
        taints: list[Taint | None] = [None] * len(results)
        event, scaling = (self._seq(op.first), op.first.site), self._context.scaling
        if scaling.is_undecided and op.note.phase == Phase.BACKWARD and op.first.is_float:
            scaling.gradient_op_ran(op.traits.type.kind, op.first.full_shape, lambda: results[0].array)
        inputs = [cell.tensor for cell in given]
        spell = functools.partial(invocations.of_node, op.node, inputs, len(op.outputs), body.is_xla)
        if self._forward_runs.wants(event[1], op.traits, self._iteration):
            self._forward_runs.add(event[1], map(numbers_in, inputs), lambda: invocations.as_forward(spell(0)))
        if any(cell.taint for cell in given) or any(result.summary.bad for result in results):
            names = ops.operand_names(op.node.op, len(given))
            operands = [
                Operand(name, before[at] if at in before else numbers_in(cell.tensor), cell.taint, cell.seq)
                for at, (name, cell) in enumerate(zip(names, given, strict=True))
            ]
            rerun = (
                None
                if op.role is Role.TAPED or ops.is_stateful(op.node.op)
                else functools.partial(rerun_node, op.node, len(op.outputs))
            )
            run = OpRun(op.traits, event, operands[ops.is_assignment(op.node.op) :], results, rerun, self._iteration)
            run.invocation, run.forward = spell, functools.partial(self._forward_runs.behind, event[1])
            taints = self._follow(op, run)
        for flow in (flow for taint in taints if taint and fused for flow in taint.flows if flow.birth is flow):
            flow.source.fused = Fused(None)
        for value, tensor, result, taint in zip(op.values, tensors, results, taints, strict=True):
            self._set(value, Cell(tensor, taint), result)
        if self._may_fuse(body, op, given) and op.traits.is_pointwise and op.first in self._cells:
            fusions = tuple(cell.fusion or Fusion(cell.tensor) for cell in given)
            self._cells[op.first].fusion = Fusion(tensors[0], op.node, fusions).cut()
        for write in op.writes:
            cell, state = self._cells[write.value], self.variables.setdefault(write.variable, Cell())
            self._context.tracker.wrote(
                write.variable.name, state.known, cell.taint, state.taint, (self._seq(write.value), write.value.site)
            )
            state.taint, state.seq = cell.taint, cell.seq
        if op.node.op == "MakeIterator":
            given[1].taint = given[0].taint

    def _follow(self, op: Op, run: OpRun) -> list[Taint | None]:
        if self._has_failed and ops.validates(op.traits):
            for taint in (operand.taint for operand in run.operands if operand.taint):
                found = Taint(tuple(TaintedElements(test.flow) for test in taint.tests)) if taint.tests else taint
                self._context.harm.refused(found.flows, run.event)
                raise Refusal
        if op.node.op in ops.VARIABLES and op.first.variable:
            return [self.variables[op.first.variable].taint]
        if any(value and value.is_in_v1_flow for value in op.inputs) and not op.first.is_in_v1_flow:
            outside = {
                value: cell.taint for value, cell in self._cells.items() if cell.taint and not value.is_in_v1_flow
            }
            return [
                leaving_v1_flow(self._context, self._plan, self._report, op, result, outside) for result in run.results
            ]
        if op.node.op == "Const":
            return [self._context.follower.entered(run.results[0])]
        if op.node.op in ops.VARIABLE_READS and not run.operands[0].taint and run.results[0].summary.bad:
            doubt = "a variable already held it, and no recorded op had written it there"
            return [self._context.follower.doubtful(run.results[0], doubt)]
        taints = self._context.tracker.op_ran(run, is_replay=True)
        handed_on = [operand.taint for operand in run.operands]
        doubt_births((taint for taint in taints if taint not in handed_on), op.note.doubt)
        return taints

    def _outputs(self, body: Body, op: Op, given: list[Cell]) -> list[Any]:
        held = [self._report.held.get(value) for value in op.outputs]
        is_safe = all(write.variable in self._scratch for write in op.writes)
        is_had = bool(held) and all(tensor is not None for tensor in held) and not op.writes
        self.lacks_draws |= (
            op.role is Role.TAPED and not is_had and body.is_hidden and any(own.is_float for own in op.outputs)
        )
        if op.role is Role.TAPED or is_had or not is_safe or any(cell.tensor is None for cell in given):
            return held
        if op.node.op.startswith("CheckNumerics"):
            return [given[0].tensor]
        inputs, has_own_numbers = [cell.tensor for cell in given], body.is_xla and "Stateless" in op.node.op
        try:
            tensors = run_node(op.node, len(op.outputs), inputs, with_xla=has_own_numbers)
        except tf.errors.OpError:
            if self._has_failed:
                self._look_for_bad_index(op, given)
            if not body.is_xla or op.writes:
                raise
            return run_node(op.node, len(op.outputs), inputs, with_xla=True)  # which clamps an index, say
        if body.is_xla and op.first.cell is None and op.node.op in SPARE_ZERO_GRADIENTS:
            tensors = [as_in_xla(op.node, inputs, tensors[0])]
        elif body.is_xla and not op.writes and self._is_missing_something(op, tensors):
            self._xla_checks_left -= 1
            tensors = run_node(op.node, len(op.outputs), inputs, with_xla=True)
        return [self._as_probed(value, tensor) for value, tensor in zip(op.outputs, tensors, strict=True)]

    def _may_fuse(self, body: Body, op: Op, given: list[Cell]) -> bool:
        """Only where the real call has a sum for each op, to confirm what comes of it."""
        is_pure = op.role is Role.COMPUTE and len(op.outputs) == 1 and not ops.is_stateful(op.node.op)
        is_probed = body.is_xla and not (body.is_guarded or body.is_repeated) and self._report.probes is not None
        return is_pure and is_probed and op.first.is_float and all(cell.tensor is not None for cell in given)

    def _as_fused(
        self, body: Body, op: Op, given: list[Cell], tensors: list[Any]
    ) -> tuple[list[Cell], list[Any]] | None:
        """Operands as XLA computes them, and the result, if that has the NaN which was born here in the real call."""
        if not (self._may_fuse(body, op, given) and any(cell.fusion for cell in given) and tensors[0] is not None):
            return None
        if not self._is_missing_something(op, tensors):
            return None
        computed = (own for own, cell in zip(op.inputs, given, strict=True) if own and cell.fusion)
        if not all(self._was_finite(own) or own.covering_probe is op.first for own in computed):
            return None
        self._xla_checks_left -= 1
        try:
            given = [replace(cell, tensor=cell.fusion.fused()) if cell.fusion else cell for cell in given]
            tensors = run_node(op.node, 1, [cell.tensor for cell in given], with_xla=False)
        except tf.errors.OpError:
            return None
        is_inherited = any(summarize(array).bad for cell in given if (array := numbers_in(cell.tensor)) is not None)
        return (given, tensors) if summarize(private.array_of(tensors[0])).nan and not is_inherited else None

    def _look_for_bad_index(self, op: Op, given: list[Cell]) -> None:
        if op.node.op not in _LOOKUPS or (indices := numbers_in(given[1].tensor)) is None:
            return
        table = self._value_of(own.variable) if (own := op.inputs[0]) and own.variable else numbers_in(given[0].tensor)
        axis = numbers_in(given[2].tensor) if len(given) > 2 else _LOOKUPS[op.node.op]
        if table is None or axis is None:
            return
        lookup = Lookup(ops.operand_names(op.node.op, len(given))[1], indices, table.shape[int(axis)])
        if lookup.outside().any():
            session, event = self._context.session, (self._seq(op.first), op.first.site)
            self._context.events.held_rows.release(step := self._context.clock.now().step)
            session.write_history(out_of_range(lookup, given[1].seq, event, step, session.lineage, values))
            raise Refusal

    def _is_missing_something(self, op: Op, tensors: list[Any]) -> bool:
        """XLA's version of an op can give NaN where TensorFlow's own does not, as the gradient of sqrt does."""
        may_differ = self._xla_checks_left > 0 and (self._iteration is None or op.node.op.endswith("Grad"))
        return may_differ and any(
            np.isnan(self._probe(value.cell)) and not summarize(private.array_of(tensor)).nan
            for value, tensor in zip(op.outputs, tensors, strict=True)
            if value.cell is not None
        )

    def _as_probed(self, value: Value, tensor: Any) -> Any:
        """An optimised graph may be finite where its ops, run one by one, are not: it turns `x * 0` into zeros."""
        return made_finite(tensor) if self._was_finite(value) else tensor

    def _was_finite(self, value: Value) -> bool:
        cell = (value.covering_probe or value).cell
        return cell is not None and self._report.probes is not None and math.isfinite(self._probe(cell))

    def _result(self, value: Value, tensor: Any) -> Result:
        array = numbers_in(tensor)
        summary = summarize(array) if array is not None else UNMEASURED if value.is_float else FINITE
        return Result(array, self._seq(value), value.site, summary)

    def _set(self, value: Value, cell: Cell, result: Result | None = None) -> None:
        if value.variable and not value.is_plain:
            return
        array, seq, _, summary = result or self._result(value, cell.tensor)
        self._cells[value] = Cell(cell.tensor, cell.taint, seq)
        if summary.bad:
            self.explained.add(value)
        if array is not None and value.is_asked_for and (value.is_replayed or value.body.is_guarded):
            self._passes.call.watched(value.position, array, self._iteration)
        elif array is not None:
            self._passes.call.measure(value.position, array, summary, self._iteration)
        if cell.taint and array is not None:
            for mark in value.losses:
                self._context.check_loss(cell.taint, array.size, (self._seq(mark), mark.site))

    def _next_pass(self) -> None:
        self._is_after_pass = False
        self._passes.move_to(self._passes.index + 1)

    def _get(self, value: Value | None) -> Cell:
        if value and value.variable and not value.is_plain:
            return self.variables.setdefault(value.variable, Cell())
        return self._cells.get(value, Cell()) if value else Cell()

    def _value_of(self, variable: Variable) -> Array | None:
        handle = self.variables.setdefault(variable, Cell()).tensor
        return None if handle is None else read_variable(handle, variable.dtype)

    def _written(self, op: Op, write: Write) -> Any:
        if op.role is Role.TAPED:
            return self._report.held.get(write.value)
        array = self._value_of(write.variable) if write.variable in self._scratch else None
        return None if array is None else self._as_probed(write.value, private.tensor_of(array))

    def _probe(self, cell: int | None) -> float:
        """Zero for a cell that the real run at hand does not cover."""
        probes, at = self._report.probes, -1 if cell is None else cell - self._first_cell
        return float(probes[at]) if probes is not None and 0 <= at < len(probes) else 0.0

    def _decision(self, cell: Cell) -> Array:
        if cell.tensor is None:
            raise CannotReplay("a branch or a loop depends on a random number or an input that could not be kept")
        return private.array_of(cell.tensor)

    def _seq(self, value: Value) -> int:
        return self._passes.call.seq + value.position
