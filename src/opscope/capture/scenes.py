"""Takes the scene of each birth, and writes it for those that do harm."""

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from opscope.capture.lineage import Flow, Lineage
from opscope.capture.scene import Member, Scene, nothing
from opscope.capture.stacks import Stacks
from opscope.capture.trainers import trainer_clock
from opscope.recording.vocabulary import Cause
from opscope.recording.writer import Writer

if TYPE_CHECKING:
    from opscope.capture.host_data.precursors import Precursors

_MOST_WRITTEN = 8
_LARGEST_KEPT = 2**29
_LARGEST_LASTING, _MOST_LASTING = 2**16, 256


class Scenes:
    """Each adapter adds a surveyor, which fills in what it knows. Callers hold the session's lock."""

    def __init__(self, writer: Writer, stacks: Stacks, lineage: Lineage, thread: int | None, budget: int) -> None:
        self.surveyors: list[Callable[[Scene], None]] = []
        self.precursors: Precursors | None = None  # once NumPy has been imported
        self._writer, self._stacks, self._lineage, self._thread = writer, stacks, lineage, thread
        self._fresh: list[weakref.ref[Scene]] = []  # of this step
        self._waiting: list[weakref.ref[Scene]] = []
        self._lasting: list[weakref.ref[Scene]] = []
        self._room, self._written = budget // 4, 0
        self._kept: dict[int, tuple[str, bytes] | None] = {}

    def take(self) -> Scene:
        scene = Scene(clock=trainer_clock(self._thread))
        for survey in self.surveyors:
            survey(scene)
        self._fresh.append(weakref.ref(scene))
        return scene

    def step_began(self) -> None:
        """A harmless birth may live for the whole run, and must not keep a large batch, or every batch, alive."""
        if not (self._fresh or self._waiting):
            return
        for scene in filter(None, (ref() for ref in self._waiting)):
            scene.members = [
                own._replace(read=nothing) if own.size > _LARGEST_LASTING else own for own in scene.members
            ]
            self._lasting.append(weakref.ref(scene))
        self._waiting, self._fresh = self._fresh, []
        self._lasting = [ref for ref in self._lasting if ref() is not None]
        while len(self._lasting) > _MOST_LASTING:  # the first are the likeliest to be blamed
            if dropped := self._lasting.pop()():
                dropped.members, dropped.states = [], []

    def write(self, end: Flow) -> Iterator[Member]:
        """Of the births in its history. Yields each member for whose values there is no room."""
        births = [flow for flow in end.history() if flow.birth is flow and flow.source.scene]
        for birth in births[-2:] + births[:-2][:1]:
            scene, birth.source.scene = birth.source.scene, None
            assert scene is not None
            if self._written < _MOST_WRITTEN:
                self._written += 1
                yield from self._write(birth, scene)
        self._kept = dict.fromkeys(self._kept)

    def _write(self, birth: Flow, scene: Scene) -> Iterator[Member]:
        for name, role, seq, stack, update_stack in scene.states:
            stacks = {"stack": stack and stack.id, "update_stack": update_stack and update_stack.id}
            self._writer.add("states", flow=birth.id, name=name, role=role, seq=seq, **stacks)
        for seq, (iteration, summary) in scene.in_loops.items():
            self._writer.add("iterations", flow=birth.id, seq=seq, iteration=iteration, **summary._asdict())
        for member in reversed(scene.members):  # the latest has the first claim to the room
            if member.seq not in self._kept and not self._keep(member):
                yield member
            row = {name: getattr(member, name) for name in ("name", "seq", "step", "shape", "batch")}
            if examples := member.examples():
                row |= dict(zip(("examples", "ordered", "subset", "axis"), examples, strict=True))
            self._writer.add("batches", flow=birth.id, **row)
        *_, root = birth.history()
        if self.precursors and root.source.cause == Cause.DATA:
            kept = [(*values, own.shape) for own in scene.members if (values := self._kept.get(own.seq))]
            for row in self.precursors.rows(root, kept, self._stacks):
                self._writer.add("precursors", flow=birth.id, **row)

    def _keep(self, member: Member) -> bool:
        self._lineage.pin(member.seq)
        fits = member.size <= min(self._room, _LARGEST_KEPT)
        values = self._kept[member.seq] = member.read() if fits else None
        if values:
            self._room -= member.size
            dtype, data = values
            self._writer.add("tensors", seq=member.seq, step=member.step, dtype=dtype, shape=member.shape, data=data)
        return fits
