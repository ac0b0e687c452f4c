"""Follows the examples of a batch through the ops of a step, by their shapes: along which axis of a tensor they lie."""

import bisect
import itertools
import math
from typing import NamedTuple

from opscope.analysis.axes import REDUCING, RESHAPES, axis_after, dimensions_of
from opscope.analysis.why.upstream import Tensor, Upstream
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind, Phase

_MOST_OPS = 200_000


class Placement(NamedTuple):
    """Index i along `axis` is index `i // inner % length` of the member's. With no axis, the batch is reduced.

    That is the position in the batch, unless the examples were joined end to end and have these `ends`.
    """

    member: Row
    length: int
    axis: int | None
    inner: int = 1
    ends: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return len(self.ends) or self.length

    def positions(self, indices: list[int]) -> list[int]:
        own = {index // self.inner % self.length for index in indices}
        return sorted({bisect.bisect_right(self.ends, index) for index in own} if self.ends else own)

    @property
    def batch(self) -> tuple[int | None, int]:
        return self.member["batch"], self.member["step"]


def placement_of(member: Row, upstream: Upstream) -> Placement | None:
    shape, examples = member["shape"] or [], member["examples"]
    if examples is not None and len(examples) == 1:
        return Placement(member, 1, None)
    own = upstream.tensor(member["seq"]) if examples else None
    if (
        own
        and own.primitive == "cat"
        and len(own.inputs) == len(examples)
        and dimensions_of(own, len(shape)) in (None, [0])
    ):
        ends = tuple(itertools.accumulate((each.shape or [0])[0] for each in own.inputs))
        return Placement(member, ends[-1], 0, 1, ends) if shape[:1] == [ends[-1]] != [0] else None
    axis = 0 if examples is None else member["axis"]
    return Placement(member, shape[axis], axis) if axis is not None and axis < len(shape) and shape[axis] else None


def place(target: Tensor) -> tuple[Placement | None, list[Row]]:
    """Where the examples lie in it, unless that is lost on the way, and the tensors of batches that it comes from."""
    members = target.upstream.members
    cone, pending, earliest = {target.seq: target}, [target], min(members, default=target.seq)
    while pending and len(cone) < _MOST_OPS:
        own = pending.pop()
        # The weights come from the batches before, whose examples are not in question.
        is_state = own.seq in target.upstream.model_state or (
            own.site["phase"] == Phase.OPTIMIZER and own is not target
        )
        is_loaded = own.seq in members and members[own.seq]["batch"] is not None
        for seq in () if is_state or is_loaded else own.input_seqs:
            if seq >= earliest and seq not in cone and (found := target.upstream.tensor(seq)):
                cone[seq] = found
                pending.append(found)
    shapes = {seq: member["shape"] for seq, member in members.items()} | {seq: own.shape for seq, own in cone.items()}
    placed = {seq: placement_of(member, target.upstream) for seq, member in members.items() if seq not in cone}
    for seq, own in sorted(cone.items()):
        given = [(at, placed[key], shapes[key]) for at, key in enumerate(own.input_seqs) if key in placed]
        member = members.get(seq)
        if given and not (member and member["batch"] is not None):
            placed[seq] = _joined([was and _through(own, at, was, shape) for at, was, shape in given])
        if member and not (placed.get(seq) and placed[seq].member["examples"]):  # type: ignore[union-attr]
            placed[seq] = placement_of(member, target.upstream)
    reached = cone.keys() | {seq for own in cone.values() for seq in own.input_seqs}
    return placed.get(target.seq), [member for seq, member in members.items() if seq in reached]


def _joined(placements: list[Placement | None]) -> Placement | None:
    """An input that is reduced over the batch, such as its mean, leaves the examples of another where they are."""
    known = [own for own in placements if own]
    along = [own for own in known if own.axis is not None or own.size == 1]
    if not along:
        return known[0] if len(known) == len(placements) else None
    best = next((own for own in along if own.member["examples"]), along[0])
    others = (own for own in along if bool(own.member["examples"]) == bool(best.member["examples"]))
    return (
        best
        if all(
            (own.batch, own.axis, own.inner, own.ends) == (best.batch, best.axis, best.inner, best.ends)
            for own in others
        )
        else None
    )


def _through(own: Tensor, at: int, was: Placement, before: list[int] | None) -> Placement | None:
    """`was` is that of input `at`, whose shape is `before`."""
    after, axis = own.shape, was.axis
    if axis is None:
        return was
    if before is None or after is None or axis >= len(before):
        return None
    if own.primitive in RESHAPES and math.prod(before) == math.prod(after):
        return _reshaped(was, was.inner * math.prod(before[axis + 1 :]), after)
    dims = dimensions_of(own, len(before))
    if own.kind in REDUCING and at == 0 and len(own.sources) <= 1 and (axis in (dims or ()) or math.prod(after) == 1):
        return was._replace(axis=None)
    if own.kind in (Kind.CROSS_ENTROPY, Kind.LOSS, Kind.CTC) and not after:
        return was._replace(axis=None)
    moved = axis_after(own, at, axis, before, after, dims)
    return (
        was._replace(axis=moved)
        if moved is not None and 0 <= moved < len(after) and after[moved] == before[axis]
        else None
    )


def _reshaped(was: Placement, stride: int, after: list[int]) -> Placement | None:
    for axis in range(len(after)):
        tail = math.prod(after[axis + 1 :])
        if tail and stride and not stride % tail and not tail * after[axis] % (stride * was.length):
            return was._replace(axis=axis, inner=stride // tail)
    return None
