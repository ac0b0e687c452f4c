"""The whole answer for one harm: its origin, mechanism and path, or why the origin cannot be told."""

from dataclasses import replace

from opscope.analysis import wording
from opscope.analysis.catalog import Catalog, MissingRow
from opscope.analysis.results import HarmDone, PathSite, Why
from opscope.analysis.why import guarded
from opscope.analysis.why.background import background, clock_of, in_own_terms
from opscope.analysis.why.birth import Birth
from opscope.analysis.why.mechanisms import UNDEFINED_FORMS, explain
from opscope.analysis.why.origin import Origin, find_origin, is_arrival, local_history
from opscope.analysis.why.syntax import heading_only
from opscope.recording.parts import Part
from opscope.recording.reader import Row
from opscope.recording.records import Site
from opscope.recording.vocabulary import DELIBERATE, Cause, Harm, Kind, Phase

_MOST_OTHERS = 4
_SECOND_HAND = (Cause.RECEIVED, Cause.CONVERTED, Cause.SPREAD, Cause.GRADIENT, Cause.SCALAR)
_HARMS: dict[str, str] = {
    Harm.LOSS: "{value} reached the loss",
    Harm.GRADIENT: "{value} reached {target}",
    Harm.STATE: "{value} was written into {target}",
    Harm.CHOICE: "{value} reached a choice ({target})",
    Harm.SCALER: "{value} gradients made the loss scaler skip an update even at a scale of 1 or less",
    Harm.STALL: "{value} made the program skip or zero its last {target} updates, beginning",
    Harm.OVERFLOW: "An overflow vanished in {target} and changed its result",
    Harm.READ_OUT: "{value} was read out ({target})",
    Harm.ERROR: "{value} ended the program",
}
_PHASES: dict[str, str] = {
    Phase.FORWARD: "the forward pass",
    Phase.BACKWARD: "the backward pass",
    Phase.OPTIMIZER: "the optimizer's update",
}


def explain_harm(catalog: Catalog, harm: Row, later_harms: list[Row]) -> Why | None:
    """None if it proves to be no harm."""
    try:
        origin = find_origin(catalog, harm)
        return None if _is_peers_intent(origin, harm) else _explained(catalog, origin, harm, later_harms)
    except MissingRow as error:
        reason = f"its history is damaged: {error}"
        summary = (
            f"A non-finite value did harm at step {harm['step']}. Cannot tell where it was born, because {reason}."
        )
        return Why("unknown", gaps=[reason], summary=summary)


def _is_peers_intent(origin: Origin, harm: Row) -> bool:
    """To read out a deliberate value is no harm, but the process that read this one could not know what it was."""
    causes = [flow["cause"] for flow in origin.history if flow["cause"]]
    return harm["kind"] == Harm.READ_OUT and origin.has_crossed and bool(causes) and causes[-1] in DELIBERATE


def _explained(catalog: Catalog, origin: Origin, harm: Row, later_harms: list[Row]) -> Why:
    done = _harm_done(catalog, harm)
    path = _path(catalog, origin, harm)
    if reason := _reason_to_doubt(catalog, origin):
        summary = f"{done.text}. Cannot tell where it was born, because {reason}."
        alarm = guarded.unexplained(catalog.part)  # which has the command that traces it
        return Why(
            "unknown", path=path, gaps=[reason], summary=summary, harm=done, remedy=alarm.remedy if alarm else None
        )

    blamed = origin.history[origin.at] if origin.at < len(origin.history) else harm
    home = catalog.of(blamed)
    birth, site = Birth(home, blamed, origin.history), home.site(blamed)
    if origin.cause == Cause.DATA and birth.op == "Const":  # an array that was traced into a graph
        site = replace(site, phase=Phase.INPUT)
    explanation, iteration = explain(birth, origin), blamed.get("iteration")
    details = explanation.details[:]
    if returned := next((flow for flow in origin.history[origin.at :] if flow["inferred"]), None):
        where = wording.op_and_line(catalog.of(returned), returned["site"])
        details.append(f"The value was read out, and is taken to be the one that came back in {where}.")
    behind = background(birth, explanation, origin.history[origin.at :])
    clock = clock_of(origin.history[origin.at :], site.step)
    at_harm = in_own_terms(clock_of(origin.history, harm["step"]), harm["step"])
    birthplace = _birthplace(site, iteration, origin, harm, catalog.reader.parts, in_own_terms(clock, site.step))
    return Why(
        "fault",
        origin=site,
        mechanism=explanation.text,
        path=path,
        summary=f"{done.text}{at_harm}. {birthplace}",
        iteration=iteration,
        harm=done,
        mechanism_id=explanation.id,
        details=details,
        remedy=wording.in_words_of(catalog.part.facts.get("framework"), behind.remedy),
        source=[heading_only(home.excerpt(frame)) for frame in home.inner_frames(blamed["site"])],
        elements=birth.elements(),
        trend=behind.trend,
        causes=behind.causes,
        rows=behind.rows,
        batch=behind.batch,
        clock=clock,
        other_sources=_other_sources(catalog, origin),
        other_harms=_unrelated_harms(catalog, origin, later_harms),
    )


def _other_sources(catalog: Catalog, origin: Origin) -> list[Site]:
    own = {(catalog.of(flow), flow["id"]) for flow in origin.history}
    births = dict.fromkeys(
        (catalog.of(flow), key) for flow in origin.history[origin.at :] for key in flow["others"] or ()
    )
    others = [home.row("flows", key) for home, key in births if (home, key) not in own]
    others = [flow for flow in others if flow["cause"] not in DELIBERATE or flow["cause"] == Cause.DATA]
    # What was received, or made of something received, is most likely this very value by another way.
    others = [flow for flow in others if flow["cause"] not in _SECOND_HAND or not catalog.part.facts.get("exchanges")]
    return [catalog.of(flow).site(flow) for flow in others[:_MOST_OTHERS]]


def _reason_to_doubt(catalog: Catalog, origin: Origin) -> str | None:
    if doubt := next((flow["doubt"] for flow in origin.history[origin.at :] if flow["doubt"]), None):
        return str(doubt)
    if origin.cause not in (Cause.OUTSIDE, Cause.EARLIER):
        return None
    root, home = origin.root, catalog.of(origin.root)
    seen = f"it was first seen in {wording.op_and_line(home, root['site'])} at step {root['step']}"
    seen += _on_rank(home.part.rank, catalog.reader.parts)
    if origin.cause == Cause.EARLIER:
        return f"it is older than the first recorded step ({seen}); begin recording earlier"
    return f"no recorded op wrote it ({seen}); an extension, another process or an unrecorded op did"


def _harm_done(catalog: Catalog, harm: Row) -> HarmDone:
    value = wording.non_finite_word(catalog.row("flows", harm["flow"]))
    text = _HARMS.get(harm["kind"], "{value} did harm").format(value=value, target=harm["target"])
    rank = _on_rank(catalog.part.rank, catalog.reader.parts)
    return HarmDone(harm["kind"], f"{text} at step {harm['step']}{rank}", catalog.site(harm))


def _on_rank(rank: int, parts: list[Part]) -> str:
    return f" on rank {rank}" if any(part.rank or part.facts.get("world_size") for part in parts) else ""


def _birthplace(site: Site, iteration: int | None, origin: Origin, harm: Row, parts: list[Part], own_terms: str) -> str:
    when = f" at step {site.step}{own_terms}" if site.step != harm["step"] else ""
    when += _on_rank(site.rank, parts)
    when += f" in attempt {site.attempt}" if any(part.attempt != site.attempt for part in parts) else ""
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
    # A value that this process made and was harmed by itself may have gone to the others on the way.
    is_shared = catalog.part.facts.get("world_size") and not origin.has_crossed
    sent = {row["flow"] for row in catalog.select("sends", columns="flow")} if is_shared else set()
    for at, flow in list(enumerate(origin.history))[origin.at :]:
        before, home, site, notes = origin.history[at - 1], catalog.of(flow), catalog.site_row(flow), []
        if flow["id"] in sent:
            notes, sent = ["shared with other ranks"], set()
        if at > origin.at and is_arrival(flow) and flow["rank"] != before["rank"]:
            notes.append(f"on rank {flow['rank']}, from rank {before['rank']}")
        if at > origin.at and flow["nan"] and not before["nan"] and catalog.site_row(before)["kind"] != "empty":
            form = UNDEFINED_FORMS.get(Kind.ADD if is_arrival(flow) else site["kind"])
            notes.append(f"{wording.non_finite_word(before).lower()} becomes NaN" + (f": {form}" if form else ""))
        forward_op = None if site["forward_site"] is None else home.row("sites", site["forward_site"])["op"]
        note, after_break = "; ".join(notes) or None, bool(path) and flow["skipped"]
        path.append(PathSite(**vars(home.site(flow)), forward_op=forward_op, note=note, after_break=after_break))
    if not path or path[-1].seq != harm["seq"]:
        path.append(PathSite(**vars(catalog.site(harm))))
    return path


def _unrelated_harms(catalog: Catalog, origin: Origin, harms: list[Row]) -> list[HarmDone]:
    """Harm from other lines, which mending this one will not cure."""
    stacks = {
        catalog.site_row(flow)["stack"] for flow in origin.history if flow["cause"] and catalog.of(flow) is catalog
    }
    found: list[HarmDone] = []
    for harm in harms:
        if catalog.part.facts.get("exchanges") and is_arrival(local_history(catalog, harm["flow"])[0]):
            continue
        birth = catalog.row("flows", catalog.row("flows", harm["flow"])["birth"])
        stack = catalog.row("sites", birth["site"])["stack"]
        if stack not in stacks and len(found) < _MOST_OTHERS:
            stacks.add(stack)
            done = _harm_done(catalog, harm)
            found.append(replace(done, text=f"{done.text}, from {wording.op_and_line(catalog, birth['site'])}"))
    return found
