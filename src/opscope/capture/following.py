"""Sets the rules up for one adapter, and takes what they decide into the recording."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable

from opscope.capture.alarms import raise_alarm
from opscope.capture.lineage import Flow
from opscope.capture.moment import Clock
from opscope.capture.rules.follower import Follower
from opscope.capture.rules.harm import HarmChecks, Incident
from opscope.capture.rules.reactions import CodeTest
from opscope.capture.rules.runs import ArrayOps, Event
from opscope.capture.schedule import Schedule
from opscope.capture.session import Session
from opscope.capture.stacks import Stack
from opscope.recording.vocabulary import Cause

_MOST_LINES = 16


def follower_for(
    session: Session, clock: Clock, ops: ArrayOps, on_harm: Callable[[Flow], None] = lambda _: None
) -> Follower:
    harm = HarmChecks(_Host(session, on_harm), clock, ops)
    follower = Follower(session.lineage, clock, harm, ops, widens=not session.options.guards)
    if session.options.checks:
        follower.on_replaced = functools.partial(_note_replacement, session, clock, defaultdict(Schedule))
    return follower


def _note_replacement(session: Session, clock: Clock, due: dict[Hashable, Schedule], flow: Flow, event: Event) -> None:
    (seq, site), birth, (nan, pos_inf, neg_inf, *_) = event, flow.birth, flow.summary
    if due[flow.source.key, site.place].is_due():
        born = {"birth_seq": birth.seq, "birth_site": birth.site.id, "birth_step": birth.step}
        counts = {"nan": nan or 0, "inf": (pos_inf or 0) + (neg_inf or 0)}
        session.writer.add("replacements", seq=seq, site=site.id, step=clock.now().step, **born, **counts)


class _Host:
    def __init__(self, session: Session, on_harm: Callable[[Flow], None]) -> None:
        self._session, self._on_harm = session, on_harm

    @property
    def op_count(self) -> int:
        return self._session.op_count

    def is_in_training_loop(self, stack: Stack) -> bool:
        return self._session.steps.is_in_training_loop(stack)

    def harm_found(self, incident: Incident) -> None:
        session, count = self._session, self._session.harm_count
        session.harm(incident)
        if session.harm_count > count and session.options.guards:
            self._on_harm(incident.flow)
            self._say_how_to_trace(incident.flow)

    def discarded(self, test: CodeTest, flow: Flow) -> None:
        # New objects, as the writer's thread may be reading the old.
        entries = {(entry["file"], entry["line"]): entry for entry in self._session.facts.get("discarded", ())}
        first = {"file": test.path, "line": test.line, "count": 0, "site": flow.birth.site.id, "step": flow.birth.step}
        entry = entries.get((test.path, test.line), first)
        entries[test.path, test.line] = entry | {"count": entry["count"] + 1}
        self._session.facts["discarded"] = list(entries.values())[:_MOST_LINES]

    def update_lost(self, step: int) -> None:
        self._session.step_log.note(step, skipped=True)

    def _say_how_to_trace(self, flow: Flow) -> None:
        """An alarm gives an answer that has no origin the command which would find one."""
        *_, root = history = list(flow.history())
        doubts = [link for link in history if link.doubt]
        if doubts or root.source.cause in (Cause.EARLIER, Cause.OUTSIDE):
            reason = next((link.doubt for link in doubts), None) or "it is older than the step that was replayed"
            since = min((link.step if link.doubt_since is None else link.doubt_since for link in doubts), default=0)
            raise_alarm(self._session, "A non-finite value did harm", reason, stops=False, born_since=since)
