"""Puts into words what differs at the op where two runs part."""

import math
import re
from collections.abc import Iterable

import numpy as np

from opscope.analysis.diff.causes import Root, Roots
from opscope.analysis.diff.events import NONE, Events
from opscope.analysis.diff.functions.function import MODE_HINT, Difference
from opscope.analysis.diff.functions.recogniser import Recogniser
from opscope.analysis.diff.matching import Matching, is_same_op
from opscope.analysis.diff.relevance import JUMP, Relevance
from opscope.analysis.diff.results import Cause, Change, Parting
from opscope.analysis.diff.updates import learning_rates
from opscope.analysis.wording import attribute
from opscope.recording.vocabulary import Kind, Phase

_MOST_NAMED = 6
_MODES = {"training", "train", "is_training", "use_input_stats", "dropout_p"}
_MODAL_LAYER = re.compile("dropout|batch_norm")
_FIGURES = ("min", "max", "mean", "norm", "zeros", "nan", "pos_inf", "neg_inf")
PLAIN = {
    Cause.RANDOM: "The runs draw different random numbers here.",
    Cause.INPUT: "The input differs as it enters the program.",
    Cause.WEIGHT: "An initial weight differs.",
    Cause.COLLECTIVE: "The runs receive different values from other processes.",
    Cause.EARLIER: "Its input comes from before the compared steps, so the runs may have parted earlier.",
    Cause.KERNEL: "The op, its inputs and its recorded arguments are the same, so it was computed in another way: by "
    "another kernel, device or order of summation, or with an argument that is not recorded.",
    Cause.AMPLIFIED: "The op is the same in both runs. It magnifies the small error of its inputs, as cancellation, "
    "underflow or a comparison of near ties does.",
    Cause.DRIFT: "No op makes the error jump. It builds up from rounding, and passes the tolerance here.",
}


class Narrator:
    def __init__(self, matching: Matching, relevance: Relevance) -> None:
        self._matching, self._events, self._relevance = matching, matching.events, relevance
        self._roots = Roots(matching, relevance)
        self._recogniser = Recogniser(matching.events)

    def parting(self, root: Root) -> Parting:
        events, matching = self._events, self._matching
        shown = root.shown, int(matching.partner[root.shown])
        changes = self._changes(root.a, root.b) if NONE not in (root.a, root.b) else []
        explanation, details = self._explanation(root, changes), self._details(root, changes)
        if options := self._options(root):
            root = root._replace(a=options[0].a.event, b=options[0].b.event, cause=Cause.ATTRIBUTE)
            explanation, changes = " ".join(own.sentence for own in options), [own.change for own in options]
            details = [own.a.hint for own in options if own.a.hint]
        return Parting(
            a=None if root.a == NONE else events.record(root.a),
            b=None if root.b == NONE else events.record(root.b),
            cause=root.cause,
            explanation=explanation,
            details=details,
            changes=changes,
            figures=figures(events, *shown),
            error=float(matching.error[root.shown]),
            input_error=float(self._relevance.input_error[root.shown]) if matching.tolerance else None,
            source_a=events.excerpts(shown[0] if root.a == NONE else root.a),
            source_b=events.excerpts(shown[1] if root.b == NONE else root.b),
        )

    def _options(self, root: Root) -> list[Difference]:
        """Those of a well-known function, where the ops' own arguments do not say it: each run spells it otherwise."""
        if NONE in (root.a, root.b) or root.cause not in (Cause.OP, Cause.ATTRIBUTE, Cause.OPERANDS):
            return []
        is_one_op = self._events.facts(root.a).kernel == self._events.facts(root.b).kernel
        given = [None not in (change.a, change.b) for change in self._roots.changed_attributes(root.a, root.b)]
        common = self._recogniser.in_common([root.a], [root.b])
        if not common or (is_one_op and given and all(given) and common[0][0].name != "gelu"):
            return []
        return self._recogniser.differences(*common[0])

    def _explanation(self, root: Root, changes: list[Change]) -> str:
        events = self._events
        if root.cause in PLAIN:
            return PLAIN[root.cause]
        if root.cause == Cause.COMPILED:
            return self._compiled(root)
        if NONE in (root.a, root.b):
            event, run = max(root.a, root.b), "A" if root.b == NONE else "B"
            if root.cause == Cause.DTYPE:
                return f"Only {run} casts to {events.facts(event).dtype} here."
            return f"Only {run} runs {self._ops(root.strays)} here."
        if root.cause == Cause.OP:
            ops = np.unique([*root.strays, root.a, root.b])
            return f"A runs {self._ops(ops[~events.in_b[ops]])} where B runs {self._ops(ops[events.in_b[ops]])}."
        if root.cause == Cause.OPERANDS:
            return self._operands(root.a, root.b)
        if root.cause == Cause.ATTRIBUTE:
            return " ".join(map(_sentence, self._roots.changed_attributes(root.a, root.b)))
        return " ".join(f"The {_sentence(change)}" for change in changes if change.name == root.cause)

    def _compiled(self, root: Root) -> str:
        if NONE not in (root.a, root.b):
            return "The compiled region that ends here gives other results in the two runs."
        run = "A" if root.b == NONE else "B"
        return f"Only {run} runs the region that ends here compiled, and the compiled code gives another result."

    def _ops(self, chosen: Iterable[int]) -> str:
        facts = [self._events.facts(event) for event in chosen]
        names = list(dict.fromkeys(site.op for site in [site for site in facts if site.kind != Kind.FILL] or facts))
        return ", ".join(names[:_MOST_NAMED]) + (" and more" if names[_MOST_NAMED:] else "")

    def _operands(self, a: int, b: int) -> str:
        only_a, only_b = self._roots.unlike_inputs(a, b)
        if not (only_a or only_b):
            return "It is given the same tensors in another order."
        sides = ("A", only_a), ("B", only_b)
        reads = [f"{run} reads the result of {self._events.place(own[0])}" for run, own in sides if own]
        return f"It is given different tensors: {'only ' * (len(reads) == 1)}{'; '.join(reads)}."

    def _details(self, root: Root, changes: list[Change]) -> list[str]:
        events, matching = self._events, self._matching
        event, error = max(root.a, root.b), matching.error[root.shown]
        details = []
        drawers = {events.in_b[stray] for stray in root.strays if events.facts(stray).draws}
        in_modal_layer = _MODAL_LAYER.search(" ".join(excerpt.frame.file for excerpt in events.excerpts(event)[1:]))
        drops = (
            (len(drawers) == 1 or in_modal_layer)
            and root.cause in (Cause.EXTRA_OP, Cause.OP)
            and not events.facts(event).builds
        )
        if drops or _MODES & {change.name for change in changes}:
            details.append(MODE_HINT)
        if root.cause in (Cause.RANDOM, Cause.WEIGHT) and events.facts(event).draws:
            details += self._extra_draw(root)
            if any(change.name == "dtype" for change in changes):
                details.append("One seed gives other numbers in another dtype. Draw in float32, and cast afterwards.")
        if root.cause == Cause.WEIGHT:
            modules = (events.facts(user).module for user in self._recogniser.terms.users(event))
            details += [f"It is used in module {module}." for module in list(filter(None, modules))[:1]]
        if root.cause == Cause.INPUT and events.facts(event).kind == Kind.INPUT and events.facts(event).module:
            details.append(
                "A module is the first to read it, so it may be a weight or a buffer from before the recording."
            )
        if NONE not in (root.a, root.b) and events.facts(event).phase == Phase.OPTIMIZER:
            details += learning_rates(events, root.a, root.b)
        if root.cause in (Cause.KERNEL, Cause.AMPLIFIED) and events.in_loop[events.inputs(event)].any():
            details.append("It ends a compiled loop, of which only the first iteration is compared. Look inside it.")
        if NONE not in (root.a, root.b) and self._is_permutation(root.shown):
            details.append("The results seem to hold the same elements in another order.")
        if math.isinf(error) and events.size[root.shown] == events.size[matching.partner[root.shown]]:
            details.append("The results have different numbers of NaN or Inf.")
        if matching.tolerance is None and root.cause != Cause.ATTRIBUTE and self._comes_to_rounding(root.shown):
            details.append("In this step it comes to no more than rounding. To look past that, compare with --rtol.")
        return details

    def _comes_to_rounding(self, shown: int) -> bool:
        """Judged by the later half of what differs in its step, since a regrouped sum has unlike terms."""
        events, matching = self._events, self._matching
        later = np.flatnonzero(matching.differs & ~events.in_b & (events.step == events.step[shown]))
        later = later[later >= shown]
        later = later[len(later) // 2 :]
        rounding = np.maximum(events.roundoff[later], events.roundoff[matching.partner[later]]).max()
        is_rounded = matching.error[shown] <= JUMP * rounding or events.facts(shown).kind not in (Kind.INPUT, Kind.FILL)
        return bool(is_rounded and np.mean(matching.error[later] <= JUMP * rounding) > 0.5)

    def _extra_draw(self, root: Root) -> list[str]:
        """A draw that only one run makes shifts every later one."""
        events = self._events
        is_earlier = np.arange(events.count) < np.where(events.in_b, root.b, root.a)
        extra = np.flatnonzero(is_earlier & (self._matching.partner == NONE) & events.are(lambda site: site.draws))
        places = [("AB"[bool(events.in_b[event])], events.place(event)) for event in extra[:1]]
        return [f"Only {run} drew before this at {place}, which shifts later draws." for run, place in places]

    def _is_permutation(self, a: int) -> bool:
        events, b = self._events, self._matching.partner[a]
        has_same_ends = events.min[a] == events.min[b] and events.max[a] == events.max[b]
        is_far = JUMP * events.roundoff[a] < self._matching.error[a] < math.inf
        return bool(has_same_ends and is_far and math.isclose(events.norm[a], events.norm[b], rel_tol=1e-12))

    def _changes(self, a: int, b: int) -> list[Change]:
        events = self._events
        one, other = events.facts(a), events.facts(b)
        changes = self._roots.changed_attributes(a, b) if is_same_op(one, other) else [Change("op", one.op, other.op)]
        changes = [change for change in changes if change.name != "shape"]
        changes += [Change("dtype", one.dtype, other.dtype), Change("device", one.device, other.device)]
        changes.append(Change("shape", events.row(a).get("shape"), events.row(b).get("shape")))
        return [change for change in changes if change.a != change.b]


def figures(events: Events, a: int, b: int) -> list[Change]:
    one, other = events.row(a), events.row(b)
    found = [Change(name, one.get(name), other.get(name)) for name in _FIGURES]
    return [figure for figure in found if figure.a or figure.b]


def _sentence(change: Change) -> str:
    return f"{change.name} is {attribute(change.name, change.a)} in A and {attribute(change.name, change.b)} in B."
