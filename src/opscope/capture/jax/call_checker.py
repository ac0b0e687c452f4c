"""Looks into a call that was given or made something non-finite: replays it if need be, and checks for harm.

The real call has the last word. Harm that it did not show is not reported, and what it showed that a replay does not
is reported with no origin.
"""

import itertools
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from opscope.capture.arrays import values as array_ops
from opscope.capture.arrays.calls import Call, Graph
from opscope.capture.arrays.triage import Outcome, Triage, pattern_of
from opscope.capture.arrays.values import Array, non_finite, summarize
from opscope.capture.failures import in_one_line, pass_on_signal
from opscope.capture.jax import equations, joint, primitives
from opscope.capture.jax.context import Context
from opscope.capture.jax.instrument import Taps
from opscope.capture.jax.plan import Plan, Ran
from opscope.capture.jax.replay import BadLoss, Replay, Value
from opscope.capture.jax.value_records import ValueRecord, to_host
from opscope.capture.lineage import Fused
from opscope.capture.rules.expectations import note_lost
from opscope.capture.rules.runs import Operand, OpRun, Result, Taint, Traits
from opscope.capture.sites import Site
from opscope.recording.summary import FINITE, Summary
from opscope.recording.vocabulary import GapId, Harm, Phase

_MOST_PATTERNS = 64
_MOST_DIFFERENCES = 8


class CallChecker:
    """Callers hold the session's lock."""

    def __init__(self, context: Context, plan: Plan, name: str) -> None:
        self._context, self._plan, self._name = context, plan, name
        self._certain: dict[Hashable, list[bool | None]] = {}
        self._failure: str | None = None

    def hold(
        self,
        graph: Graph,
        triage: Triage,
        call: Call,
        inputs: Sequence[Any],
        records: Sequence[ValueRecord],
        ran: Ran,
        kept: dict[int, deque[Array]],
    ) -> tuple[dict[int, Taint], int]:
        """Returns the taints of the results by slot, and how many passes of a training loop have begun."""
        plan, follower, taints = self._plan, self._context.follower, self._given(graph, call, inputs, records, ran)
        pattern, discards = pattern_of(ran.vector, taints), self._context.harm.discards
        call.finite = self._what_is_certain(pattern, ran.vector, taints)
        if ran.unsure:
            call.finite = [None if at in ran.unsure and finite else finite for at, finite in enumerate(call.finite)]
        spoiled = self._spoiled_results(graph, call, ran)
        outcome = triage.recall(pattern)
        if outcome and _fits(outcome, spoiled) and not any(taint and taint.choice for taint in taints):
            call.finite = outcome.finite
            if outcome.discard:
                discards.repeat(outcome.discard, follower.clock.now())
            leaving = {slot: follower.carried(outcome.leaving[slot], result) for slot, result in spoiled.items()}
            self.note_harmless(graph, call, inputs, records, leaving)
            return leaving, 1
        is_due = bool(spoiled) or plan.probes.met_a_check(ran.vector)
        if ran.joint and not ran.joint.wholes:
            is_replayed = is_due  # which fails, and leaves what the real call showed
        else:
            is_due |= triage.may_hide_overflow(ran.vector, op_count := plan.op_runs(ran.vector))
            is_due |= any(map(is_suspect, taints))
            is_replayed = is_due or triage.take_optional_replay(op_count)
        if not is_replayed:
            self.note_harmless(graph, call, inputs, records, {})
            return {}, 1

        replay, discarded_before = Replay(self._context, plan, graph, call, ran.vector, kept), discards.of_step
        if len(plan.roles.losses) > 1 and plan.roles.can_turn_down:
            self._context.may_be_sampling()
        values = self._replay(replay, graph, inputs, taints, ran)
        if is_due and not ran.joint and (real := self._where_it_differs(replay, inputs, ran.vector)):
            lineage, was_finite = self._context.session.lineage, replay.finite
            replay, mark = Replay(self._context, plan, graph, call, ran.vector, real), lineage.mark()
            values = self._replay(replay, graph, inputs, taints, ran)
            for birth in lineage.born_since(mark):
                if (position := birth.seq - call.seq) in real and was_finite[position]:
                    birth.source.fused = Fused(None)
        call.finite = replay.finite
        leaving = {slot: self._taint_of(result, values[slot]) for slot, result in spoiled.items()}
        answers = {slot: value.taint for slot, value in enumerate(values) if value.taint and not value.taint.parts}
        self._check_choices(graph, call, replay, ran.vector)
        has_bad_loss = self._check_losses(graph, call, replay, ran.vector, leaving)
        if replay.losses and not has_bad_loss and self._has_moved(inputs, ran):
            discards.updated(is_zero=False)
        if plan.probes.skipped_gradient(ran.vector):
            discards.skipped()
        for slot, taint in leaving.items():
            self._check_state(slot, ran.results[slot], taint, inputs, records)
        if ran.joint and not self._failure and (has_bad_loss or any(map(is_suspect, leaving.values()))):
            text = (
                f"each process replayed all of {self._name}, so a rank does not say whose part of an array went wrong"
            )
            self._context.session.gap(GapId.JOINT_CALL, text, hides_harm=False)
        discard = None if discarded_before else discards.of_step
        is_open = (has_bad_loss and not discard) or any(
            plan.roles.updates[slot] is not None for slot in leaving if discard
        )
        has_suspect = is_open or bool(discard and replay.passes > 1) or bool(replay.discarded_losses)
        has_suspect |= any(map(is_suspect, answers.values()))
        triage.remember(
            pattern, Outcome(replay.finite, dict(leaving.items()), has_suspect, self._stored(taints), discard)
        )
        return answers | leaving, replay.passes

    def _given(
        self, graph: Graph, call: Call, inputs: Sequence[Any], records: Sequence[ValueRecord], ran: Ran
    ) -> list[Taint | None]:
        if not (ran.joint and ran.joint.wholes):
            return [record.taint for record in records]
        events = ((call.seq + position, graph.nodes[position].site) for position in self._plan.program.inputs)
        return [
            joint.exchanged(self._context.session, value, ran.whole(value), record.taint, event)
            for value, record, event in zip(inputs, records, events, strict=True)
        ]

    def _has_moved(self, inputs: Sequence[Any], ran: Ran) -> bool:
        """Whether the call took a step, after the trials that it turned down."""
        roles = self._plan.roles
        pairs = itertools.compress(zip(roles.updates, ran.results, strict=True), roles.returns_state)
        old_and_new = ((to_host(inputs[at]), to_host(result)) for at, result in pairs if at is not None)
        return any(old is None or new is None or not np.array_equal(old, new) for old, new in old_and_new)

    def _stored(self, taints: list[Taint | None]) -> set[Hashable]:
        """The NaNs in running totals. In training those are state, which only a replay checks."""
        updated = () if self._context.session.steps.has_trained else self._plan.roles.updates
        flows = (flow for at in updated if at is not None and (taint := taints[at]) for flow in taint.flows)
        return {flow.source.key for flow in flows if flow.summary.nan and not flow.source.is_deliberate}

    def _what_is_certain(self, pattern: Hashable, vector: Array, taints: list[Taint | None]) -> list[bool | None]:
        if pattern not in self._certain:
            if len(self._certain) >= _MOST_PATTERNS:
                self._certain.clear()
            bad = [at for at, taint in zip(self._plan.program.inputs, taints, strict=True) if taint and taint.parts]
            self._certain[pattern] = self._plan.probes.finite(vector, bad)
        return self._certain[pattern]

    def _spoiled_results(self, graph: Graph, call: Call, ran: Ran) -> dict[int, Result]:
        spoiled = {}
        for slot, position in enumerate(self._plan.program.body.results):
            if not call.finite[position] and (array := to_host(ran.whole(ran.results[slot]))) is not None:
                call.measure(position, array, summary := summarize(array))
                if summary.bad:
                    spoiled[slot] = Result(array, call.seq + position, graph.nodes[position].site, summary)
        return spoiled

    def note_harmless(
        self, graph: Graph, call: Call, inputs: Sequence[Any], records: Sequence[ValueRecord], leaving: dict[int, Taint]
    ) -> None:
        """With no replay to say how, a call that gave only finite results has still dealt with what it was given."""
        for position, value, record in zip(self._plan.program.inputs, inputs, records, strict=True):
            if record.taint and record.taint.parts and not leaving and not record.taint.flows[0].is_expected:
                event = seq, site = call.seq + position, graph.nodes[position].site
                operand = Operand("", to_host(value), record.taint, record.seq)
                run = OpRun(Traits(site.place.type), event, [operand], [Result(np.zeros(()), seq, site, FINITE)])
                note_lost(run, [None], array_ops)

    def _replay(
        self, replay: Replay, graph: Graph, inputs: Sequence[Any], taints: list[Taint | None], ran: Ran
    ) -> list[Value]:
        self._failure = ran.joint.obstacle if ran.joint else None
        if self._failure is None:
            try:
                with jax.transfer_guard("allow"), equations.on_one_device() if ran.joint else nullcontext():
                    return replay.run([*map(ran.whole, inputs)], taints)
            except Exception as error:
                pass_on_signal(error)
                self._failure = in_one_line(error)
        text = f"a call of {self._name} could not be replayed ({self._failure})"
        self._context.session.gap(GapId.REPLAY_FAILED, text, hides_harm=False)
        for position in self._plan.probes.bad(ran.vector)[:1]:
            self._failure += f"; the first value there whose sum was not finite is {graph.nodes[position].site.name}"
        return [Value(None, None)] * len(self._plan.program.body.results)

    def _where_it_differs(self, replay: Replay, inputs: Sequence[Any], vector: Array) -> dict[int, deque[Array]]:
        """The real values around the ops at which the replay parted from the real call, got by making the call again.

        The compiler fuses ops, which can move a difference to the other side of zero.
        """
        plan, program = self._plan, self._plan.program
        if plan.has_effects or plan.roles.training_loop or self._failure:
            return {}
        missed = [position for position in plan.probes.bad(vector) if replay.finite[position]]
        groups = [
            [at for at in (position, *op.inputs) if isinstance(at, int) and program.holds_floats(at)]
            for position in sorted({*missed, *replay.strays})[:_MOST_DIFFERENCES]
            if (op := program.makers[position]).block is program.body and op.equation
        ]
        if not groups:
            return {}
        again = plan.executable(plan.probes, Taps(frozenset().union(*groups)), False)(
            inputs[: len(program.argument_names)]
        )
        real = {position: np.asarray(value) for position, value in again.tapped[0].values.items()}
        # The others only passed on what they were given.
        births = [group for group in groups if not any(summarize(real[at]).bad for at in group[1:])]
        return {position: deque([real[position]]) for group in births for position in group}

    def _taint_of(self, real: Result, replayed: Value) -> Taint:
        if replayed.taint is None or not replayed.taint.parts:
            return self._unexplained(real.seq, real.site, real.summary)
        assert real.array is not None and replayed.array is not None
        is_same = np.array_equal(non_finite(real.array), non_finite(replayed.array))
        return replayed.taint if is_same else self._context.follower.carried(replayed.taint, real)

    def _unexplained(self, seq: int, site: Site, summary: Summary) -> Taint:
        reason = "is finite there when replayed op by op, so the compiler's own arithmetic made it"
        reason = f"could not be replayed ({self._failure})" if self._failure else reason
        doubt = f"it came from the compiled {self._name}, which {reason}"
        return self._context.follower.doubtful(Result(None, seq, site, summary), doubt)

    def _check_choices(self, graph: Graph, call: Call, replay: Replay, vector: Array) -> None:
        """The replay has reported those that it reproduced."""
        probes = self._plan.probes
        for op in (op for ops in probes.choices.values() for op in ops if op not in replay.choices):
            if primitives.traits_of(op.primitive).chooses and probes.met_nan(op, vector) and not op.where.is_allowed:
                seq, site = call.seq + op.outputs[0], graph.nodes[op.outputs[0]].site
                flow = self._unexplained(seq, site, Summary(1, 0, 0)).flows[0]
                harm, target = self._context.harm, site.place.type.op
                harm.report(Harm.CHOICE, flow, (seq, site), stops=True, target=target)

    def _check_losses(self, graph: Graph, call: Call, replay: Replay, vector: Array, leaving: dict[int, Taint]) -> bool:
        """Returns whether one was bad, and was more than a trial."""
        plan, harm, is_bad = self._plan, self._context.harm, False
        left = [flow for taint in leaving.values() for flow in taint.flows]
        for op in plan.roles.losses:
            total = plan.probes.first_input(op, vector)
            if np.isfinite(total) or op.where.is_allowed:
                continue
            found = [loss for loss in replay.losses.values() if loss.op is op]
            for loss in found:
                taint_sources = {flow.source for flow in loss.taint.flows}
                has_left = any(flow.source in taint_sources or not flow.source.is_deliberate for flow in left)
                if has_left or not self._was_a_trial(loss):
                    harm.loss(loss.taint, loss.size, loss.event)
                    is_bad = True
            if found or op in replay.discarded_losses:
                continue
            if self._failure and plan.roles.can_turn_down and not any(plan.roles.returns_state[at] for at in leaving):
                text = f"{self._name} may have turned down a non-finite loss, which only a replay could tell"
                self._context.session.gap(GapId.REPLAY_FAILED, text, hides_harm=True)
                continue
            is_a_sum = op.block.parent is not None or plan.program.avals[op.outputs[0]].shape
            if (np.isnan(total) or not is_a_sum) and plan.program.dtype(op.outputs[0]) != "float64":
                event = call.seq + op.outputs[0], graph.nodes[op.outputs[0]].site
                harm.loss(self._unexplained(*event, summarize(np.array(total))), 1, event)
                is_bad = True
        if is_bad and any(plan.roles.returns_state) and not self._context.updates.will_be_tested:
            harm.update_begins()
        return is_bad

    def _was_a_trial(self, loss: BadLoss) -> bool:
        """A line search or a sampler tries points where the objective is not finite, and turns them down."""
        plan, source = self._plan, loss.op.inputs[0]
        is_read = isinstance(source, int) and plan.program.makers[source] in plan.roles.used
        is_training = plan.roles.has_optimizer and not loss.op.where.is_in_optimizer
        return (is_read or plan.roles.can_turn_down or loss.taint.flows[0].source.was_harmless) and not is_training

    def _check_state(
        self, slot: int, result: Any, taint: Taint, inputs: Sequence[Any], records: Sequence[ValueRecord]
    ) -> None:
        plan, context, flow = self._plan, self._context, taint.flows[0]
        if (argument := plan.roles.updates[slot]) is None or not context.session.steps.has_trained:
            return
        name, event = records[argument].parameter or plan.program.argument_names[argument], (flow.seq, flow.site)
        is_update = plan.roles.phase(plan.program.body.results[slot]) == Phase.OPTIMIZER
        if is_update and plan.roles.has_gradient and not (flow.is_scaled or context.updates.will_be_tested):
            context.harm.state(taint, None, event, name, is_copy=False)
        elif is_update or (records[argument].parameter and any(record.is_gradient for record in records)):
            if not records[argument].is_gradient:
                context.updates.add(result, taint, name)
        elif records[argument].updates == plan.program.argument_names[argument] and not flow.is_scaled:
            context.updates.carried(result, taint, name)
            if name in context.harm.spoilt_state:
                context.journal.given(result, name, inputs[argument])


def is_suspect(taint: Taint | None) -> bool:
    if taint is None:
        return False
    flows = [*taint.flows, *(test.flow for test in taint.tests)]
    return taint.choice is not None or any(not flow.source.is_deliberate for flow in flows)


def _fits(outcome: Outcome, spoiled: dict[int, Result]) -> bool:
    """The same results are spoiled in the same way. A sum of both infinities would hide a new NaN."""
    return outcome.leaving.keys() == spoiled.keys() and all(
        bool(result.summary.nan) == any(flow.summary.nan for flow in outcome.leaving[slot].flows)
        for slot, result in spoiled.items()
    )
