"""The verdict on a recording, and for a fault the whole answer."""

import re
from contextlib import suppress
from dataclasses import replace

from opscope.analysis import coverage, guarded, wording
from opscope.analysis.birth import Birth
from opscope.analysis.catalog import Catalog, MissingRow
from opscope.analysis.info import run_info
from opscope.analysis.mechanisms import UNDEFINED_FORMS, explain
from opscope.analysis.origin import Origin, find_origin
from opscope.analysis.results import Excerpt, HarmDone, PathSite, Why
from opscope.recording.reader import Reader, Row
from opscope.recording.records import Site
from opscope.recording.vocabulary import DELIBERATE, Cause, Ending, Harm, Phase

_MOST_OTHERS = 4
_HARMS: dict[str, str] = {
    Harm.LOSS: "{value} reached the loss",
    Harm.STATE: "{value} was written into {target}",
    Harm.CHOICE: "{value} reached a choice ({target})",
    Harm.SCALER: "{value} gradients made the loss scaler skip an update even at a scale of 1 or less",
    Harm.READ_OUT: "{value} was read out ({target})",
    Harm.ERROR: "{value} ended the program",
}
_PHASES: dict[str, str] = {
    Phase.FORWARD: "the forward pass",
    Phase.BACKWARD: "the backward pass",
    Phase.OPTIMIZER: "the optimizer's update",
}


def why(reader: Reader) -> Why:
    gaps = coverage.gaps(reader)
    answers = [answer for part in reader.parts if (answer := _answer(Catalog(reader, part)))]
    answers += [answer for part in reader.parts if (answer := guarded.unexplained(part))]
    if answers:
        found = min(answers, key=lambda answer: (answer.origin is None, answer.origin.step if answer.origin else 0))
        return replace(found, gaps=found.gaps + [gap.text for gap in gaps])
    errors = [part.facts.get("error") for part in reader.parts if part.facts.get("ending") == Ending.EXCEPTION]
    gaps = [coverage.Gap(f"the program ended in an exception ({error})", True) for error in errors[:1]] + gaps
    texts = [gap.text for gap in gaps]
    details = [text for part in reader.parts for text in _worth_a_look(Catalog(reader, part))]
    if reason := next((gap.text for gap in gaps if gap.hides_harm), None):
        return Why(
            "unknown", gaps=texts, summary=f"No harm was seen, but cannot tell, because {reason}.", details=details
        )
    info = run_info(reader)
    extent = "guard mode" if info.options.get("mode") == "guard" else wording.count(info.ops, "op")
    summary = f"Healthy: no NaN or Inf did harm in {wording.count(info.steps, 'step')} ({extent})."
    return Why("healthy", gaps=texts, summary=summary, details=details)


def _worth_a_look(catalog: Catalog) -> list[str]:
    """What falls short of harm, but that someone who is hunting a NaN would want to know."""
    texts = []
    if skipped := catalog.part.facts.get("skipped_updates"):
        texts.append(f"The loss scaler skipped {wording.count(skipped, 'update')} with non-finite gradients.")
    with suppress(MissingRow):
        for flow in catalog.select("flows", f"cause IS NOT NULL ORDER BY id LIMIT {_MOST_OTHERS}"):
            born = f"{wording.non_finite_word(flow)} from {wording.op_and_line(catalog, flow['site'])}"
            texts.append(
                f"Worth a look: {born} at step {flow['step']} was never masked, though it met no check for harm."
            )
    return texts


def _answer(catalog: Catalog) -> Why | None:
    """The answer for one process, if it met harm. What stops a run comes before what is only reported."""
    harms = catalog.select("harms", "true ORDER BY stops DESC, id")
    if not harms:
        return None
    try:
        return _explained(catalog, harms[0], harms[1:])
    except MissingRow as error:
        reason = f"its history is damaged: {error}"
        summary = (
            f"A non-finite value did harm at step {harms[0]['step']}. Cannot tell where it was born, because {reason}."
        )
        return Why("unknown", gaps=[reason], summary=summary)


def _explained(catalog: Catalog, harm: Row, later_harms: list[Row]) -> Why:
    origin, done = find_origin(catalog, harm), _harm_done(catalog, harm)
    path = _path(catalog, origin, harm)
    if reason := _reason_to_doubt(catalog, origin):
        summary = f"{done.text}. Cannot tell where it was born, because {reason}."
        return Why("unknown", path=path, gaps=[reason], summary=summary, harm=done)

    blamed = origin.history[origin.at] if origin.at < len(origin.history) else harm
    birth, site = Birth(catalog, blamed), catalog.site(blamed)
    explanation, iteration = explain(birth, origin), blamed.get("iteration")
    details = explanation.details[:]
    if returned := next((flow for flow in origin.history[origin.at :] if flow["inferred"]), None):
        where = wording.op_and_line(catalog, returned["site"])
        details.append(f"The value was read out, and is taken to be the one that came back in {where}.")
    births = dict.fromkeys(key for flow in origin.history[origin.at :] for key in flow["others"])
    own = {flow["id"] for flow in origin.history}
    others = [catalog.row("flows", key) for key in births if key not in own]
    others = [flow for flow in others if flow["cause"] not in DELIBERATE or flow["cause"] == Cause.DATA]
    return Why(
        "fault",
        origin=site,
        mechanism=explanation.text,
        path=path,
        summary=f"{done.text}. {_birthplace(site, iteration, origin, harm, len(catalog.reader.parts))}",
        iteration=iteration,
        harm=done,
        mechanism_id=explanation.id,
        details=details,
        remedy=wording.in_words_of(catalog.part.facts.get("framework"), explanation.remedy),
        source=[_heading_only(catalog.excerpt(frame)) for frame in catalog.inner_frames(blamed["site"])],
        elements=birth.elements(),
        trend=explanation.trend,
        other_sources=[catalog.site(flow) for flow in others[:_MOST_OTHERS]],
        other_harms=_unrelated_harms(catalog, origin, later_harms),
    )


def _heading_only(excerpt: Excerpt) -> Excerpt:
    """Python places a loop's fetch of its next item on the whole loop, body and all."""
    if not excerpt.lines or not re.match(r"(async\s+)?(for|with)\b", excerpt.lines[0][excerpt.start or 0 :]):
        return excerpt
    ends = (at for at, line in enumerate(excerpt.lines) if re.search(r":\s*(#.*)?$", line))
    lines = excerpt.lines[: next(ends, 0) + 1]
    return replace(excerpt, lines=lines, end=len(lines[-1]))


def _reason_to_doubt(catalog: Catalog, origin: Origin) -> str | None:
    if doubt := next((flow["doubt"] for flow in origin.history[origin.at :] if flow["doubt"]), None):
        return str(doubt)
    if origin.cause not in (Cause.OUTSIDE, Cause.EARLIER):
        return None
    seen = f"it was first seen in {wording.op_and_line(catalog, origin.root['site'])} at step {origin.root['step']}"
    if origin.cause == Cause.EARLIER:
        return f"it is older than the first recorded step ({seen}); begin recording earlier"
    return f"no recorded op wrote it ({seen}); an extension, another process or an unrecorded op did"


def _harm_done(catalog: Catalog, harm: Row) -> HarmDone:
    value = wording.non_finite_word(catalog.row("flows", harm["flow"]))
    text = _HARMS.get(harm["kind"], "{value} did harm").format(value=value, target=harm["target"])
    return HarmDone(harm["kind"], f"{text} at step {harm['step']}", catalog.site(harm))


def _birthplace(site: Site, iteration: int | None, origin: Origin, harm: Row, processes: int) -> str:
    when = f" at step {site.step}" if site.step != harm["step"] else ""
    when += f" on rank {site.rank}" if processes > 1 else ""
    if site.phase == Phase.INPUT:
        return f"It came in with the data{when}:"
    if origin.cause == Cause.UNINITIALISED:
        return f"It came from memory that was allocated here{when}:"
    # A member of a Sequential has only a number for a name.
    module = f" of {'module ' if site.module[0].isdigit() else ''}{site.module}" if site.module else ""
    loop = "" if iteration is None else f", in iteration {iteration} of its loop"
    return f"It was born{when} in {_PHASES.get(site.phase, site.phase)}{module}{loop}:"


def _path(catalog: Catalog, origin: Origin, harm: Row) -> list[PathSite]:
    path: list[PathSite] = []
    for at, flow in list(enumerate(origin.history))[origin.at :]:
        before, note = origin.history[at - 1], None
        if (
            at > origin.at
            and flow["nan"]
            and not before["nan"]
            and catalog.row("sites", before["site"])["kind"] != "empty"
        ):
            form = UNDEFINED_FORMS.get(catalog.row("sites", flow["site"])["kind"])
            note = f"{wording.non_finite_word(before).lower()} becomes NaN" + (f": {form}" if form else "")
        forward = catalog.row("sites", flow["site"])["forward_site"]
        forward_op = None if forward is None else catalog.row("sites", forward)["op"]
        after_break = bool(path) and flow["skipped"]
        path.append(PathSite(**vars(catalog.site(flow)), forward_op=forward_op, note=note, after_break=after_break))
    if not path or path[-1].seq != harm["seq"]:
        path.append(PathSite(**vars(catalog.site(harm))))
    return path


def _unrelated_harms(catalog: Catalog, origin: Origin, harms: list[Row]) -> list[HarmDone]:
    """Harm from other lines, which mending this one will not cure."""
    stacks = {catalog.row("sites", flow["site"])["stack"] for flow in origin.history if flow["cause"]}
    found: list[HarmDone] = []
    for harm in harms:
        birth = catalog.row("flows", catalog.row("flows", harm["flow"])["birth"])
        stack = catalog.row("sites", birth["site"])["stack"]
        if stack not in stacks and len(found) < _MOST_OTHERS:
            stacks.add(stack)
            done = _harm_done(catalog, harm)
            found.append(replace(done, text=f"{done.text}, from {wording.op_and_line(catalog, birth['site'])}"))
    return found
