"""Says in words how the origin came to do harm, and what usually cures it."""

import math
from dataclasses import replace

from opscope.analysis import wording
from opscope.analysis.catalog import Catalog
from opscope.analysis.why.birth import Birth
from opscope.analysis.why.causes.host_data import other_bytes
from opscope.analysis.why.causes.leads import Offence
from opscope.analysis.why.computed import explain_computed
from opscope.analysis.why.explanation import Explanation
from opscope.analysis.why.gradients import SAFE_WHERE
from opscope.analysis.why.origin import Origin
from opscope.analysis.wording import line_of, op_and_line
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Cause, Kind, Phase

UNDEFINED_FORMS: dict[str, str] = {
    Kind.MUL: "0 * inf",
    Kind.ADD: "inf - inf",
    Kind.SUB: "inf - inf",
    Kind.DIV: "inf / inf",
}
_MASK_FIRST = "Select or replace the masked elements before this op, not after: NaN * 0 is still NaN."


def explain(birth: Birth, origin: Origin) -> Explanation:
    found = _explain(birth, origin)
    return _only_when_compiled(birth, found) if birth.flow.get("only_compiled") else found


def _only_when_compiled(birth: Birth, found: Explanation) -> Explanation:
    """It has no clues, as the recorded results on the way here are not quite those of the compiled code."""
    text, remedy = f"{found.text} It happens only when compiled: ", found.remedy
    if (dtype := birth.flow["unrounded"]) in ("float16", "bfloat16"):
        text += f"the fused code keeps values in float32 on the way here, which eager code rounds to {dtype}."
        remedy = f"{remedy or ''} To round as eager code does, set torch._inductor.config.emulate_precision_casts."
    else:
        text += "the compiled code gives this op other values than eager code does."
    details = [*found.details, "Probes in the compiled code show the non-finite value at this line too."]
    return replace(found, text=text, remedy=remedy and remedy.strip(), details=details, clues=[], trend=[])


def _explain(birth: Birth, origin: Origin) -> Explanation:
    if origin.cause == Cause.COMPUTED:
        return _undefined_form(birth) or _through_unselected_branch(birth, origin, explain_computed(birth))
    if origin.cause == Cause.UNINITIALISED:
        return _uninitialised(birth, origin)
    if origin.cause in (Cause.DATA, Cause.EARLIER):
        return _bad_data(birth, origin)
    if origin.cause == Cause.RECEIVED:
        return _overflow_in_exchange(birth)
    if origin.cause == Cause.SCALAR:
        text = f"a non-finite scalar was used in {birth.op}: {birth.equation(birth.arguments)}."
        return Explanation("scalar", text, "Look at how that number is computed, outside the tensor code.")
    found = _masked_row(birth, origin) or _undefined_form(birth) or _escaped(birth, origin)
    masked = [value for value in birth.inputs if value.row["neg_inf"]]
    if clues := [clue for value in masked[:1] for clue in birth.follow(value, Offence.MASKED)]:
        return replace(found, clues=clues)
    return replace(found, details=[*found.details, _deliberate_source(birth.catalog, origin)])


def _uninitialised(birth: Birth, origin: Origin) -> Explanation:
    text = f"uninitialised memory: {birth.op} allocates a tensor without setting its values, and they were used."
    details = _first_use(birth.catalog, origin, "No op had written these elements when they were read by")
    return Explanation(
        "uninitialised",
        text,
        "Initialise it, with zeros or an nn.init function. If a custom kernel fills it, look at that kernel.",
        details,
    )


def _bad_data(birth: Birth, origin: Origin) -> Explanation:
    word = wording.non_finite_word(birth.flow)
    if birth.tensor and (writers := other_bytes(birth.tensor)):
        text = f"reused memory: bytes that were written as integers read as {word} in {birth.dtype} ({birth.share()})."
        details = _first_use(birth.catalog, origin, "It spread to other values in")
        return Explanation("reused_memory", text, None, details, clues=[*writers])
    text = f"bad input data: the tensor already held {word} when it entered here ({birth.share(with_first=True)})."
    remedy = "Fix, drop or mask these values where the data is read or prepared."
    if birth.op == "RestoreV2":
        remedy = "The checkpoint holds them. Restore an earlier one, and record the run that wrote this one."
    return Explanation("bad_data", text, remedy, _first_use(birth.catalog, origin, "It spread to other values in"))


def _overflow_in_exchange(birth: Birth) -> Explanation:
    senders = wording.ranks(birth.flow["sources"] or ())
    text = f"overflow in a collective: {senders} sent finite values, and combined they do not fit in {birth.dtype}"
    remedy = "Divide by the number of ranks before the collective rather than after it, or reduce in a wider dtype."
    return Explanation("collective_overflow", f"{text} ({birth.share()}).", remedy)


def _first_use(catalog: Catalog, origin: Origin, lead: str) -> list[str]:
    use = next((flow for flow in origin.history[1:] if flow["cause"]), None)
    if use is None:
        return []
    rank = "" if use["rank"] == origin.root["rank"] else f" on rank {use['rank']}"
    return [f"{lead} {op_and_line(catalog.of(use), use['site'])}, at step {use['step']}{rank}."]


def _masked_row(birth: Birth, origin: Origin) -> Explanation | None:
    before = origin.history[origin.at - 1]
    is_in_mask = not any(value.is_bad for value in birth.inputs if value.name in ("query", "key", "value"))
    if birth.kind in (Kind.SOFTMAX, Kind.ATTENTION) and is_in_mask and not before["nan"] and not before["pos_inf"]:
        share = birth.share(with_first=True)
        text = f"fully masked softmax: every entry of a row is -inf, so {birth.op} is 0 / 0 ({share})."
        remedy = (
            "Leave each row at least one unmasked entry, or mask with finfo(dtype).min and zero such rows afterwards."
        )
        return Explanation("masked_softmax", text, remedy)
    if origin.cause == Cause.REDUCED:
        text = f"{birth.op} let a masked value through, as when a whole row is masked: {birth.equation()}."
        return Explanation("masked_reduction", text, "Handle fully masked rows, or mask with a large finite value.")
    return None


def _undefined_form(birth: Birth) -> Explanation | None:
    firsts = [value.first for value in birth.inputs if value.first is not None]
    is_nan = birth.value is not None and math.isnan(birth.value)
    if (
        birth.kind not in UNDEFINED_FORMS
        or not is_nan
        or any(map(math.isnan, firsts))
        or not any(map(math.isinf, firsts))
    ):
        return None
    where = f" in the gradient of {birth.forward['op']}" if birth.forward else ""
    text = f"{UNDEFINED_FORMS[birth.kind]}{where}: {birth.equation()}."
    if birth.kind == Kind.MUL:
        return Explanation("zero_times_inf", text, "Replace the infinite elements first, with masked_fill or where.")
    remedy = "Mask with a large finite value, or replace the infinite elements before this op."
    return Explanation("inf_minus_inf" if birth.kind != Kind.DIV else "inf_over_inf", text, remedy)


def _escaped(birth: Birth, origin: Origin) -> Explanation:
    word = wording.non_finite_word(origin.root)
    inputs = [value for value in birth.inputs if value.first is not None and not math.isfinite(value.first)][:1]
    if origin.cause == Cause.GRADIENT:
        op = birth.forward["op"] if birth.forward else birth.op
        text = (
            f"a masked {word} reached a gradient: the backward pass of {op} multiplies by its input, and a zero "
            f"gradient times {word} is NaN ({birth.share(with_first=True)})."
        )
        return Explanation("masked_gradient", text, _MASK_FIRST)
    if origin.cause is None:
        return Explanation("unmasked", f"a deliberate {word} was not masked out, and {birth.op} used it.", _MASK_FIRST)
    what = "turned it into NaN" if origin.cause == Cause.CONVERTED else "spread it to other elements"
    text = f"a deliberate {word} was not masked out, and {birth.op} {what}: {birth.equation(inputs)}."
    return Explanation("unmasked", text, _MASK_FIRST)


def _deliberate_source(catalog: Catalog, origin: Origin) -> str:
    root = origin.root
    rank, catalog = "" if root["rank"] == catalog.part.rank else f" on rank {root['rank']}", catalog.of(root)
    word, line = wording.non_finite_word(root), line_of(catalog, root["site"]) + rank
    if root["cause"] in (Cause.LITERAL, Cause.ALLOWED):
        return f"The {word} was written as a constant at {line}."
    masked = "" if root["masked_by"] is None else f", and the program masks it at {line_of(catalog, root['masked_by'])}"
    return f"The {word} came in with the data at {line}{masked}."


def _through_unselected_branch(birth: Birth, origin: Origin, found: Explanation) -> Explanation:
    """A forward value that the program masked out, and that did harm through the backward pass all the same."""
    catalog, masked_by = birth.catalog, birth.flow["masked_by"]

    def is_gradient(flow: Row) -> bool:
        return bool(catalog.site_row(flow)["phase"] == Phase.BACKWARD)

    returned = next(filter(is_gradient, origin.history), None)
    if masked_by is None or returned is None or is_gradient(birth.flow):
        return found
    if catalog.row("sites", masked_by)["kind"] not in (Kind.WHERE, Kind.MOVE):
        return found
    text = (
        f"{found.text} This is an unselected where branch: the mask at {line_of(catalog, masked_by)} discards the "
        f"value, but the backward pass still multiplies it by a zero gradient, which gives NaN."
    )
    return replace(found, id="unselected_branch", text=text, remedy=SAFE_WHERE)
