"""Where a trail ends: in the model's state, in the data, or in a constant."""

import numpy as np

from opscope.analysis.dtypes import LIMITS, smallest_normal
from opscope.analysis.why import growth
from opscope.analysis.why.causes.leads import Clues, Finding, Lead, Offence, sentence, span
from opscope.analysis.why.upstream import Tensor
from opscope.analysis.wording import number
from opscope.recording.phrases import count, tensor_type
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind, Phase

_BY_CONSTRUCTION = {
    Offence.NEGATIVE: "Keep it positive by construction: learn its logarithm, or pass it through softplus.",
    Offence.VALUE: "Keep it in bounds by construction: learn a free number, and pass that through tanh or sigmoid.",
}
_DIVERGED = "Lower the learning rate, clip the gradients, or normalise the inputs."
_MOST_WRITES = 8  # of one update, to one tensor


def in_state(lead: Lead) -> Clues | None:
    """`lead.tensor` is what wrote it, or else the first that the recording has of it. None if an ordinary op did."""
    own, state = lead.tensor, lead.state
    is_update = own.site["phase"] == Phase.OPTIMIZER and not own.carries
    name = state["name"] if state else "a weight"
    if state and state["role"] == "variable" and not (_was_written_before(own) or state["update_stack"] is not None):
        return None
    is_found = own.site["op"] == "input" and own.upstream.catalog.part.facts.get("framework") == "torch"
    is_first = is_found or own.kind == Kind.VIEW
    if lead.offence is Offence.LARGE and not is_first and (grown := _growth(own, name, is_update=is_update)):
        return [grown]
    if state is None or not (is_update or is_first or own.range is None or _was_written_before(own)):
        return None
    if is_first and state["update_stack"] is None:
        text = f"{lead.what} was already in {name} as this step began ({own.dtype}, {span(lead.seen)})."
        remedy = _remedy(lead, state) if lead.offence is Offence.NEGATIVE else None
        return [Finding(own, sentence(text), remedy, state["stack"], is_state=lead.offence is not Offence.ZERO)]
    if is_first or own.range is None:
        text = f"{lead.what} is in {name}, which is updated here ({own.dtype}, {span(lead.seen)})."
        found = Finding(
            own, sentence(text), _remedy(lead, state), state["update_stack"] if is_first else None, is_state=True
        )
    else:
        found = Finding(own, sentence(_change(lead, name)), _remedy(lead, state), is_state=True)
    if state["stack"] is None or lead.offence is Offence.LARGE:
        return [found]
    return [found, Finding(own, sentence(f"{name} is defined here."), found.remedy, state["stack"], is_state=True)]


def _was_written_before(own: Tensor) -> bool:
    """Whether the op changes a tensor in place, as it did in an earlier step or before guard mode's replay."""
    before = _earlier_version(own)
    return before is not None and (before.event["site"] == own.event["site"] or before.site["op"] == "input")


def _earlier_version(own: Tensor) -> Tensor | None:
    step = own.event["step"]
    for _ in range(_MOST_WRITES):
        if not (own.inputs and (own.site["op"].endswith("_") or "apply" in own.primitive or "assign" in own.primitive)):
            return None
        own = own.inputs[0].root
        if own.event["step"] < step or own.kind == Kind.INPUT:
            return own
    return None


def _change(lead: Lead, name: str) -> str:
    own, before = lead.tensor, _earlier_version(lead.tensor)
    who = "the update" if own.site["phase"] == Phase.OPTIMIZER else own.label
    if before is None or before.range is None or own.range is None:
        return f"{lead.what} is in {name}, which {who} left {span(own.range)} at step {own.event['step']}."
    if _has_decayed(lead):
        return f"{name} has decayed to {number(before.range[0])}, and underflows to 0 here at step {own.event['step']}."
    if lead.offence is Offence.NEGATIVE and before.range[0] >= 0:
        least = f"its least element went from {number(before.range[0])} to {number(own.range[0])}"
        return f"{who} at step {own.event['step']} took {name} below zero: {least}."
    return f"{who} at step {own.event['step']} left {name} {span(own.range)}; before, it was {span(before.range)}."


def _remedy(lead: Lead, state: Row) -> str | None:
    if lead.offence is Offence.LARGE:
        return _DIVERGED if state["role"] != "buffer" else "Bound what this line does to it in each step."
    if _has_decayed(lead):
        return "Keep it above a floor, or reset the entries that are no longer used."
    return _BY_CONSTRUCTION.get(lead.offence) if state["role"] != "buffer" else None


def _has_decayed(lead: Lead) -> bool:
    before, dtype = _earlier_version(lead.tensor), lead.tensor.dtype
    is_tiny = before and before.range and dtype in LIMITS and 0 < before.range[0] < smallest_normal(dtype)
    return bool(is_tiny) and lead.offence is Offence.ZERO


def _growth(own: Tensor, name: str, *, is_update: bool) -> Finding | None:
    points = growth.magnitudes(own.upstream.catalog, own.site["name"], own.event["step"] + 1)
    if not (trend := growth.rising_tail(points)):
        return None
    first, who = growth.onset(points, trend), "the update" if is_update else "this line"
    text = (
        f"The growth began here, at step {first.step}: {who} took {name} from {number(first.magnitude)} then to "
        f"{number(trend[-1].magnitude)} at step {trend[-1].step}."
    )
    remedy = _DIVERGED if is_update else "Bound what this line does to it in each step."
    return Finding(own, text, remedy, is_state=True, trend=trend, began=first.step)


def in_loop(lead: Lead) -> Clues:
    """Only the iteration before is known, so a value that has built up is not followed round and round."""
    own, start = lead.tensor, lead.tensor.inputs[0]
    writer = own.next_value.root if own.next_value else None
    if writer and lead.offence is not Offence.LARGE:
        return [lead.to(writer)]
    text = (
        f"{lead.what} builds up in a loop: what is carried round began {span(start.bounds)}, and is "
        f"{span(own.range)} at iteration {own.event['iteration']}."
    )
    remedy = "Make the loop stable: take smaller steps, or normalise what it carries." * (lead.offence is Offence.LARGE)
    return [Finding(writer or own, sentence(text + " This line gives its next value." * bool(writer)), remedy or None)]


def in_batch(lead: Lead, member: Row) -> Finding | None:
    """None if its values were kept, and show that it has no such element."""
    where = "the model's argument" if member["batch"] is None else "the data, in"
    text = f"{lead.what} is in {where} {member['name']}"
    if (values := lead.tensor.upstream.values(member)) is None or (found := offending(lead, values)) is None:
        return Finding(lead.tensor, sentence(f"{text}."), is_data=True)
    if not found.any():
        return None
    if lead.offence is Offence.LARGE:
        text += f", which is {span((float(np.nanmin(values)), float(np.nanmax(values))))}"
    else:
        text += f" ({int(found.sum()):,} of {count(found.size, 'element')})"
    return Finding(lead.tensor, sentence(f"{text}."), _DATA_REMEDIES.get(lead.offence), is_data=True)


_DATA_REMEDIES = {Offence.LARGE: "Scale the data, or drop its outliers and its markers for missing values."}


def offending(lead: Lead, values: np.ndarray) -> np.ndarray | None:
    """Which of these elements can be the one that is being followed."""
    match lead.offence:
        case Offence.ZERO:
            return values == 0  # type: ignore[no-any-return]
        case Offence.NEGATIVE:
            return values < 0
        case Offence.LARGE:
            return np.abs(values) >= abs(lead.value or 0) / 10  # type: ignore[no-any-return]
        case Offence.VALUE | Offence.MASKED if values.dtype.kind != "c":
            return np.isclose(values, -np.inf if lead.value is None else lead.value, atol=0)
    return None


def at_entrance(lead: Lead) -> Finding:
    """Of a tensor that no recorded op made."""
    own, part = lead.tensor, lead.tensor.upstream.catalog.part
    described = tensor_type(own.site["dtype"], own.shape) + (f", {span(own.bounds)}" if own.bounds else "")
    if part.is_guarded and own.site["op"] == "input" and part.facts.get("framework") == "torch":
        name = lead.state["name"] if lead.state else "a tensor"
        text = f"{lead.what} was already in {name} as this step began ({described}); trace mode can follow it further."
        return Finding(own, sentence(text))
    if lead.state and lead.state["role"] != "variable":
        return Finding(own, sentence(f"{lead.what} is an initial value of {lead.state['name']} ({described})."))
    text = f"{lead.what} was already in the data that entered here ({described})."
    return Finding(own, sentence(text), _DATA_REMEDIES.get(lead.offence), is_data=True)


def made_here(lead: Lead) -> Finding:
    """By an op that takes no value from a tensor, or whose own rule does not tell which operand it was."""
    own = lead.tensor
    is_new = own.kind == Kind.FILL or not own.sources
    if lead.state and lead.state["role"] != "variable" and is_new:
        text = f"{lead.what} is an initial value: {own.label} makes {lead.state['name']} {span(own.bounds)}."
        return Finding(own, sentence(text), "Start it from other values.")
    if is_new:
        return Finding(own, sentence(f"{lead.what} is made by {own.label}, whose result is {span(own.bounds)}."))
    text = f"{lead.what} comes from {own.label}" + (f", whose result is {span(own.bounds)}" if own.bounds else "")
    return Finding(own, sentence(f"{text}. The recording does not show why."))
