"""The walk itself: it hands each op on the way to the rule for the offence, and gathers what they find."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from opscope.analysis.dtypes import LIMITS
from opscope.analysis.why.causes import boundaries, magnitudes, masks, sources, zeros
from opscope.analysis.why.causes.leads import Clues, Finding, Fit, Lead, Offence, span
from opscope.analysis.why.causes.pipelines import in_pipeline
from opscope.analysis.why.upstream import Tensor
from opscope.analysis.wording import number
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind, Phase

_MOST_OPS, _MOST_FINDINGS = 2000, 12
_RULES: dict[Offence, Callable[[Lead], Clues | None]] = {
    Offence.ZERO: zeros.explain_zero,
    Offence.TINY: zeros.explain_zero,
    Offence.NEGATIVE: boundaries.explain_negative,
    Offence.VALUE: boundaries.explain_value,
    Offence.EQUAL: boundaries.explain_equal,
    Offence.LARGE: magnitudes.explain_large,
    Offence.MASKED: masks.explain_masked,
    Offence.EMPTY: masks.explain_empty,
    Offence.COMPARED: lambda _: [],
}


@dataclass
class Trail:
    start: Tensor | None = None
    findings: list[Finding] = field(default_factory=list)
    in_batch: list[tuple[Lead, Row]] = field(default_factory=list)  # each tensor of the batch that it came to

    @property
    def remedy(self) -> str | None:
        """That of the cause which lies furthest back. The data may be as it should, so a line of code comes first."""
        found = sorted(self.findings, key=lambda own: not own.is_data)
        return next((own.remedy for own in reversed(found) if own.remedy), None)


def follow(clues: Clues, position: int | None = None) -> Trail:
    """`position` is that of the offending example in the batch, if that is known."""
    trail, seen = Trail(next((own.tensor for own in clues if isinstance(own, Lead)), None)), set[tuple[int, Offence]]()
    # Each with what to say if it leads nowhere: that it was in the batch, or nothing more once that has been said.
    pending: list[tuple[Finding | Lead, Clues | None]] = [(clue, None) for clue in reversed(clues)]
    while pending and len(seen) < _MOST_OPS and len(trail.findings) < _MOST_FINDINGS:
        clue, otherwise = pending.pop()
        if isinstance(clue, Finding):
            trail.findings.append(clue)
        elif (key := (clue.tensor.seq, clue.offence)) not in seen:
            seen.add(key)
            lead, own = _named(clue), clue.tensor
            if member := _row_of(own, own.upstream.members):
                if (found := sources.in_batch(lead, member)) is None:
                    continue
                found = replace(found, is_inconclusive=lead.is_tentative)
                trail.in_batch += [(lead, member)] * (not lead.is_tentative)
                is_said = member["batch"] is not None or _is_entrance(own)
                trail.findings += [found] * is_said
                otherwise = [] if is_said else [found]
            is_stacked = member and member["batch"] is not None and "stack" in own.primitive and position is not None
            further = [lead.carried(each) for each in own.sources[position:][:1]] if is_stacked else _explained(lead)
            if further is None:
                further = _dead_end(lead, otherwise)
            pending += [(_with_name(each, lead), otherwise) for each in reversed(further)]
    if any(own.remedy and not own.is_inconclusive for own in trail.findings):
        trail.findings = [own for own in trail.findings if not own.is_inconclusive]
    return trail


def _with_name(clue: Finding | Lead, lead: Lead) -> Finding | Lead:
    """Of the state that the op's result goes into."""
    name = lead.state["name"] if lead.state and lead.state["role"] != "variable" else ""
    if isinstance(clue, Lead) or clue.tensor is not lead.tensor or clue.line or name.removeprefix("the") in clue.text:
        return clue
    return replace(clue, text=f"{clue.text} That goes into {name}.")


def _dead_end(lead: Lead, otherwise: Clues | None) -> Clues:
    own = lead.tensor
    is_made = not _is_entrance(own) and (own.kind == Kind.FILL or not own.sources)
    if otherwise is not None and not (is_made and otherwise):
        return otherwise
    if lead.offence is Offence.COMPARED:
        return []
    found = sources.at_entrance(lead) if _is_entrance(own) else sources.made_here(lead)
    return [replace(found, is_inconclusive=lead.is_tentative)]


def _named(lead: Lead) -> Lead:
    """A write in place keeps the name of what it writes to."""
    own = lead.tensor
    state = _row_of(own, own.upstream.states) or lead.state
    if state is None and own.site["op"].endswith("_") and own.inputs:
        state = own.upstream.states.get(own.inputs[0].seq)
    is_better = lead.state is None or lead.state["role"] == "variable"
    return replace(lead, state=state if is_better else lead.state, seen=own.range or lead.seen)


def _row_of(own: Tensor, rows: dict[int, Row]) -> Row | None:
    """Guard mode may lack the event that gave a function its argument."""
    return rows.get(own.seq) or (
        rows.get(own.input_seqs[0]) if own.carries and own.input_seqs and not own.inputs else None
    )


def _is_entrance(own: Tensor) -> bool:
    return own.kind == Kind.INPUT or (own.kind == Kind.VIEW and not own.inputs)


def _explained(lead: Lead) -> Clues | None:
    own = lead.tensor
    if own.is_from_last_iteration:
        return sources.in_loop(lead)
    is_rule_for_all = lead.offence in (Offence.EMPTY, Offence.MASKED) and not _is_entrance(own)
    if own.carries and own.sources and not is_rule_for_all:
        return _carried(lead)
    is_update = own.site["phase"] == Phase.OPTIMIZER and (lead.state or lead.offence is not Offence.LARGE)
    if (lead.state or is_update) and (clues := sources.in_state(lead)) is not None:
        return clues
    if own.kind == Kind.INPUT and (clues := in_pipeline(lead)):
        return clues
    if _is_entrance(own) or not (own.inputs or is_rule_for_all) or (own.kind == Kind.FILL and not is_rule_for_all):
        return None
    if own.dtype == "bool" and lead.offence is not Offence.EMPTY:
        return masks.explain_answer(lead)
    if own.kind == Kind.WHERE and lead.offence not in (Offence.LARGE, Offence.MASKED, Offence.EMPTY):
        return _selected(lead)
    return _RULES[lead.offence](lead)


def _carried(lead: Lead) -> Clues | None:
    own = lead.tensor
    if own.kind == Kind.CAST and len(own.sources) == 1 and (rounded := _rounded(lead, own.sources[0])):
        return rounded
    if own.primitive in ("triu", "tril") and lead.offence in (Offence.ZERO, Offence.VALUE):
        return [Finding(own, f"{own.label} makes it triangular, as for a causal mask.")]
    padding = own.number("value", "padding_value") if "pad" in own.primitive else None
    if (
        padding is not None
        and padding == (lead.value or 0)
        and not any(lead.fit(each) is Fit.YES for each in own.sources)
    ):
        is_a_value = lead.offence is Offence.ZERO or (lead.offence is Offence.VALUE and own.dtype in LIMITS)
        if is_a_value:
            return [Finding(own, f"{own.label} pads with {number(padding)}.")]
    if lead.offence is Offence.LARGE:
        return [lead.carried(max(own.sources, key=lambda source: source.magnitude))]
    source = own.sources[0] if len(own.sources) == 1 else lead.likeliest(own.sources)
    return [lead.carried(source)] if source else None


def _rounded(lead: Lead, source: Tensor) -> Clues:
    """The cast made the value, if what it was given has none such."""
    own = lead.tensor
    if lead.offence not in (Offence.ZERO, Offence.VALUE) or source.dtype not in LIMITS or lead.fit(source):
        return []
    cast = f"The cast from {source.dtype} to {own.dtype}"
    text = f"{cast} makes {lead.what}: before it, the values are {span(source.bounds)}."
    return [Finding(own, text, f"Keep these values in {source.dtype}.")]


def _selected(lead: Lead) -> Clues | None:
    own = lead.tensor
    constants = [own.number("value", "other", "x", "y", "nan"), *(source.constant for source in own.sources)]
    tensors = [source for source in own.sources if source.constant is None]
    wanted = (lead.value or 0.0) if lead.offence in (Offence.ZERO, Offence.VALUE) else None
    if wanted is not None and wanted in constants and not any(lead.fit(source) is Fit.YES for source in tensors):
        return [
            Finding(own, f"{own.label} writes {lead.what} where its condition says so."),
            *masks.chosen_by(lead, wanted),
        ]
    return [lead.to(source)] if (source := lead.likeliest(tensors)) else None
