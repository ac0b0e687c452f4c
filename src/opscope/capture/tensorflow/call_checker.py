"""After a call has run: records it, replays it if that is due, and passes on the history of what leaves it."""

import functools
import math
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from opscope.capture.arrays.damage import is_damage
from opscope.capture.arrays.triage import Outcome, Triage, pattern_of
from opscope.capture.arrays.values import Array, are_finite, summarize
from opscope.capture.failures import in_one_line, pass_on_signal
from opscope.capture.rules.runs import Event, Result, Taint
from opscope.capture.tensorflow import figures, ops
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.passes import Passes
from opscope.capture.tensorflow.plan import Plan, Value, Variable
from opscope.capture.tensorflow.probes import Probes
from opscope.capture.tensorflow.replay import CannotReplay, Cell, Refusal, Replay
from opscope.capture.tensorflow.reports import Report, Watched
from opscope.capture.tensorflow.tensors import ValueRecord, numbers_in, read_variable
from opscope.recording.summary import Summary
from opscope.recording.vocabulary import GapId

_NO_DRAWS = "the random numbers of a loop under XLA or in a session cannot be kept for a replay"
_NOT_REPRODUCED = "a replay of the call did not make it again, as when only the optimised or compiled graph does"
_CHANGING_MASK = "{} holds a mask that changes from step to step, and guard mode cannot tell what else has joined it"

_Leaver = tuple[Hashable, Value, Array | None]


@dataclass(slots=True)
class Ran:
    """One real call. A result may be None where it was not seen."""

    report: Report
    arguments: list[Any]
    known: list[ValueRecord]
    results: list[Any]
    handles: list[Any]  # by the slot of a variable. In a function these two are `arguments` and `known` again
    states: list[ValueRecord]
    watched: list[Watched] = field(default_factory=list)
    duration: int | None = None
    is_suspect: bool = False  # it needs a replay, whatever came of others with such probes
    before: dict[Variable, Any] = field(default_factory=dict)  # the state after a loop's last good step


class CallChecker:
    """One for each plan. Callers hold the session's lock."""

    def __init__(self, context: Context, plan: Plan) -> None:
        self._context, self._plan, self._probes, self._triage = context, plan, Probes(plan), Triage(context.session)
        self.last_seq = 0  # of the latest call's first position
        self.replays_always = any(value.is_wanted and value.is_replayed for value in plan.values)
        self._sent = [given.cell for op in plan.collectives if (given := op.inputs[0]) and given.cell is not None]
        self._wanted_arguments = [(at, value) for at, value in enumerate(plan.top.own_arguments) if value.is_wanted]

    def check(self, ran: Ran) -> list[tuple[int | None, Taint | None]]:
        """Returns the event and the taint of each result."""
        plan, probes = self._plan, ran.report.probes
        assert probes is not None
        given = ran.known if ran.states is ran.known else ran.known + ran.states
        for known in given:
            if known.taint and known.taint.is_spent(self._context.session.steps.current):
                known.taint = None
        taints = [known.taint for known in given]
        leaving: dict[Hashable, Taint] = {}
        self._context.session.check_count += 1
        had_fault = self._context.session.has_fault
        if self._sent and not np.isfinite(probes[self._sent]).all():
            ran.is_suspect = True  # only a replay notes what was sent, which another worker may need
        is_plain = not (any(taints) or plan.has_bad_constant or self.replays_always or ran.is_suspect)
        if is_plain and are_finite(probes):
            passes = self._open(ran, probes, plan.graph.all_finite)
        elif outcome := self._recall(pattern := pattern_of(probes, taints), ran, probes):
            passes = self._open(ran, probes, outcome.finite)
            leaving = self._carried(ran, passes, outcome)
            if outcome.discard:
                self._context.harm.discards.repeat(outcome.discard, self._context.clock.now())
        elif self._may_matter(ran, probes) or self._takes_optional_replay(probes):
            passes, outcome = self._replayed(ran, probes)
            self._triage.remember(pattern, outcome)
            leaving = outcome.leaving
        else:
            passes = self._open(ran, probes, self._probes.health(probes))
        passes.close(ran.duration)
        self._log_loss(probes, passes)
        first = self.last_seq = passes.call.seq
        if plan.gauges:
            plan.gauges.read(first, functools.partial(self._handed_out, ran.report, probes))
        writes = self._probes.last_writes(probes)
        if leaving or not self._context.journal.is_idle or self._context.session.has_fault:
            self._keep_old_values(ran, writes, leaving, is_fault=self._context.session.has_fault and not had_fault)
        for variable, written in writes.items():
            known = ran.states[variable.slot]
            known.seq = first + written.position
            if known.taint or leaving:
                self._pass_on(variable, known, leaving.get(variable), (known.seq, written.site))
        return [
            (first + value.position if value else None, leaving.get(at)) for at, value in enumerate(plan.top.results)
        ]

    def explain_failure(self, ran: Ran) -> None:
        """The call raised, and brought nothing back. Look for an op that refused a non-finite value."""
        plan = self._plan
        unknown: list[bool | None] = [None] * len(plan.values)
        passes = Passes(self._context, plan, [known.seq for known in ran.known], unknown, None, None, 1, ())
        try:
            self._replay(ran, passes, failed=True).run(ran.report, self._arguments(ran))
        except Refusal:
            pass  # which has been reported
        finally:
            visited = set(passes.call.visited)
            passes.call.ran = [position in visited or not value.is_float for position, value in enumerate(plan.values)]
            passes.close(None)

    def _handed_out(self, report: Report, probes: Array, position: int) -> Array | None:
        value = self._plan.values[position]
        return numbers_in(report.held.get(value)) if probes[value.body.cells.start] else None

    def _pass_on(self, variable: Variable, known: ValueRecord, taint: Taint | None, event: Event) -> None:
        if taint:
            self._context.note_taint(taint)
        elif known.taint:
            self._context.tracker.wrote(variable.name, known, None, known.taint, event)
        known.taint = taint

    def _keep_old_values(
        self, ran: Ran, writes: dict[Variable, Value], leaving: dict[Hashable, Taint], *, is_fault: bool
    ) -> None:
        """A call that fails in training, or spoils a variable, is undone whole. A session's cannot be."""
        journal = self._context.journal
        is_update = is_fault and (bool(self._plan.passes) or any(is_damage(leaving.get(own)) for own in writes))
        if is_update:
            journal.update_failed()
        for variable, value in writes.items():
            handle, known = ran.handles[variable.slot], ran.states[variable.slot]
            if variable.argument is not None and handle is not None:
                before = ran.before.get(variable, ran.report.old_values.get(variable))
                is_part = is_update or not ops.is_assignment(value.site.place.type.op)
                journal.wrote(known, handle, before, leaving.get(variable), is_update=is_part)

    def _open(self, ran: Ran, probes: Array, finite: list[bool | None]) -> Passes:
        own = [Watched(value, ran.arguments[at], None, 0) for at, value in self._wanted_arguments if not value.is_kept]
        shapes, count = self._probes.shapes(probes), self._probes.passes(probes)
        seqs = [known.seq for known in ran.known]
        return Passes(
            self._context, self._plan, seqs, finite, self._probes.ran(probes), shapes, count, own + ran.watched
        )

    def _log_loss(self, probes: Array, passes: Passes) -> None:
        if self._plan.passes:
            loss = self._plan.loss
            cell = loss.cell if loss and passes.count == 1 and loss.shape == () else None
            self._context.session.log_step(None if cell is None else probes.item(cell))
        if passes.count == 1:
            figures.note_call(self._context.session, self._plan, probes)

    def _must_replay(self, ran: Ran) -> bool:
        taints = (ran.states[own.slot].taint for own in self._plan.variables if self._context.harm.spoilt_state)
        may_use_spoilt = any(map(is_damage, taints))
        return self.replays_always or ((ran.is_suspect or may_use_spoilt) and not self._context.session.has_fault)

    def _recall(self, pattern: Hashable, ran: Ran, probes: Array) -> Outcome | None:
        """The outcome of an earlier replay, if it will do for this call."""
        if (outcome := self._triage.recall(pattern)) is None or self._must_replay(ran):
            return None
        if not self._plan.top.reports and any(at not in outcome.leaving for at in self._spoiled_results(ran)):
            return None  # its sum overflowed last time, and now its elements do
        has_changed = self._plan.top.is_guarded and any(
            array is not None and self._may_hide_a_birth(outcome.leaving[key], summarize(array))
            for key, _, array in self._leavers(ran, outcome.leaving)
        )
        return None if has_changed and self._triage.take_optional_replay(self._probes.op_count(probes)) else outcome

    def _may_hide_a_birth(self, replayed: Taint, now: Summary) -> bool:
        """Guard mode's few sums look the same when a computed infinity joins a mask. Only the counts differ."""
        is_mask = bool(replayed.parts) and replayed.is_deliberate
        return self._plan.top.is_guarded and is_mask and replayed.flows[0].summary[:3] != now[:3]

    def _may_matter(self, ran: Ran, probes: Array) -> bool:
        """Whether something that is not finite may have met a check for harm, or left the call."""
        if self._triage.may_hide_overflow(probes, self._probes.op_count(probes)) or self._probes.skipped_gradient(
            probes
        ):
            return True
        if self._must_replay(ran) or any(value.is_checked for value in self._probes.bad(probes)):
            return True
        if self._spoiled_results(ran) or any(own and own.dtype_name == "variant" for own in self._plan.top.results):
            return True
        return any(ran.states[variable.slot].taint for variable in self._plan.variables if variable.is_written)

    def _takes_optional_replay(self, probes: Array) -> bool:
        has_no_lead = self._plan.top.is_guarded and np.isfinite(probes).all()
        return not has_no_lead and self._triage.take_optional_replay(self._probes.op_count(probes))

    def _spoiled_results(self, ran: Ran) -> list[int]:
        """Only a result whose sum is bad has to be fetched."""
        assert ran.report.probes is not None
        health, results = self._probes.health(ran.report.probes), zip(self._plan.top.results, ran.results, strict=True)
        unsure = ((at, own) for at, (value, own) in enumerate(results) if value and not health[value.position])
        return [at for at, own in unsure if (array := numbers_in(own)) is not None and summarize(array).bad]

    def _leavers(self, ran: Ran, among: Container[Hashable] | None = None) -> Iterator[_Leaver]:
        """The results by their index, and the variables that were written."""
        for at, (value, tensor) in enumerate(zip(self._plan.top.results, ran.results, strict=True)):
            if value and (among is None or at in among):
                yield at, value, numbers_in(tensor)
        for variable, value in self._plan.last_writes.items():
            if among is None or variable in among:
                yield variable, value, read_variable(ran.handles[variable.slot], variable.dtype)

    def _carried(self, ran: Ran, passes: Passes, outcome: Outcome) -> dict[Hashable, Taint]:
        leaving = {}
        for key, value, array in self._leavers(ran, outcome.leaving):
            taint = outcome.leaving[key]
            if array is None or not taint.parts:
                leaving[key] = taint
            elif (summary := summarize(array)).bad:
                result = Result(array, passes.call.seq + value.position, value.site, summary)
                leaving[key] = self._context.follower.carried(taint, result)
                if self._may_hide_a_birth(taint, summary):
                    leaving[key].flows[0].doubt = _CHANGING_MASK.format(value.site.name)
        return leaving

    def _replayed(self, ran: Ran, probes: Array) -> tuple[Passes, Outcome]:
        session, plan, health = self._context.session, self._plan, self._probes.health(probes)
        harm = self._context.harm
        discarded_before = harm.discards.of_step
        # In a loop over steps, those before the first to go bad were healthy.
        passes = self._open(ran, probes, plan.graph.all_finite if self._probes.passes(probes) > 1 else health)
        replay, reason, cells = self._replay(ran, passes, failed=False), _NOT_REPRODUCED, list[Cell]()
        try:
            cells = replay.run(ran.report, self._arguments(ran))
            reason, is_whole = (_NO_DRAWS, False) if replay.lacks_draws else (reason, True)
        except Exception as error:
            pass_on_signal(error)
            detail = f"its replay failed ({in_one_line(error)})"
            reason, is_whole = str(error) if isinstance(error, CannotReplay) else detail, False
        passes.finite, ran.before = health, replay.before
        bad = self._probes.bad(probes)
        doubt = f"it was inside {plan.top.listing.name}, and {reason}{_first_suspect(bad, probes)}"
        leaving: dict[Hashable, Taint] = {}
        shadows: dict[Hashable, Cell] = dict([*enumerate(cells), *replay.variables.items()])
        for key, value, array in self._leavers(ran):
            shadow = shadows.get(key)
            if taint := replay.adopt(shadow.taint if shadow else None, array, value, doubt):
                leaving[key] = taint
                if isinstance(key, Variable) and taint.parts and taint.flows[0].doubt:
                    event = passes.call.seq + value.position, value.site
                    self._context.tracker.wrote(key.name, ran.states[key.slot], taint, None, event)
        for value in (value for value in bad if value.is_checked and value not in replay.explained):
            self._unexplained(passes, value, float(probes[value.cell]), doubt, is_whole=is_whole)
        if self._probes.skipped_gradient(probes):
            harm.discards.skipped()
        if replay.updates:
            harm.update_begins()
        discard = None if discarded_before or passes.count > 1 or harm.spoilt_state else harm.discards.of_step
        if discard and not plan.gradient_writes:
            self._context.may_be_sampling()
        if plan.top.reports:  # missing data that passes through a dataset's function is known again from its source
            leaving = {key: own for key, own in leaving.items() if isinstance(key, Variable) or not own.is_deliberate}
        found, sums = replay.explained, set(bad)
        finite = [
            False if value in found else None if value in sums or not is_whole else plan.graph.all_finite[at]
            for at, value in enumerate(plan.values)
        ]
        stored = _stored_nans(plan, ran)
        rewritten = {value for variable, value in plan.last_writes.items() if variable in stored}
        meets_nan = any(value.is_checked and math.isnan(probes[value.cell]) for value in sums - rewritten)
        may_have_skipped = any(value.losses or (value.is_checked and value.is_gradient) for value in sums & found)
        is_about_to_overflow = any(value in sums and value not in found for value in plan.last_writes.values())
        is_open = (meets_nan or may_have_skipped) and not discard
        is_suspect = (is_open or is_about_to_overflow) and not session.has_fault
        return passes, Outcome(finite if is_whole else health, leaving, is_suspect, set(stored.values()), discard)

    def _unexplained(self, passes: Passes, value: Value, total: float, doubt: str, *, is_whole: bool) -> None:
        """A check for harm saw a bad sum that the replay did not. Only that of a scalar cannot be an overflow."""
        if value.losses and value.shape == () and not value.body.is_repeated:
            follower, first, mark = self._context.follower, passes.call.seq, value.losses[0]
            taint = follower.doubtful(
                Result(None, first + value.position, value.site, summarize(np.array(total))), doubt
            )
            self._context.check_loss(taint, 1, (first + mark.position, mark.site))
        elif not is_whole or math.isnan(total):
            self._context.session.gap(
                GapId.REPLAY_FAILED,
                f"{value.site.name} may not be finite, but {doubt}",
                hides_harm=True,
                key=self._plan,
            )

    def _replay(self, ran: Ran, passes: Passes, *, failed: bool) -> Replay:
        states = ((variable, ran.states[variable.slot]) for variable in self._plan.variables)
        variables = {own: Cell(ran.handles[own.slot], known.taint, known.seq, known) for own, known in states}
        return Replay(self._context, self._plan, passes, variables, failed=failed)

    def _arguments(self, ran: Ran) -> list[Cell]:
        return [Cell(tensor, known.taint) for tensor, known in zip(ran.arguments, ran.known, strict=True)]


def _stored_nans(plan: Plan, ran: Ran) -> dict[Variable, Hashable]:
    """The key of the taint source in each variable that held a computed NaN before the call."""
    taints = ((variable, ran.states[variable.slot].taint) for variable in plan.variables)
    flows = {variable: taint.flows[0] for variable, taint in taints if taint and taint.parts}
    return {own: flow.source.key for own, flow in flows.items() if flow.summary.nan and not flow.source.is_deliberate}


def _first_suspect(bad: list[Value], probes: Array) -> str:
    suspects = [value for value in bad if math.isnan(probes[value.cell])] or bad
    if not suspects:
        return ""
    site = suspects[0].site
    frame = site.place.stack.user_frame or site.place.stack.library_frame
    line = f", {PurePath(frame.file.path).name}:{frame.position[0]}" if frame else ""
    # In a loop the sums of all iterations are added up, so they show no order.
    return f"; look at {'the loop around' if suspects[0].body.is_repeated else 'the op'} {site.node}{line}"
