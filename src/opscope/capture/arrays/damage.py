"""Which non-finite state a stop should undo or name. A stored mask, or values that were loaded, are the program's."""

from opscope.capture.lineage import Flow
from opscope.capture.rules.runs import Taint
from opscope.capture.stacks import is_constructing
from opscope.recording.vocabulary import Cause, Kind, Phase

COPYING = (Kind.INPUT, Kind.FILL, Kind.VIEW, Kind.MOVE, Kind.WHERE, Kind.CAST)


def is_damage(taint: Taint | None) -> bool:
    return taint is not None and any(_is_damage(held.flow) for held in taint.parts)


def follows_gradient(taint: Taint | None) -> bool:
    """Whether it was in a gradient or an update on its way here."""
    links = (link for held in (taint.parts if taint else ()) for link in held.flow.history())
    return any(link.site.place.phase in (Phase.BACKWARD, Phase.OPTIMIZER) for link in links)


def _is_damage(flow: Flow) -> bool:
    source = flow.source
    if source.cause == Cause.ALLOWED or is_constructing(flow.site.place.stack):
        return False
    if not source.is_deliberate:
        return True
    is_computed = any(link.parent and link.site.place.type.kind not in COPYING for link in flow.history())
    return is_computed and (bool(flow.summary.nan) or source.cause == Cause.DATA)
