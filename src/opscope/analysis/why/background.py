"""What lies behind an origin: its causes, its examples, and when it was by the program's own clock."""

from dataclasses import replace
from typing import NamedTuple

from opscope.analysis.results import Batch, CauseSite, TrendPoint
from opscope.analysis.why import rows
from opscope.analysis.why.birth import Birth
from opscope.analysis.why.causes.host_data import before_any_tensor, in_state
from opscope.analysis.why.causes.leads import Finding
from opscope.analysis.why.causes.trail import Trail, follow
from opscope.analysis.why.explanation import Explanation
from opscope.recording.attributes import attributes_of
from opscope.recording.errors import OpscopeError
from opscope.recording.phrases import count
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Cause, Phase

_MOST_CAUSES = 5
_IN_FIT = ("epoch", "batch")  # as Keras shows them


class Background(NamedTuple):
    causes: list[CauseSite]
    batch: Batch | None
    remedy: str | None
    trend: list[TrendPoint]

    @property
    def rows(self) -> list[int] | None:
        return self.batch.rows if self.batch else None


def background(birth: Birth, explanation: Explanation, history: list[Row]) -> Background:
    """`history` runs from the birth on. Damage that only this meets does not cost the answer its origin."""
    try:
        return _background(birth, explanation, history)
    except OpscopeError:
        return Background([], None, explanation.remedy, explanation.trend)


def _background(birth: Birth, explanation: Explanation, history: list[Row]) -> Background:
    upstream, is_bad_data = birth.upstream, explanation.id == "bad_data"
    is_index = birth.flow.get("cause") == Cause.OUT_OF_RANGE
    uses = (flow for flow in history[1:] if flow["cause"] and birth.catalog.of(flow) is birth.catalog)
    use = next(uses, None) if is_bad_data else None
    user = Birth(birth.catalog, use) if use else birth
    located = rows.locate(upstream, user, by_inputs=bool(use) or is_index)
    used = [own for value in user.inputs if use and value.is_bad and (own := upstream.tensor(value.row["seq"]))]
    held = in_state(used)
    trail = follow([*held, *explanation.clues], located.positions[0] if located.positions else None)
    batch = rows.failing_batch(upstream, located, trail, is_bad_data=is_bad_data and not held)
    if is_bad_data and birth.tensor:
        trail.findings += before_any_tensor(birth.tensor, bool(birth.flow["nan"]), batch.rows if batch else None)
    trail = Trail(findings=_worth_telling(birth, trail.findings))
    trend = explanation.trend or next((own.trend for own in trail.findings if own.trend), [])
    is_settled = explanation.id in ("epsilon_underflow", "unselected_branch")
    remedy = explanation.remedy if is_settled else trail.remedy or explanation.remedy
    return Background([_as_site(own) for own in trail.findings], batch, remedy, trend)


def _worth_telling(birth: Birth, findings: list[Finding]) -> list[Finding]:
    """Not the inside of the gradient that failed, nor one update twice. Of too many, the furthest back is kept."""
    forward = birth.site["forward_site"]
    outside = (own for own in findings if forward is None or own.tensor.site["forward_site"] != forward or own.stack)
    told: dict[object, Finding] = {}
    for own in outside:
        is_update = own.is_state or (own.tensor.site["phase"] == Phase.OPTIMIZER and not own.line)
        key = (own.tensor.site["stack"] if own.stack is None else own.stack,) if is_update else own.text
        if key not in told or own.began < told[key].began:
            told[key] = own
    found = list(told.values())
    return found[: _MOST_CAUSES - 1] + found[_MOST_CAUSES - 1 :][-1:]


def _as_site(finding: Finding) -> CauseSite:
    catalog = finding.tensor.upstream.catalog
    site = CauseSite(**vars(catalog.site(finding.tensor.event)), text=finding.text)
    if finding.line:
        return replace(site, line=finding.line[0], function=finding.line[1], library_frame=None)
    frames = catalog.inner_frames_of(finding.tensor.site["stack"] if finding.stack is None else finding.stack)
    if (shown := catalog.frame(frames[0]) if frames else None) is None:
        return site
    library = catalog.frame(frames[1]) if frames[1:] else None
    return replace(site, file=shown.file, line=shown.line, function=shown.function, library_frame=library)


def clock_of(history: list[Row], step: int) -> dict[str, int]:
    """The program's own counts, as the first birth in this step found them."""
    clocks = (attributes_of(flow["clock"]) for flow in history if flow.get("clock") and flow["step"] == step)
    return {name: value for name, value in next(clocks, {}).items() if type(value) is int}


def in_own_terms(clock: dict[str, int], step: int) -> str:
    """Such as ` (after 7 optimizer updates)`, where that differs from our count."""
    own = {name: value for name, value in clock.items() if name != "updates" and (value != step or name in _IN_FIT)}
    said = [f"{name} {value:,}" for name, value in own.items()]
    if clock.get("updates", step) not in (step, step + 1):  # one of two optimizers may have been first in this step
        said.insert(0, f"after {count(clock['updates'], 'optimizer update')}")
    return f" ({', '.join(said)})" if said else ""
