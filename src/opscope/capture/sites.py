"""Gives each op a name that is the same in every step and run, and stores what does not change as a site."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from opscope.capture.stacks import Frame, Stack
from opscope.capture.watches import SUMMARY, VALUE, Watch, matches, tensor_name
from opscope.recording.vocabulary import Gauge, Kind, Phase
from opscope.recording.writer import Writer

# Repeats of an op within a step get names of their own up to these limits. Later ones share a name and are numbered.
MOST_REPEATS = 1024
_MOST_SITES = 100_000

Attributes = tuple[tuple[str, Any], ...]


class OpType(NamedTuple):
    op: str
    kernel: str
    kind: Kind


@dataclass(eq=False, slots=True)
class Repeats:
    """The names of the first, second, ... run of one op within a step."""

    prefix: str
    names: list[str] = field(default_factory=list)
    name_epoch: int = -1
    count: int = 0


@dataclass(eq=False, slots=True)
class Place:
    """One op type at one stack in one module. It has a site for each repeat, output and dtype."""

    type: OpType
    phase: Phase
    module: str | None
    stack: Stack
    run_stack: Stack
    forward: "Site | None"
    repeats: Repeats
    sites: dict[tuple[str, int | None, Any], "Site"] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Site:
    id: int
    node: str
    name: str
    place: Place
    dtype: str | None
    attributes: Attributes
    wants: frozenset[str]  # what watches ask of it
    wants_statistics: bool
    gauge: Gauge | None = None  # what the checks measure of it, where it runs eagerly

    @property
    def keeps_value(self) -> bool:
        return VALUE in self.wants


class Sites:
    def __init__(self, writer: Writer, watches: Sequence[Watch], *, is_detailed: bool) -> None:
        self.names: list[str] = []
        self.unmatched_watches = list(watches)
        self._writer, self._watches, self._is_detailed = writer, watches, is_detailed
        self._repeats: dict[tuple[str, tuple[Frame, ...]], Repeats] = {}
        self._taken: Counter[str] = Counter()

    def place(
        self,
        op_type: OpType,
        phase: Phase,
        stack: Stack,
        *,
        scope: str | None,
        module: str | None,
        local_frames: tuple[Frame, ...],
        run_stack: Stack,
        forward: Site | None,
    ) -> Place:
        """`local_frames` are the frames within `scope`. They alone decide the name, whoever calls the scope."""
        prefix = f"{scope or _line_scope(stack)}/{op_type.op.rstrip('_')}"
        repeats = self._repeats.setdefault((prefix, local_frames), Repeats(prefix))
        return Place(op_type, phase, module, stack, run_stack, forward, repeats)

    def next_node(self, place: Place, name_epoch: int) -> tuple[str, int | None]:
        """The name of this run of the op, and its iteration if it shares the name with an earlier run."""
        repeats = place.repeats
        if repeats.name_epoch != name_epoch:
            repeats.name_epoch, repeats.count = name_epoch, 0
        count, names = repeats.count, repeats.names
        repeats.count += 1
        if count < len(names):
            return names[count], None
        if names and (count >= MOST_REPEATS or len(self.names) >= _MOST_SITES):
            return names[-1], count - len(names) + 1
        number = self._taken[repeats.prefix]
        self._taken[repeats.prefix] += 1
        names.append(f"{repeats.prefix}_{number}" if number else repeats.prefix)
        return names[-1], None

    def add(
        self,
        place: Place,
        node: str,
        slot: int | None,
        dtype: str | None,
        device: str | None,
        attributes: Attributes,
        *,
        is_watchable: bool = True,
    ) -> Site:
        name = tensor_name(node, slot)
        matching = [
            watch for watch in self._watches if is_watchable and matches(watch, node, slot, place.type.op, dtype)
        ]
        self.unmatched_watches = [watch for watch in self.unmatched_watches if watch not in matching]
        wants = frozenset(want for watch in matching for want in watch.keep)
        site = Site(len(self.names), node, name, place, dtype, attributes, wants, self._is_detailed or SUMMARY in wants)
        self.names.append(name)
        self._writer.add(
            "sites",
            id=site.id,
            name=name,
            **place.type._asdict(),
            slot=slot,
            dtype=dtype,
            device=device,
            phase=place.phase,
            module=place.module,
            stack=place.stack.id,
            run_stack=place.run_stack.id,
            forward_site=place.forward and place.forward.id,
            attributes=attributes,
        )
        return site


def _line_scope(stack: Stack) -> str:
    """Outside any module an op is named for its line, which no other op can renumber."""
    frame = stack.user_frame or stack.library_frame
    if frame is None:
        return "main"
    if frame.code.co_name.startswith("<"):
        stem = PurePath(frame.file.path).stem
        # A notebook cell's file name differs from run to run.
        label = "cell" if stem.startswith("<") or stem.isdigit() else stem
    else:
        label = frame.code.co_name
    return f"{label}@{frame.position[0]}"
