"""Finds what a recording kept of the op to blame, or why no op can be run alone."""

import json
from dataclasses import dataclass
from typing import Any

from opscope.analysis.inspection.index import Index
from opscope.analysis.why.birth import Birth
from opscope.analysis.why.origin import find_origin, is_arrival
from opscope.recording.errors import OpscopeError
from opscope.recording.reader import Row
from opscope.recording.records import Site
from opscope.recording.vocabulary import MADE_BY_AN_OP, Cause, Ingredient, Kind, Phase

_NOT_BY_AN_OP: dict[Cause | None, str] = {
    Cause.DATA: "it came in with the data",
    Cause.USED: "it came in with the data, or in uninitialised memory",
    Cause.UNINITIALISED: "it was in uninitialised memory",
    Cause.SCALAR: "it was a Python number or a scalar that was already non-finite",
    Cause.RECEIVED: "it arose in an exchange between processes",
}


@dataclass(frozen=True)
class FailingOp:
    """`recipe` is as the recording has it, unchecked. With an `incoming` gradient, it is that of the forward op."""

    origin: Site
    facts: dict[str, Any]
    recipe: dict[str, Any]
    tensors: dict[int, Row]  # rows of the ingredients table, by position
    incoming: Row | None
    forward_kernel: str | None  # of the op whose gradient it is a part of
    makes_nan: bool


def failing_op(index: Index) -> FailingOp:
    facts, origin = _birth(index)
    catalog, birth = facts.catalog, facts.flow
    if not (rows := catalog.select("recipes", "flow = ?", birth["id"])):
        raise OpscopeError(f"the recording lacks the arguments of {origin.op}; record the run again")
    if (row := rows[0])["op"] is None:
        raise OpscopeError(f"{origin.op} cannot be run alone, because {row['obstacle'] or 'it was not kept'}")
    ingredients = catalog.select("ingredients", "flow = ? ORDER BY position", birth["id"])
    incoming = _incoming_gradient(facts, ingredients) if row["forward"] and _leaves_its_gradient(facts) else None
    role = Ingredient.FORWARD if incoming else Ingredient.OP
    return FailingOp(
        origin,
        catalog.part.facts,
        json.loads(row["forward" if incoming else "op"]),
        {own["position"]: own for own in ingredients if own["role"] == role},
        incoming,
        facts.forward["kernel"] if facts.forward else None,
        makes_nan=bool(birth["nan"]),
    )


def _birth(index: Index) -> tuple[Birth, Site]:
    """What `why` blames. Its history has what came after it, up to the harm."""
    if index.reader.source:
        raise OpscopeError("repro needs a recording of opscope's own: a dump or a model lacks the op's arguments")
    answer = index.why
    if answer.origin is None or answer.harm is None or (harmed := answer.harm.site) is None:
        reason = "the run is healthy" if answer.verdict == "healthy" else "no origin is known (see opscope why)"
        raise OpscopeError(f"there is no op to reproduce: {reason}")
    catalog = index.of(harmed.attempt, harmed.rank)
    for harm in catalog.select("harms", "seq = ? AND kind = ? ORDER BY stops DESC, id", harmed.seq, answer.harm.kind):
        found = find_origin(catalog, harm)
        blamed = found.history[found.at] if found.at < len(found.history) else harm
        if (blamed["rank"], blamed["seq"]) != (answer.origin.rank, answer.origin.seq):
            continue
        cause = Cause.RECEIVED if found.cause and is_arrival(blamed) else found.cause
        if cause not in MADE_BY_AN_OP:
            reason = _NOT_BY_AN_OP.get(cause, "the program wrote it as a constant, or allowed it")
            raise OpscopeError(f"no single op made the value: {reason} (see opscope why)")
        return Birth(catalog.of(blamed), blamed, [*found.history[found.at + 1 :], harm]), answer.origin
    raise OpscopeError("there is no op to reproduce: the recording lacks the history of the harm")


def _leaves_its_gradient(birth: Birth) -> bool:
    """A formula may mask or absorb the value. It then does harm only by vanishing, or in a higher derivative."""
    for later in birth.history:
        if birth.catalog.of(later) is not birth.catalog:
            return True
        if (forward := birth.catalog.site_row(later)["forward_site"]) != birth.site["forward_site"]:
            return forward is None or birth.catalog.row("sites", forward)["phase"] != Phase.BACKWARD
    return False


def _incoming_gradient(birth: Birth, ingredients: list[Row]) -> Row | None:
    """Of what the gradient's ops read, it is the one tensor that a later op's gradient made, or that began the pass."""
    if known := next((own for own in ingredients if own["role"] == Ingredient.GRADIENT), None):
        return known
    if birth.tensor is None or (forward := birth.upstream.forward_of(birth.tensor)) is None:
        return None
    for own in (own for own in ingredients if own["role"] == Ingredient.CANDIDATE and own["shape"] == forward.shape):
        made = birth.upstream.tensor(own["seq"])
        if made is None or made.seq <= forward.seq or made.site["forward_site"] == birth.site["forward_site"]:
            continue
        if made.site["phase"] == Phase.BACKWARD or made.kind == Kind.FILL:
            return own
    return None
