"""Decides what is harm, and when. docs/how-it-works.md has the table that this carries out.

Most harm is first only *pending*, since the program may yet test for the value and discard it, or repair it.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from opscope.capture.lineage import Flow, by_blame
from opscope.capture.moment import Clock
from opscope.capture.rules import reactions
from opscope.capture.rules.discards import Discards, Seen
from opscope.capture.rules.endings import Endings
from opscope.capture.rules.reactions import CodeTest, Reaction
from opscope.capture.rules.returns import Returns
from opscope.capture.rules.runs import Array, ArrayOps, Event, NanTest, Operand, OpRun, Taint, Traits, flows_in, size
from opscope.capture.sites import Place
from opscope.capture.stacks import Stack, is_constructing
from opscope.recording.vocabulary import Cause, Harm, Kind, Phase

_LEAST_STALL, _STOPPING_STALL = 8, 100
_MOST_STEPS_PENDING = 64
_MOST_PENDING = 64
_ANY = frozenset(Harm)

# A use that is no op gets its event only if it proves to need one.
LateEvent = Event | Callable[[], Event]


class Incident(NamedTuple):
    kind: Harm
    flow: Flow
    event: Event
    step: int
    stops: bool
    target: str | None = None


class Host(Protocol):
    """What the checks need of the recording."""

    @property
    def op_count(self) -> int: ...

    def harm_found(self, incident: Incident) -> None: ...

    def discarded(self, test: CodeTest, flow: Flow) -> None: ...

    def update_lost(self, step: int) -> None: ...

    def is_in_training_loop(self, stack: Stack) -> bool: ...


class HarmChecks:
    def __init__(self, host: Host, clock: Clock, ops: ArrayOps) -> None:
        self.returns = Returns(ops)
        self.discards = Discards(host.discarded, host.update_lost, host.is_in_training_loop)
        self._host, self._clock, self._ops, self._endings = host, clock, ops, Endings()
        self._pending: dict[object, Incident] = {}  # in the order in which they came
        self._confirmed: Container[Harm] = _ANY
        self._found: Callable[[Incident], None] = host.harm_found

    @contextmanager
    def only(self, confirmed: Container[Harm], withhold: Callable[[Incident], None]) -> Iterator[None]:
        """For a replay, which may go wrong in other ways than the program did. It must `release` what it is given."""
        self._confirmed, self._found = confirmed, withhold
        try:
            yield
        finally:
            self._confirmed, self._found = _ANY, self._host.harm_found

    def to_rewind(self) -> Callable[[], None]:
        """What makes it forget the harm that is held from now on, for a replay that is to be made again."""
        pending = dict(self._pending)
        return lambda: setattr(self, "_pending", pending)

    def release(self, incident: Incident) -> None:
        self._host.harm_found(incident)

    def report(self, kind: Harm, flow: Flow, event: LateEvent, *, stops: bool, target: str | None = None) -> None:
        """Harm that nothing can make good. If it ends the run, what is pending has had its chance, and came first."""
        if incident := self._incident(kind, flow, event, stops, target):
            if stops:
                self._settle(_ANY, is_update=kind in (Harm.GRADIENT, Harm.STATE))
            self._found(incident)

    def before_op(self, traits: Traits, operands: Sequence[Operand], place: Place, event: LateEvent) -> None:
        """A choice is checked before it is made, since sampling from NaN fails, or kills a GPU's context."""
        kind = traits.type.kind
        if kind == Kind.VIEW or place.phase == Phase.BACKWARD:
            return
        only_looks = traits.copies or traits.masks or traits.is_test or traits.is_comparison or kind == Kind.CLAMP
        for operand in operands:
            if operand.taint:
                self._check_indices(operand.taint)
                if not (only_looks or operand.is_written or operand.array is None or kind == Kind.READ):
                    self._state_is_used(operand.taint)
        flow = self._nan_in(operands) if traits.chooses else None
        if flow and not flow.is_scaled and flow.source.cause != Cause.ALLOWED:
            self.report(Harm.CHOICE, flow, event, stops=True, target=traits.type.op)

    def picked_among(self, run: OpRun) -> Flow | None:
        """The NaN that the op picked indices among, which is harm once they are used."""
        flow = self._nan_in(run.operands) if run.traits.picks and run.event[1].place.phase != Phase.BACKWARD else None
        return flow if flow and not flow.is_scaled and not flow.source.is_deliberate else None

    def after_op(self, run: OpRun, tests: list[NanTest], masked: list[tuple[Flow, Operand]]) -> None:
        place, moment = run.event[1].place, self._clock.now()
        for operand in run.operands if run.traits.type.kind == Kind.READ else ():
            if operand.taint and operand.array is not None:
                self.read_out(operand.taint, operand.array, place.stack, run.event, run.traits.type.op)
        for flow in (test.flow for test in tests if test.flow.is_unintended and not test.flow.is_scaled):
            if code := reactions.of_test(place.stack):
                self._tested(Seen(flow, run.event, code, moment))
        # To compare a loss with a limit, or with that of the last sample, is to test it too.
        may_ask = place.phase != Phase.BACKWARD and not (run.traits.is_test or run.traits.is_comparison)
        asks = may_ask and any(_is_answer(result.array, self._ops) for result in run.results)
        for flow in flows_in(run.operands) if asks and self._pending_of(Harm.LOSS) else ():
            if code := reactions.at(place.stack):
                self.discards.compared(Seen(flow, run.event, code, moment))
        # A derivative has masks of its own, which are not the program's.
        for flow, operand in masked if place.forward is None else ():
            if flow.is_gradient and not flow.is_scaled and (code := reactions.at(place.stack)):
                is_skip = size(operand.array) > 1 and any(_is_answer(own.array, self._ops) for own in run.operands)
                is_whole = None if is_skip else flow.summary.bad >= size(operand.array)
                self.discards.masked(Seen(flow, run.event, code, moment), is_whole=is_whole)

    def loss(self, taint: Taint, count: int, event: LateEvent, *, is_scaled: bool = False) -> None:
        """A backward pass begins from `count` numbers."""
        flows = [flow for flow in taint.flows if not flow.is_scaled and flow.source.cause != Cause.ALLOWED]
        if count > 1:
            flows = [flow for flow in flows if not flow.source.is_deliberate]  # the seed gradient may leave a mask out
        if flows:
            self._hold((Harm.LOSS, flows[0].source.key), Harm.LOSS, flows[0], event, stops=not is_scaled)

    def update_begins(self) -> None:
        """One that looks at no gradient before it uses it, so that nothing can be discarded any more."""
        if self._pending:
            self._settle([Harm.LOSS], only_stops=True)

    def gradients(self, flows: Iterable[Flow], event: LateEvent, target: str) -> None:
        """Such an update is about to use them."""
        if flow := next((flow for flow in flows if flow.source.cause != Cause.ALLOWED), None):
            self.report(Harm.GRADIENT, flow, event, stops=True, target=target)

    def state(
        self,
        taint: Taint | None,
        before: Taint | None,
        event: Event | None,
        target: str,
        *,
        is_copy: bool,
        is_update: bool = False,
        identity: Hashable = None,
    ) -> None:
        """A parameter or other state now has `taint`, by assignment (`is_copy`) or by arithmetic.

        With no `event`, each flow stands for its own writing. `identity` tells apart state of one name.
        """
        key = Harm.STATE, target, identity
        flows, held = taint.flows if taint else [], self._pending.get(key)
        if held and not any(link.source is held.flow.source for flow in flows for link in flow.history()):
            del self._pending[key]
        old = {flow.source.key: flow for flow in (before.possible_flows if before else ())}
        for flow in flows:
            was, where = old.get(flow.source.key), event or (flow.seq, flow.site)
            if (was is None or (flow.summary.nan and not was.summary.nan)) and self._spoils(
                flow, where, is_copy=is_copy
            ):
                if is_update or flow.is_gradient or where[1].place.phase == Phase.OPTIMIZER:
                    return self.report(Harm.STATE, flow, where, stops=True, target=target)
                return self._hold(key, Harm.STATE, flow, where, stops=True, target=target)

    @property
    def spoilt_state(self) -> list[str]:
        """What the program has yet to use or repair. An adapter tells `state` of each write to it."""
        return [incident.target or "" for incident in self._pending_of(Harm.STATE)] if self._pending else []

    def spoils_if_assigned(self, flow: Flow) -> bool:
        """A tensor with only -inf does not: that is how masks and log-zeros are stored."""
        is_start = flow.source.is_initial and self._clock.now().has_begun
        return bool(flow.summary.nan or flow.summary.pos_inf) and not (flow.source.is_deliberate or is_start)

    def saving(self) -> None:
        self._settle([Harm.STATE])

    def read_out(self, taint: Taint, array: Array, stack: Stack, event: LateEvent, name: str) -> None:
        moment, op_count = self._clock.now(), self._host.op_count
        self._check_indices(taint)
        for test in (test for test in taint.tests if test.flow.is_unintended):
            own = reactions.of_test(test.event[1].place.stack)
            reaction = own.reaction if own and own.reaction is not Reaction.MASKS else reactions.of_answer(stack)
            if reaction is Reaction.LEAVES or self._ops.dtype_of(array) == "bool":
                self._endings.found(test, reaction, moment, op_count)
        if not (flows := [flow for flow in taint.flows if not flow.source.is_deliberate]):
            return
        if name != "print":
            self.returns.left(flows[0], array, moment.step)
        if flow := next((flow for flow in flows if not flow.is_scaled), None):
            event = _made(event)
            self._hold((Harm.READ_OUT, flow.source.key), Harm.READ_OUT, flow, event, stops=False, target=name)
            if code := reactions.of_read_out(stack):
                self._endings.found(
                    NanTest(flow, event, size(array) == 1, moment.step), code.reaction, moment, op_count
                )
                self._tested(Seen(flow, event, code, moment))

    def overflow_vanished(self, flow: Flow, event: Event) -> None:
        target = event[1].place.type.op
        self._hold((Harm.OVERFLOW, flow.source.key), Harm.OVERFLOW, flow, event, stops=False, target=target)

    def refused(self, flows: Iterable[Flow], event: Event) -> None:
        """The program ended in an error of an op that would not take one of these."""
        if flow := next((flow for flow in flows if flow.is_unintended), None):
            self.report(Harm.ERROR, flow, event, stops=True, target=event[1].place.type.op)

    def step_ended(self, may_yet_be_tested: Callable[[], bool] = lambda: False) -> None:
        """A loss waits for longer if its gradients are being accumulated, or are moving a sampler's proposal."""
        moment = self._clock.now()
        if self._pending:
            self._pending = {key: own for key, own in self._pending.items() if not _is_start(own)}
            losses = [incident for incident in self._pending_of(Harm.LOSS) if incident.stops]
            untested = [incident for incident in losses if not self.discards.covers_loss(incident.flow)]
            if untested and moment.step - untested[0].step < _MOST_STEPS_PENDING and may_yet_be_tested():
                return
            self._settle([Harm.LOSS, Harm.READ_OUT, Harm.OVERFLOW])
        self.discards.step_ended(moment)
        self._check_stall(_STOPPING_STALL)

    def program_ended(self, failure: BaseException | None) -> None:
        moment = self._clock.now()
        if test := self._endings.cause(failure, moment, self._host.op_count):
            self._settle(_ANY, is_update=True)
            self.report(Harm.ERROR, test.flow, test.event, stops=True)
        self._settle(_ANY, is_last=True)
        self.discards.step_ended(moment)
        self._check_stall(_LEAST_STALL)

    def _pending_of(self, kind: Harm) -> list[Incident]:
        return [incident for incident in self._pending.values() if incident.kind == kind]

    def _incident(self, kind: Harm, flow: Flow, event: LateEvent, stops: bool, target: str | None) -> Incident | None:
        moment = self._clock.now()
        if kind not in self._confirmed or moment.is_allowed:
            return None
        event = _made(event)
        return Incident(kind, flow, event, flow.step if event[0] == flow.seq else moment.step, stops, target)

    def _hold(
        self, key: object, kind: Harm, flow: Flow, event: LateEvent, *, stops: bool, target: str | None = None
    ) -> None:
        held = self._pending.get(key)
        is_replaced = held is not None and held.flow.source.is_discarded and kind != Harm.STATE
        has_room = len(self._pending) < _MOST_PENDING or kind == Harm.LOSS
        if ((held is None and has_room) or is_replaced) and (
            incident := self._incident(kind, flow, event, stops, target)
        ):
            self._pending[key] = incident

    def _settle(
        self, kinds: Container[Harm], *, is_update: bool = False, only_stops: bool = False, is_last: bool = False
    ) -> None:
        """Report or drop what is pending. A loss that was tested is still harm if an update went on to use it."""
        due = {key: own for key, own in self._pending.items() if own.kind in kinds and (own.stops or not only_stops)}
        losses, covers = (own for own in due.values() if own.kind == Harm.LOSS), self.discards.covers_loss
        covered = {own for own in losses if covers(own.flow, is_trained_on=only_stops or not own.stops)}
        for key, incident in due.items():
            if incident.kind == Harm.LOSS:
                is_harm = is_update or incident not in covered
            elif incident.kind == Harm.STATE:
                # What a program that never runs a model puts into one is its result, and not a start.
                is_start = _is_start(incident) and not (is_last and not self._clock.now().has_begun)
                is_harm = not (is_start or (is_last and incident.flow.source.masked_by))
            else:
                is_harm = not self.discards.covers(incident.flow)
            if is_harm or not (only_stops or (incident.kind == Harm.STATE and not is_last)):
                del self._pending[key]
            if is_harm:
                self._found(incident)

    def _tested(self, seen: Seen) -> None:
        self.discards.tested(seen)
        self._check_stall(_STOPPING_STALL)

    def _check_stall(self, least: int) -> None:
        if (stall := self.discards.stall) and stall.length >= least:
            first, self.discards.stall = stall.first, None
            incident = Incident(Harm.STALL, first.flow, first.event, first.moment.step, True, str(stall.length))
            self._found(incident)

    def _state_is_used(self, taint: Taint) -> None:
        spoilt = [incident.flow for incident in self._pending_of(Harm.STATE)]
        if spoilt and any(link in spoilt for flow in taint.flows for link in flow.history()):
            self._settle([Harm.STATE])

    def _spoils(self, flow: Flow, event: Event, *, is_copy: bool) -> bool:
        """What a constructor makes is a start, and so is an infinity from before the first step."""
        source, summary, has_begun = flow.source, flow.summary, self._clock.now().has_begun
        if source.is_deliberate:
            return source.cause == Cause.DATA and bool(summary.nan) and not is_copy and has_begun
        if is_constructing(event[1].place.stack) or is_constructing(flow.birth.site.place.stack):
            source.is_initial = True
            return False
        if is_copy:
            return self.spoils_if_assigned(flow)
        source.is_initial = not (has_begun or summary.nan)
        return not source.is_initial

    def _check_indices(self, taint: Taint) -> None:
        if flow := taint.choice:
            self.report(Harm.CHOICE, flow, (flow.seq, flow.site), stops=True, target=flow.site.place.type.op)

    def _nan_in(self, operands: Sequence[Operand]) -> Flow | None:
        ops = self._ops
        flows = [
            part.flow
            for operand in operands
            if operand.taint and operand.array is not None
            if any(flow.summary.nan != 0 for flow in operand.taint.possible_flows)
            for part in operand.taint.elements(operand.array, ops)
            if (part.mask & ops.xp.isnan(ops.as_real(operand.array))).any()
        ]
        return min(flows, key=by_blame, default=None)


def _is_start(incident: Incident) -> bool:
    return incident.kind == Harm.STATE and incident.flow.source.is_initial


def _is_answer(array: Array | None, ops: ArrayOps) -> bool:
    return array is not None and ops.dtype_of(array) == "bool" and size(array) == 1


def _made(event: LateEvent) -> Event:
    return event() if callable(event) else event
