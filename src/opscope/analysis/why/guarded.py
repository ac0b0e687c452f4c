"""The answer when guard mode saw harm that its replay did not explain."""

from opscope.analysis.results import Why
from opscope.recording.parts import Part


def unexplained(part: Part) -> Why | None:
    alarms = part.facts.get("alarms")
    if not alarms:
        return None
    alarm = next((alarm for alarm in alarms if alarm["stops"]), alarms[0])
    summary = f"{alarm['seen']} at step {alarm['step']}. Cannot tell where it was born, because {alarm['reason']}."
    remedy = f"To trace it: {alarm['command']}" if alarm["command"] else None
    return Why("unknown", gaps=[alarm["reason"]], summary=summary, remedy=remedy)
