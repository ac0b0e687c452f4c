"""`why` for a tfdbg dump: the same answer, worded for what a dump holds."""

from dataclasses import dataclass, replace

from opscope.analysis import wording
from opscope.analysis.catalog import Catalog
from opscope.analysis.results import HarmDone, PathSite, Why
from opscope.analysis.why.birth import Birth
from opscope.analysis.why.explanation import Explanation
from opscope.analysis.why.mechanisms import explain
from opscope.analysis.why.origin import Origin, find_origin
from opscope.analysis.why.verdict import why
from opscope.recording.phrases import bad_counts
from opscope.recording.reader import Reader, Row
from opscope.recording.vocabulary import Cause, Harm, Kind, Phase

_ABOVE_ZERO = "Keep the argument above zero, for example with tf.maximum(x, eps)."
_SAFE_DIVISOR = "Keep the divisor away from zero: add a small epsilon, or use tf.math.divide_no_nan."
_CLIP = "Clip the argument to the op's domain."
# By kind: what a NaN means, what an Inf means, and the remedy.
_DOMAINS: dict[str, tuple[str, str, str]] = {
    Kind.LOG: ("log of a negative number", "log of zero", _ABOVE_ZERO),
    Kind.XLOGY: ("log of a negative number", "log of zero", _ABOVE_ZERO),
    Kind.LOG1P: ("log1p of less than -1", "log1p of -1", "Keep the argument above -1."),
    Kind.SQRT: ("sqrt of a negative number", "", _ABOVE_ZERO),
    Kind.RSQRT: ("sqrt of a negative number", "division by the sqrt of zero", _ABOVE_ZERO),
    Kind.DIV: (
        "division by zero (0 / 0)",
        "division by zero, or by a number so small that it overflows",
        _SAFE_DIVISOR,
    ),
    Kind.RECIPROCAL: ("", "division by zero", _SAFE_DIVISOR),
    Kind.REMAINDER: ("division by zero", "", _SAFE_DIVISOR),
    Kind.POW: (
        "pow of a negative base to a fractional power",
        "pow of zero to a negative power, or overflow",
        "Keep the base above zero, and the exponent small.",
    ),
    **dict.fromkeys(
        (Kind.ACOS, Kind.ACOSH, Kind.ATANH, Kind.LOGIT), ("outside its domain", "at the edge of its domain", _CLIP)
    ),
    Kind.GAMMA: ("at a pole", "at a pole", _ABOVE_ZERO),
    Kind.LINALG: ("a singular or indefinite matrix", "a singular matrix", "Add a little jitter to the diagonal."),
}
_WHOLE_PATH, _PATH_ENDS = 12, 5
_NO_END = "A dump does not mark its end, so this covers only the records that reached the disk."


@dataclass(frozen=True)
class LinkedSite(PathSite):
    """`inferred` says that the dump holds no edge from the site before this one."""

    inferred: bool = False


def why_in_dump(reader: Reader, attempt: int | None = None) -> Why:
    answer = why(reader, attempt)
    if answer.harm is None or answer.harm.site is None:
        return replace(answer, details=answer.details + [_NO_END] * (answer.verdict == "healthy"))
    part = next(part for part in reader.parts if part.attempt == answer.harm.site.attempt)
    catalog = Catalog(reader, part)
    harms = catalog.select("harms", "true ORDER BY stops DESC, id")
    origin, done = find_origin(catalog, harms[0]), _reworded(catalog, answer.harm, harms)
    inferred = {flow["seq"] for flow in origin.history if flow["inferred"]}
    summary = done.text + answer.summary.removeprefix(answer.harm.text)
    answer = replace(
        answer,
        harm=done,
        summary=summary,
        other_harms=[_reworded(catalog, other, harms) for other in answer.other_harms],
        path=[_linked(answer.path, at, inferred) for at in range(len(answer.path))],
    )
    return _with_mechanism(catalog, answer, origin) if answer.verdict == "fault" else answer


def _linked(path: list[PathSite], at: int, inferred: set[int]) -> LinkedSite:
    site = LinkedSite(
        **vars(path[at]), inferred=at > 0 and path[at].seq in inferred and path[at - 1].seq != path[at].seq
    )
    # A note keeps a site from being left out of the drawing, and a long loop has a link in each iteration.
    is_drawn = len(path) <= _WHOLE_PATH or min(at, len(path) - 1 - at) < _PATH_ENDS
    return (
        replace(site, note="; ".join(filter(None, [site.note, "inferred link"])))
        if site.inferred and is_drawn
        else site
    )


def _reworded(catalog: Catalog, done: HarmDone, harms: list[Row]) -> HarmDone:
    if done.kind in set(Harm) or done.site is None:
        return done
    harm = next(harm for harm in harms if (harm["kind"], harm["seq"]) == (done.kind, done.site.seq))
    rest = done.text[done.text.index(f" at step {harm['step']}") :]
    return replace(
        done, text=f"{wording.non_finite_word(catalog.row('flows', harm['flow']))} left {harm['target']}{rest}"
    )


def _with_mechanism(catalog: Catalog, answer: Why, origin: Origin) -> Why:
    birth = Birth(catalog, flow := origin.history[origin.at])
    has_values = birth.result is not None
    found = explain(birth, origin) if has_values or origin.cause != Cause.COMPUTED else _from_counts(birth)
    if found.id == "domain" and birth.kind in _DOMAINS:
        found = replace(found, remedy=_DOMAINS[birth.kind][-1])
    details = found.details + [row["text"] for row in catalog.select("caveats", f"flow = {flow['id']}")]
    if birth.site["phase"] == Phase.BACKWARD and answer.source:
        details.append(
            "The line is that of its forward op, which is inferred."
            if birth.forward
            else "The dump does not show its forward op, so the line is the one that asked for gradients."
        )
    if answer.origin and answer.origin.file is None:
        details.insert(0, f"The op is {answer.origin.name} ({answer.origin.op}); the dump has no source line for it.")
    return replace(
        answer, mechanism=found.text, mechanism_id=found.id, remedy=found.remedy, details=details, trend=found.trend
    )


def _from_counts(birth: Birth) -> Explanation:
    """Only what follows from the op's type and from which non-finite values it gave."""
    flow = birth.flow
    has_nan, has_inf = flow["nan"] != 0, flow["nan"] is None or bool(flow["pos_inf"] or flow["neg_inf"])
    gave = f"{birth.op} gave {bad_counts(flow['nan'], flow['pos_inf'], flow['neg_inf'], ' and ') or 'NaN or Inf'}"
    if birth.site["phase"] == Phase.BACKWARD and (birth.kind in _DOMAINS or birth.op.endswith("Grad")):
        of = f"the derivative of {birth.forward['op']}" if birth.forward else "a derivative"
        text = f"singular gradient: {of} is infinite or undefined here: {gave}."
        return Explanation("singular_gradient", text, "Keep the argument off that point, for example with an epsilon.")
    if birth.kind in _DOMAINS:
        for_nan, for_inf, remedy = _DOMAINS[birth.kind]
        if names := dict.fromkeys(filter(None, [for_nan * has_nan, for_inf * has_inf])):
            joint = ", or " if flow["nan"] is None else ", and "
            return Explanation("domain", f"{joint.join(names)}: {gave}.", remedy)
    if birth.kind == Kind.MEAN and has_nan:
        text = f"the mean of an empty tensor, or of values whose sum overflows: {gave}."
        return Explanation("empty_reduction", text, "Skip this term when nothing is selected.")
    if (not has_nan and birth.kind != Kind.OTHER) or birth.kind in (
        Kind.EXP,
        Kind.CAST,
        Kind.MUL,
        Kind.MATMUL,
        Kind.SUM,
    ):
        limit = f" The largest {birth.dtype} is {birth.limits.largest:.5g}." if birth.limits else ""
        return Explanation("overflow", f"overflow: {gave}.{limit}", "Scale, normalise or clip the values that come in.")
    return Explanation("unknown", f"{gave} from finite inputs. A dump in FULL_TENSOR mode would show their values.")
