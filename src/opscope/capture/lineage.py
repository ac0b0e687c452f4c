"""The history of the non-finite elements that are alive, kept in memory and written when they do harm.

A *taint source* is the non-finite elements that began in one op for one cause. A *flow* is a source's presence in
one tensor. Each flow points to the flow that it came from, so a history lives exactly as long as its last tensor.
"""

import itertools
import json
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opscope.capture.recipe import Recipe
from opscope.capture.scene import Scene
from opscope.capture.sites import Site
from opscope.recording.summary import Summary
from opscope.recording.vocabulary import DELIBERATE, Cause, Phase
from opscope.recording.writer import Writer

# A history longer than this loses its middle: a value can be carried for a million steps.
_LONGEST_HISTORY = 256
_ENDS_KEPT = 32
_BIRTHS_REMEMBERED = 4
LARGEST_KEPT_OPERAND = 4 * 2**20
_MOST_KEPT_BYTES = 64 * 2**20
_MOST_HARMLESS_BYTES = 16 * 2**20

OperandRow = dict[str, Any]  # a row of the operands table


class Arrival(NamedTuple):
    """The exchange through which a taint source came from other processes, as the columns of its birth."""

    channel: str
    number: int
    sources: list[int]
    adds: bool


class Fused(NamedTuple):
    """Only compiled code makes it. `unrounded` is a dtype whose rounding that code leaves out on the way there."""

    unrounded: str | None


@dataclass(eq=False, slots=True)
class TaintSource:
    cause: Cause
    key: Hashable  # taint sources with one key are blamed alike, so they need not be told apart within a tensor
    operands: list[OperandRow] = field(default_factory=list)
    is_initial: bool = False  # born while the program was setting up
    has_had_nan: bool = False
    is_discarded: bool = False  # the program tested for it, and took another way
    masked_by: Site | None = None
    absorbed_by: Site | None = None
    expected_in: list[Any] = field(default_factory=list)  # the regions that were masked or absorbed
    arrival: Arrival | None = None
    scene: Scene | None = None
    fused: Fused | None = None
    recipe: Recipe | None = None

    @property
    def is_deliberate(self) -> bool:
        return self.cause in DELIBERATE

    @property
    def may_be_deliberate(self) -> bool:
        """Only the sender knows what a received value is, so the ops that make more of it are noted in case."""
        return self.is_deliberate or self.arrival is not None

    @property
    def was_harmless(self) -> bool:
        return self.masked_by is not None or self.absorbed_by is not None


@dataclass(eq=False, slots=True, weakref_slot=True)
class Flow:
    id: int
    seq: int
    site: Site
    step: int
    summary: Summary
    source: TaintSource
    parent: "Flow | None"
    _birth: "Flow | None"  # None in the birth itself, which a reference cycle would keep alive
    depth: int
    others: tuple["Flow", ...] = ()
    region: Any = None  # for data, the part of the entering tensor that it came from
    is_scaled: bool = False  # a gradient that a loss scaler will check, or a value computed from one
    is_gradient: bool = False  # or a value computed from one
    skipped: bool = False
    inferred: bool = False
    is_written: bool = False
    is_expected: bool = False  # the program masked these very elements, or used them harmlessly
    iteration: int | None = None  # of the compiled loop that it is in
    doubt: str | None = None  # why it cannot be trusted as part of an answer
    doubt_since: int | None = None  # the step from which tracing would settle that, if it is earlier than this flow's

    @property
    def is_unintended(self) -> bool:
        return not self.source.is_deliberate or self.source.cause in (Cause.DATA, Cause.UNINITIALISED)

    @property
    def birth(self) -> "Flow":
        return self._birth or self

    def history(self) -> Iterator["Flow"]:
        flow: Flow | None = self
        while flow is not None:
            yield flow
            flow = flow.parent


def by_blame(flow: Flow) -> tuple[bool, bool, bool, bool, int]:
    """Sorts first the flow that is likeliest to be at fault. A -Inf comes last, since it is also how zero is logged."""
    source, summary = flow.source, flow.summary
    return (
        source.is_deliberate,
        source.was_harmless,
        not summary.nan,
        not (summary.nan or summary.pos_inf),
        flow.birth.seq,
    )


class Lineage:
    def __init__(self, writer: Writer, budget: int) -> None:
        self.take_scene: Callable[[], Scene | None] = lambda: None
        self._writer = writer
        self._ids = itertools.count()
        self._alive: weakref.WeakSet[Flow] = weakref.WeakSet()
        self._written_seqs: set[int] = set()
        self._kept_bytes = 0
        self._writable_bytes = budget // 4
        self._recipe_bytes = budget // 16
        self._harmless_bytes = min(_MOST_HARMLESS_BYTES, budget // 8)
        self._births_shown: set[Hashable] = set()
        self._latest_births: dict[Hashable, Flow] = {}

    def has_room(self, size: int) -> bool:
        return size <= LARGEST_KEPT_OPERAND and self._kept_bytes + size <= _MOST_KEPT_BYTES

    def begin(
        self, cause: Cause, seq: int, site: Site, step: int, summary: Summary, parent: Flow | None = None
    ) -> Flow:
        place = site.place
        key = cause if cause in (Cause.LITERAL, Cause.ALLOWED) else (cause, place.stack, place.module)
        return self._new(Flow(next(self._ids), seq, site, step, summary, TaintSource(cause, key), parent, None, 0))

    def carry(self, parent: Flow, seq: int, site: Site, step: int, summary: Summary) -> Flow:
        flow = Flow(next(self._ids), seq, site, step, summary, parent.source, parent, parent.birth, parent.depth + 1)
        if flow.depth > _LONGEST_HISTORY:
            chain = list(itertools.takewhile(lambda link: link.source is flow.source, flow.history()))
            if len(chain) > 2 * _ENDS_KEPT:
                chain[_ENDS_KEPT].parent, chain[_ENDS_KEPT].skipped = chain[-_ENDS_KEPT], True
            flow.depth = 2 * _ENDS_KEPT
        return self._new(flow)

    def attach(self, birth: Flow, operands: list[OperandRow]) -> None:
        """Keep the inputs of the op that began a taint source. The first birth at each place is written at once."""
        birth.source.operands, birth.source.scene = operands, self.take_scene()
        size = _size(operands)
        self.hold(birth, size)
        if birth.source.cause != Cause.COMPUTED:
            return
        self._latest_births.pop(birth.source.key, None)
        self._latest_births[birth.source.key] = birth
        if len(self._latest_births) > _BIRTHS_REMEMBERED:
            del self._latest_births[next(iter(self._latest_births))]
        if birth.source.key not in self._births_shown:
            self._births_shown.add(birth.source.key)
            if size <= self._harmless_bytes:
                self._harmless_bytes -= size
                self._write_operands(birth)

    def hold(self, birth: Flow, size: int) -> None:
        """Count bytes that are kept for as long as the birth is."""
        self._kept_bytes += size
        weakref.finalize(birth, self._release, size).atexit = False

    def write(self, end: Flow) -> None:
        """Write the history of `end`, and the births of the taint sources that met it on the way."""
        history = list(end.history())
        births = [link.birth for flow in history for link in (flow, *flow.others)]
        for flow in (*history, *births):
            if not flow.is_written:
                self._write(flow)

    def write_loose_ends(self) -> None:
        """Write the latest NaNs that the program computed and never dealt with, for a verdict with no harm to show."""
        for birth in self._latest_births.values():
            if birth.source.has_had_nan and not (
                birth.source.was_harmless or birth.source.is_discarded or birth.is_scaled
            ):
                self.write(birth)

    def mark(self) -> int:
        return next(self._ids)

    def born_since(self, mark: int) -> list[Flow]:
        return [flow for flow in list(self._alive) if flow.id > mark and flow.birth is flow]

    def doubt_since(self, mark: int, doubt: str, step: int) -> None:
        """No flow that was made after the mark can be trusted. Tracing from `step` would settle them."""
        for flow in list(self._alive):
            if flow.id > mark and not flow.doubt:
                flow.doubt, flow.doubt_since = doubt, step
        self._latest_births = {key: birth for key, birth in self._latest_births.items() if birth.id < mark}

    def pin(self, seq: int) -> None:
        self._written_seqs.add(seq)

    def pinned_seqs(self) -> set[int]:
        return self._written_seqs | {flow.seq for flow in self._alive}

    def _new(self, flow: Flow) -> Flow:
        flow.is_scaled = flow.parent is not None and flow.parent.is_scaled
        flow.is_gradient = flow.site.place.phase == Phase.BACKWARD or bool(flow.parent and flow.parent.is_gradient)
        flow.source.has_had_nan |= bool(flow.summary.nan)
        self._alive.add(flow)
        return flow

    def _release(self, size: int) -> None:
        self._kept_bytes -= size

    def _write(self, flow: Flow) -> None:
        flow.is_written = True
        self._written_seqs.add(flow.seq)
        source, is_birth = flow.source, flow.birth is flow
        self._writer.add(
            "flows",
            id=flow.id,
            seq=flow.seq,
            site=flow.site.id,
            step=flow.step,
            birth=flow.birth.id,
            parent=flow.parent and flow.parent.id,
            skipped=flow.skipped,
            others=[other.birth.id for other in flow.others],
            cause=source.cause if is_birth else None,
            nan=flow.summary.nan,
            pos_inf=flow.summary.pos_inf,
            neg_inf=flow.summary.neg_inf,
            masked_by=source.masked_by and source.masked_by.id,
            absorbed_by=source.absorbed_by and source.absorbed_by.id,
            inferred=flow.inferred,
            iteration=flow.iteration,
            doubt=flow.doubt,
            clock=json.dumps(source.scene.clock) if is_birth and source.scene and source.scene.clock else None,
            **({"only_compiled": True, **source.fused._asdict()} if is_birth and source.fused else {}),
            **(source.arrival._asdict() if is_birth and source.arrival else {}),
        )
        if is_birth:
            self._write_operands(flow)
            self._write_recipe(flow)

    def _write_recipe(self, birth: Flow) -> None:
        recipe, birth.source.recipe = birth.source.recipe, None
        if recipe is None:
            return
        if (size := _size(recipe.ingredients)) > self._recipe_bytes:
            recipe = Recipe(obstacle="the disk budget left no room for its operands")
        else:
            self._recipe_bytes -= size
        self._writer.add("recipes", flow=birth.id, **recipe.columns())
        for ingredient in recipe.ingredients:
            self._writer.add("ingredients", flow=birth.id, **ingredient)

    def _write_operands(self, birth: Flow) -> None:
        operands, birth.source.operands = birth.source.operands, []
        for operand in operands:
            if (size := _size([operand])) > self._writable_bytes:
                operand["data"] = None
            else:
                self._writable_bytes -= size
            if operand["seq"] is not None:
                self._written_seqs.add(operand["seq"])
            self._writer.add("operands", flow=birth.id, **operand)


def _size(operands: Iterable[OperandRow]) -> int:
    return sum(len(operand.get("data") or b"") for operand in operands)
