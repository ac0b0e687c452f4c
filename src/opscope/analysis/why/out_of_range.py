"""The answer for a program that ended on an index out of range. No value was non-finite, so it has no origin."""

from dataclasses import replace

from opscope.analysis.catalog import Catalog
from opscope.analysis.dtypes import LIMITS
from opscope.analysis.results import CauseSite, Why
from opscope.analysis.why.background import background, clock_of, in_own_terms
from opscope.analysis.why.birth import Birth, Value
from opscope.analysis.why.causes.leads import Clues, Lead, Offence
from opscope.analysis.why.computed import INDEX_REMEDY
from opscope.analysis.why.explanation import Explanation
from opscope.analysis.why.syntax import heading_only
from opscope.recording.vocabulary import Cause, Kind


def with_index(answer: Why, catalog: Catalog) -> Why:
    flows = catalog.select("flows", "cause = ?", Cause.OUT_OF_RANGE) if catalog.part.has_rows("flows") else []
    birth = Birth(catalog, flows[0]) if flows else None
    if birth is None or (given := birth.input(0)) is None or (limit := birth.setting("limit")) is None:
        return answer
    site, flow = catalog.site(birth.flow), birth.flow
    is_loss = birth.kind == Kind.CROSS_ENTROPY or "CrossEntropy" in birth.op
    held = f"{limit:,.0f} {'classes' if is_loss else 'rows' if 'embedding' in birth.op else 'entries'}"
    text = f"index out of range: {birth.op} has {held}, numbered 0 to {limit - 1:.0f}, but was given {given}."
    takes_ignore_index = birth.kind == Kind.CROSS_ENTROPY and catalog.part.facts.get("framework") == "torch"
    remedy = (
        "If it marks targets to leave out, pass it as ignore_index. Else give the model more classes, or fix the label."
    )
    remedy = remedy if takes_ignore_index else INDEX_REMEDY
    clues = birth.follow(given, Offence.VALUE, given.first) if given.row["seq"] is not None else _in_batch(birth, given)
    explanation = Explanation("index_out_of_range", text, remedy, clues=clues)
    behind, clock = background(birth, explanation, flows[:1]), clock_of(flows[:1], flow["step"])
    where = f" in {'module ' if site.module[0].isdigit() else ''}{site.module}" if site.module else ""
    rank = f" on rank {site.rank}" if catalog.part.facts.get("world_size") else ""
    when = f"at step {site.step}{in_own_terms(clock, site.step)}{rank}"
    return replace(
        answer,
        summary=f"An index was out of range{where} {when}, and the program ended:",
        mechanism=text,
        mechanism_id=explanation.id,
        source=[heading_only(catalog.excerpt(frame)) for frame in catalog.inner_frames(flow["site"])],
        causes=[CauseSite(**vars(site), text=f"{birth.op} was given {given}."), *behind.causes][:5],
        rows=behind.rows,
        batch=behind.batch,
        remedy=behind.remedy,
        clock=clock,
    )


def _in_batch(birth: Birth, given: Value) -> Clues:
    """Guard mode has no ops after a device has failed, so the index is looked for in the batches themselves."""
    tensors = filter(None, map(birth.upstream.tensor, birth.upstream.members))
    return [Lead(own, Offence.VALUE, given.first) for own in tensors if own.dtype not in LIMITS]
