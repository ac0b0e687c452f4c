"""Records the calls of one jitted function, which stays compiled."""

import itertools
import operator
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from opscope.capture.arrays.calls import Call, Graph
from opscope.capture.arrays.triage import Triage
from opscope.capture.arrays.values import are_finite
from opscope.capture.jax import primitives, private
from opscope.capture.jax.call_checker import CallChecker, is_suspect
from opscope.capture.jax.checking import CallChecks
from opscope.capture.jax.context import Context
from opscope.capture.jax.graphs import graph_of
from opscope.capture.jax.instrument import Taps
from opscope.capture.jax.joint import Gatherer
from opscope.capture.jax.locator import Spot
from opscope.capture.jax.plan import Plan, Ran
from opscope.capture.jax.survey import surveying
from opscope.capture.jax.value_records import Marks, ValueRecord
from opscope.capture.rules.runs import Taint
from opscope.recording.vocabulary import GapId, Kind, Owner

_MOST_FEEDS = 32
_MOST_PATHS = 64
_TRIPS_BEFORE_TRACING = 2  # from then on, one traced call costs less than a guarded one and its repeat
_NO_TAPS = Taps()
_TAINT = operator.attrgetter("taint")


@dataclass(eq=False, slots=True)
class Caller:
    """The function as called from one place."""

    graph: Graph
    taps: Taps
    triage: Triage
    constants: list[ValueRecord]
    asked_for: frozenset[int]  # of the taps, those that are not only for the checks
    checks: CallChecks | None
    ran: dict[bytes, list[bool] | None] = field(default_factory=dict)  # by which blocks ran
    trips: int = 0  # of guard mode's check, in the latest calls


class Notes:
    """The records of one call's arrays. They are seen to while it runs, which is time that would be spent waiting."""

    arguments: list[ValueRecord | None]
    results: list[ValueRecord]


class CompiledFunction:
    def __init__(self, context: Context, params: private.Params, spot: Spot) -> None:
        self._context, self._name = context, params["name"]
        tracebacks, primal_count = context.locator.tracebacks, context.thread.primal_count
        self.plan = plan = Plan(params, tracebacks, is_transposed=spot.where.is_transposed, primal_count=primal_count)
        self._callers: dict[Spot, Caller] = {}
        self._checker, self._gatherer = CallChecker(context, plan, self._name), Gatherer(plan.program)
        program, roles = plan.program, plan.roles
        self._is_model = any(
            primitives.kind_of(op.primitive) == Kind.MATMUL or any(f.file.owner == Owner.USER for f in op.where.frames)
            for op in program.ops
        )
        self._marks = _marks_of(plan)
        scalars = (op for op in roles.losses if op.block.parent is None and not program.avals[op.outputs[0]].shape)
        self._loss = next(scalars, None)  # the one to log
        self._parameters, self._feeds = _parameters_and_feeds(plan)
        context.has_optimizer |= roles.has_optimizer
        for op in program.ops:
            if op.hides_code and op in roles.live:
                text = f"{op.primitive} was recorded as one op with checked outputs, as opscope cannot enter it"
                context.session.gap(GapId.OPAQUE_OP, text, hides_harm=False)

    def announce(self, spot: Spot) -> None:
        """Count the call towards the steps."""
        if spot.where.is_differentiated or spot.where.is_transposed:
            return
        if self.plan.roles.has_gradient:
            self._context.training_call_began(spot)
        elif self._is_model:
            self._context.model_called(spot, id(self))

    def caller(self, spot: Spot) -> Caller:
        if spot not in self._callers:
            context, plan, session = self._context, self.plan, self._context.session
            graph = graph_of(session, context.locator, spot, self._name, plan.program, plan.roles)
            for position in plan.probes.undefined:
                graph.all_finite[position] = False
            sites = [(at, node.site) for at, node in enumerate(graph.nodes) if plan.can_hand_out(at)]
            always = plan.kept.union(at for at, site in sites if site.wants)
            once = frozenset(at for at, site in sites if site.wants_statistics) - always
            constants = [
                context.records.find(value) or context.records.enter(value, spot, f"{self._name}/constant")
                for value in plan.program.constants
            ]
            checks = CallChecks(context, plan, graph, spot) if session.options.checks else None
            gauged = checks.gauges.needed - always - once if checks else frozenset[int]()
            cut = gauged - checks.gauges.needed_whole if checks and jax.device_count() == 1 else frozenset[int]()
            taps = Taps(always, once | gauged, cut)
            self._callers[spot] = Caller(graph, taps, Triage(session), constants, always | once, checks)
        return self._callers[spot]

    def run(self, caller: Caller, arguments: Sequence[Any]) -> tuple[Ran, Notes]:
        plan, records, notes = self.plan, self._context.records, Notes()

        def meanwhile(results: Sequence[Any]) -> None:
            notes.arguments, notes.results = records.find_all(arguments), records.keep_all(results, self._marks)

        if self._context.session.options.guards and plan.can_repeat and caller.trips < _TRIPS_BEFORE_TRACING:
            return plan.executable(plan.guard_probes, _NO_TAPS, False)(arguments, meanwhile), notes
        return plan.executable(plan.probes, caller.taps, False)(arguments, meanwhile), notes

    def with_peers(self, caller: Caller, arguments: Sequence[Any], ran: Ran) -> Ran:
        """All that needs the other processes of a joint call, so it goes by the probes alone. See joint.py."""
        if are_finite(ran.vector):
            caller.trips = 0
            return ran
        unsure = ran.probes.doubted_results(ran.vector)
        ran = self._with_all_probes(caller, arguments, ran) if ran.probes.only_for_harm else ran
        is_due = bool(unsure) or ran.probes.met_a_check(ran.vector)
        caller.trips = caller.trips + 1 if is_due else 0
        results = (own for own, at in zip(ran.results, self.plan.program.body.results, strict=True) if at in unsure)
        joint = self._gatherer.gather([*arguments, *results], ran.vector, is_due=is_due)
        return ran._replace(joint=joint, unsure=unsure)

    def _with_all_probes(self, caller: Caller, arguments: Sequence[Any], ran: Ran) -> Ran:
        """A call that trips guard mode's check is made again."""
        plan, vouched_for = self.plan, ran.probes.finite(ran.vector, ())
        unsure = frozenset(position for position in plan.program.body.results if not vouched_for[position])
        again = plan.executable(plan.probes, caller.taps, plan.has_effects)(arguments)
        vector = plan.probes.corrected(again.vector, ran.probes, ran.vector)
        return again._replace(results=ran.results, vector=vector, unsure=unsure)

    def record(
        self, spot: Spot, caller: Caller, arguments: Sequence[Any], ran: Ran, notes: Notes, started: int
    ) -> None:
        context, session, duration = self._context, self._context.session, time.perf_counter_ns() - started
        records = [own or self._record_of(arguments[at], at, spot) for at, own in enumerate(notes.arguments)]
        records += caller.constants
        call = Call(session, context.events, caller.graph, [record.seq for record in records], caller.graph.all_finite)
        self._note_arguments(spot, records)
        taints, passes = self._look_into(caller, call, arguments, records, ran)
        call.write(duration)
        if caller.checks:
            caller.checks.call_ran(call.seq, ran)
        session.check_count += 1
        for _ in range(passes, ran.probes.passes(ran.vector)):
            context.pass_ended()
        if self.plan.roles.has_gradient:
            context.log_loss(ran.probes.first_input(self._loss, ran.vector) if self._loss else None)
        self.plan.figures.note(session, ran.probes, ran.vector, ran.squares)
        first = call.seq
        for record, position in zip(notes.results, self.plan.program.body.results, strict=True):
            record.seq = first + position
        for slot, taint in taints.items():
            context.records.spoil(ran.results[slot], taint)
        if taints or context.journal.is_armed or session.is_stopping or context.updates.is_unsettled:
            self._keep_old_state(spot, arguments, records, ran)

    def _keep_old_state(self, spot: Spot, arguments: Sequence[Any], records: list[ValueRecord], ran: Ran) -> None:
        context, roles, names = self._context, self.plan.roles, self.plan.program.argument_names
        for at in {*self._parameters, *itertools.compress(roles.updates, roles.returns_state)}:
            if at is not None and (taint := records[at].taint) and roles.has_gradient:
                context.taken_up(arguments[at], taint, records[at].parameter or names[at])
        is_update = roles.has_gradient or roles.has_optimizer or any(record.is_gradient for record in records)
        if is_update and context.journal.is_armed and not (spot.where.is_differentiated or spot.where.is_transposed):
            links = [(slot, at) for slot, at in roles.links if at < len(arguments)]
            context.journal.call_ran(arguments, ran.results, links, names)

    def _look_into(
        self, caller: Caller, call: Call, arguments: Sequence[Any], records: list[ValueRecord], ran: Ran
    ) -> tuple[dict[int, Taint], int]:
        """As `CallChecker.hold`."""
        tainted = [record for record in records if record.taint]
        for record in tainted:
            if record.taint and record.taint.is_spent(call.step):
                record.taint = None
        plan, is_finite = self.plan, are_finite(ran.vector) and not ran.unsure
        given, inputs = [*filter(None, map(_TAINT, tainted))], [*arguments, *plan.program.constants]
        has_suspect = any(map(is_suspect, given))
        if ran.probes.only_for_harm:
            if is_finite and (ran.joint or not has_suspect):
                caller.trips = 0
                if given:
                    self._checker.note_harmless(caller.graph, call, inputs, records, {})
                return {}, 1
            ran = self._with_all_probes(caller, arguments, ran)
        call.ran = self._which_ran(caller, ran)
        kept = self._hand_out(caller, call, ran)
        taints, passes = dict[int, Taint](), 1
        if not is_finite or given:
            with surveying(self._context.survey, plan, caller.graph, call, arguments, records, self._feeds_of(records)):
                taints, passes = self._checker.hold(caller.graph, caller.triage, call, inputs, records, ran, kept)
            has_suspect |= plan.probes.met_a_check(ran.vector)
        if not ran.joint:
            caller.trips = caller.trips + 1 if taints or has_suspect else 0
        return taints, passes

    def _record_of(self, value: Any, at: int, spot: Spot) -> ValueRecord:
        records = self._context.records
        return records.find(value) or records.enter(value, spot, f"{self._name}/{self.plan.program.argument_names[at]}")

    def _which_ran(self, caller: Caller, ran: Ran) -> list[bool] | None:
        counters = self.plan.probes.counters
        path = (ran.vector[counters] > 0).tobytes() if len(counters) > 1 else b""
        if path not in caller.ran:
            if len(caller.ran) >= _MOST_PATHS:
                caller.ran.clear()
            caller.ran[path] = self.plan.probes.ran(ran.vector, caller.taps.always | caller.taps.once)
        return caller.ran[path]

    def _note_arguments(self, spot: Spot, records: list[ValueRecord]) -> None:
        events, names = self._context.events, self.plan.program.argument_names
        for at in self._parameters:
            records[at].parameter = records[at].parameter or names[at]
        if self._is_model and not spot.where.is_transposed:
            events.add_feeds([(records[at].seq, names[at]) for at in self._feeds_of(records)])

    def _feeds_of(self, records: list[ValueRecord]) -> list[int]:
        feeds = [at for at in self._feeds if not records[at].parameter][:_MOST_FEEDS]
        return [at for at in feeds if records[at].seq is not None]

    def _hand_out(self, caller: Caller, call: Call, ran: Ran) -> dict[int, deque[Any]]:
        """Give the call the values that were asked for. Returns those that a replay would need."""
        kept: dict[int, deque[Any]] = {}
        for tapped in ran.tapped:
            for position in filter(caller.asked_for.__contains__, tapped.values):
                array = np.asarray(tapped.values[position])
                if position in self.plan.kept:
                    kept.setdefault(position, deque()).append(array)
                call.watched(position, array, self.plan.iteration(position, tapped.iterations))
        return kept


def _marks_of(plan: Plan) -> list[Marks]:
    program, roles, results = plan.program, plan.roles, []
    for slot in range(len(program.body.results)):
        name = None if (argument := roles.updates[slot]) is None else program.argument_names[argument]
        results.append(Marks(roles.returns_gradient[slot], name, name if roles.returns_state[slot] else None))
    return results


def _parameters_and_feeds(plan: Plan) -> tuple[list[int], list[int]]:
    """If the function returns gradients and no update, its parameters are the arguments that a gradient fits."""
    program, roles = plan.program, plan.roles
    state = set(itertools.compress(roles.updates, roles.returns_state))
    gradients = itertools.compress(program.body.results, roles.returns_gradient)
    shapes = set(map(program.shape, gradients)) if roles.has_gradient and not state else set()
    arguments = range(len(program.argument_names))
    parameters = {at for at in arguments if program.holds_floats(at) and program.shape(at) in shapes}
    return sorted(parameters), [at for at in arguments if at not in state and at not in parameters]
