"""All that a check is given of one process, and how it reports."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sized
from dataclasses import replace
from functools import cached_property
from typing import Literal

from opscope.analysis.catalog import Catalog
from opscope.analysis.results import Finding
from opscope.analysis.training.loading import Loader, chosen_steps
from opscope.analysis.training.passes import Pass, Weight
from opscope.analysis.training.values import Op, Value, in_order, reachable
from opscope.analysis.why.syntax import heading_only
from opscope.recording.errors import OpscopeError
from opscope.recording.phrases import count, place
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Gauge, Kind, Phase

FEWEST_STEPS = 3  # on which anything is judged that could change from step to step
_MOST_PASSES_OF_A_LOSS = 6
_LOOP_EDGES = ("carry", "while", "statelesswhile")
_MOST_COPIES = 6


class CannotLook(OpscopeError):
    """Why the run cannot show a kind."""


class Run:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.facts, self.loader = catalog, catalog.part.facts, Loader(catalog)
        self.left_out: str | None = None  # by the check that is running
        self.replacements = catalog.select("replacements", "true ORDER BY seq")
        self._weight_rows = catalog.select("weights", "true ORDER BY step, seq")
        self._sampled = sorted({row["step"] for row in self._weight_rows})
        asked_for = {(row["birth_site"], row["site"]): row["step"] for row in self.replacements[::-1]}
        self.steps = chosen_steps(catalog, self._sampled, sorted(set(asked_for.values())))
        self.values = self.loader.graph(self.steps, (row["seq"] for row in self._weight_rows))

    @cached_property
    def weights(self) -> dict[int, Weight]:
        weights: defaultdict[int, Weight] = defaultdict(Weight)
        for row in self._weight_rows:
            weights[row["weight"]].rows.append(row)
            weights[row["weight"]].values += [self.values[row["seq"]]] if row["seq"] in self.values else []
        return dict(weights)

    @cached_property
    def all_passes(self) -> list[Pass]:
        """Of the steps that were read. Only those of sampled steps know their weights."""
        by_step: defaultdict[int, dict[Value, Weight]] = defaultdict(dict)
        for row in self._weight_rows:
            value = self.values.get(row["seq"])
            # A leaf that is made anew in each step is an input whose gradient is taken.
            if value and (row["held"] or row["declared"] or value.origin.step < row["step"]):
                # A cast that was made once, in setting up, stays on PyTorch's graph in the weight's place.
                older = [own for own in value.users if own.kind == Kind.CAST and own.tracked and own.step < row["step"]]
                by_step[row["step"]] |= dict.fromkeys([value, *older], self.weights[row["weight"]])
        marks = (value for value in self.values.values() if value.op.marks_loss and value.inputs)
        return [Pass(mark, by_step.get(mark.step, {})) for mark in marks]

    @cached_property
    def passes(self) -> list[Pass]:
        """A few of each loss, from sampled steps. The first step also sets the program up, so it is the last resort."""
        by_loss: defaultdict[int, list[Pass]] = defaultdict(list)
        for own in self.all_passes:
            by_loss[own.mark.op.stack] += [own] * bool(own.weights)
        chosen = []
        for passes in by_loss.values():
            later = list({own.step: own for own in passes[::-1] if own.step}.values())[::-1] or passes[:1]
            half = _MOST_PASSES_OF_A_LOSS // 2
            chosen += later[:half] + later[half:][-half:]
        return sorted(chosen, key=lambda own: own.mark.seq)

    def require_passes(self, steps: int = 1) -> list[Pass]:
        if not self.passes:
            raise CannotLook("no loss was seen to be differentiated")
        if (seen := len({own.step for own in self.passes})) < steps:
            is_one_call = self.step_count > steps + 1 and self.has_loops
            raise CannotLook(
                "the steps ran inside compiled code"
                if is_one_call
                else f"{count(seen, 'training step')} cannot show it"
            )
        return self.passes

    @cached_property
    def has_loops(self) -> bool:
        return any(op.primitive in _LOOP_EDGES for op in self.loader.ops.values())

    def readings(self, gauge: Gauge) -> dict[Op, list[Row]]:
        if self.has_loops:
            self.left_out = "not inside the loops of compiled code"
        by_op: defaultdict[Op, list[Row]] = defaultdict(list)
        for row in self.catalog.select("readings", "gauge = ? ORDER BY seq", str(gauge)):
            if op := self.loader.ops.get(row["site"]):
                by_op[op].append(row)
        return dict(by_op)

    @cached_property
    def by_op(self) -> dict[Op, list[Value]]:
        by_op: defaultdict[Op, list[Value]] = defaultdict(list)
        for value in self.values.values():
            by_op[value.op] += [value] * value.is_loaded
        return dict(by_op)

    def values_of(self, is_wanted: Callable[[Op], bool]) -> list[Value]:
        return in_order(value for op, values in self.by_op.items() if is_wanted(op) for value in values)

    def marks(self, primitive: str) -> list[Value]:
        """The calls of `step`, `zerograd` or `nograd`, which only PyTorch has."""
        return self.values_of(lambda op: op.primitive == primitive)

    @cached_property
    def latest_passes(self) -> list[Pass]:
        """One of each loss."""
        return list({one.mark.op.stack: one for one in self.passes}.values())

    @property
    def is_pytorch(self) -> bool:
        """There alone optimizers hold weights, and every read-out is recorded."""
        return self.facts.get("framework") == "torch"

    @property
    def step_count(self) -> int:
        return int(self.facts.get("steps", 0))

    @cached_property
    def differentiated_stacks(self) -> set[int]:
        return {op.stack for op in self.loader.ops.values() if op.phase == Phase.BACKWARD}

    @cached_property
    def feeds_training(self) -> set[Value]:
        """What a loss or a gradient was computed from, in any step. Running statistics play no part in training."""
        ends = (value for value in self.values.values() if value.op.marks_loss or value.is_backward)
        return reachable(ends, lambda value: (own for own in value.inputs if not own.op.is_running_statistic))

    @cached_property
    def updates(self) -> list[Value]:
        """The new values of weights, as far as they were computed from gradients."""
        read = [value for weight in self.weights.values() for value in weight.values]
        ops = {origin.op for value in read if (origin := value.origin).step or origin.is_from_gradient}
        return [
            value for op in ops for value in self.by_op.get(op, ()) if value.is_from_gradient and not value.is_backward
        ]

    @cached_property
    def update_ops(self) -> set[Op]:
        return {update.op for update in self.updates}

    @cached_property
    def losses(self) -> dict[int, float]:
        """The first of each step."""
        rows = self.catalog.select("steps", "isfinite(loss) ORDER BY step DESC, time DESC", columns="step, loss")
        return dict(sorted({row["step"]: row["loss"] for row in rows}.items()))

    def was_loaded(self, weight: Weight) -> bool:
        """Whether its values came from a checkpoint or another model, and not from its initialiser."""
        value = weight.values[0]
        for _ in range(_MOST_COPIES):
            inputs = self.loader.earlier(value)
            if value.kind not in (Kind.VIEW, Kind.CAST, Kind.MOVE) or not inputs:
                break
            if value.primitive == "copy" and value.op.name == "copy_":
                return True
            value = inputs[0]
        is_outside = value.kind == Kind.INPUT and self.is_pytorch
        return is_outside or value.op.phase == Phase.OPTIMIZER

    def line(self, stack: int | None) -> str:
        frames = self.catalog.inner_frames_of(stack) if stack is not None else []
        frame = self.catalog.frame(frames[0]) if frames else None
        return place(frame.file, frame.line) if frame else place(None, None)

    def _definition_of(self, op: Op) -> int | None:
        """That of its layer, if the only line of the user's that it ran under is the call of a trainer."""
        if op.module is None or all(
            own.caller[0] != op.caller[0] for own in self.loader.ops.values() if own.marks_loss
        ):
            return None
        return next((row["stack"] for row in self.catalog.select("layers", "module = ?", op.module)), None)

    def finding(
        self,
        at: Value | Row,
        certainty: Literal["certain", "suspected"],
        text: str,
        remedy: str,
        *,
        stack: int | None = None,
    ) -> Finding:
        """`at` is a value, or a row with a `site`, a `step` and a `seq`. With a `stack`, its line is shown instead."""
        catalog = self.catalog
        row = {"site": at.op.id, "step": at.step, "seq": at.seq} if isinstance(at, Value) else at
        site = catalog.site(row)
        stack = self._definition_of(self.loader.ops[row["site"]]) if stack is None else stack
        frames = catalog.inner_frames_of(catalog.row("sites", row["site"])["stack"] if stack is None else stack)
        source = heading_only(catalog.excerpt(frames[0])) if frames else None
        if source:
            library = catalog.frame(frames[1]) if len(frames) > 1 else None
            site = replace(
                site,
                file=source.frame.file,
                line=source.frame.line,
                function=source.frame.function,
                library_frame=library,
            )
        return Finding(**vars(site), certainty=certainty, text=text, remedy=remedy, source=source)


def named(weights: Iterable[Weight]) -> str:
    """Such as `head.weight, head.bias and 4 other weights`."""
    names = list(dict.fromkeys(weight.name for weight in weights))
    *first, last = [*names[:2], count(len(names) - 2, "other weight")] if len(names) > 3 else names
    return f"{', '.join(first)} and {last}" if first else last


def it_or_them(weights: Sized) -> str:
    return "it" if len(weights) == 1 else "them"


def shape_of(value: Value) -> str:
    return str(list(value.shape or ()))
