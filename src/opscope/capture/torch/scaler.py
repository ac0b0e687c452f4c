"""Follows `GradScaler`, whose skipped updates are harm only once its scale can fall no further."""

from collections.abc import Callable

from opscope.capture.lineage import Flow, by_blame
from opscope.capture.rules.harm import HarmChecks
from opscope.capture.rules.runs import Event
from opscope.capture.session import Session
from opscope.capture.torch.calls import Call
from opscope.recording.vocabulary import Harm


class Scaler:
    def __init__(self, session: Session, harm: HarmChecks, mark: Callable[[Call], Event]) -> None:
        self._session, self._harm, self._mark = session, harm, mark
        self._checked: Flow | None = None
        self._last_discarded: Flow | None = None  # if the latest update was skipped

    def checking(self, flows: list[Flow]) -> None:
        self._checked = min(flows, key=by_blame, default=self._checked)

    def scale_updating(self, call: Call) -> None:
        scale, _, found_inf = call.args[:3]
        flow, self._checked = self._checked, None
        is_skipped = bool(found_inf.item())
        self._last_discarded = flow if is_skipped else None
        if not self._session.options.guards:  # whose probes see every step, and not only one that is replayed
            self._session.step_log.note(
                self._session.steps.current, loss_scale=scale.item(), skipped=is_skipped or None
            )
        if is_skipped:
            self._session.facts["skipped_updates"] += 1
            if flow is not None and scale.item() <= 1:
                self._harm.report(Harm.SCALER, flow, self._mark(call), stops=True)

    def update_taken(self) -> None:
        self._last_discarded = None

    def program_ended(self) -> None:
        if self._last_discarded and not self._session.harm_count:
            self._session.lineage.write(self._last_discarded.birth)
