"""Which examples of the batch the offending elements belong to."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opscope.analysis import wording
from opscope.analysis.results import Batch
from opscope.analysis.why.batch_axis import Placement, place, placement_of
from opscope.analysis.why.birth import Birth, Value
from opscope.analysis.why.causes.leads import Offence
from opscope.analysis.why.causes.sources import offending
from opscope.analysis.why.causes.trail import Trail
from opscope.analysis.why.upstream import Upstream
from opscope.recording.reader import Row

_MOST_LISTED = 12


class Located(NamedTuple):
    """With no `positions`, the offending value comes from the batches of `members` in a way that was not followed."""

    members: list[Row]
    placement: Placement | None = None
    positions: list[int] | None = None

    @property
    def is_all(self) -> bool:
        return self.placement is not None and len(self.positions or ()) == self.placement.size > 1


def locate(upstream: Upstream, birth: Birth, *, by_inputs: bool) -> Located:
    """By the birth's result, or first by those of its inputs that offend."""
    given = [value for value in birth.inputs if value.is_tensor and (value.is_bad or value.is_integer)]
    candidates = [*given, birth.result] if by_inputs else [birth.result]
    members: list[Row] = []
    for value in filter(None, candidates if upstream.members else ()):
        if (tensor := upstream.tensor(value.row["seq"])) is None or tensor.shape != value.row["shape"]:
            continue
        placement, members = place(tensor)
        if placement and placement.size == 1:
            return Located([placement.member], placement, [0])
        hits = _hits(birth.result if value.is_integer and birth.result else value, birth)
        if placement and placement.axis is not None and (indices := hits[placement.axis :][:1]) and indices[0]:
            return Located(members, placement, placement.positions(indices[0]))
    return Located(members)


def _hits(value: Value, birth: Birth) -> list[list[int] | None]:
    if value.row["hits"] is not None or (array := birth.array(value)) is None:
        return value.row["hits"] or []
    mask = np.isnan(array) if value is birth.result and value.first != value.first else ~np.isfinite(array)
    return [np.unique(indices).tolist() for indices in np.nonzero(mask)] if mask.ndim else []


def failing_batch(upstream: Upstream, located: Located, trail: Trail, *, is_bad_data: bool) -> Batch | None:
    """None if nothing ties the fault to its batch."""
    is_data = is_bad_data or bool(trail.in_batch)
    if located.positions is None or (located.is_all and is_data):
        located = _by_values(upstream, located, trail, is_bad_data=is_bad_data) or located
    reached = [member for _, member in trail.in_batch]
    members = [located.placement.member] if located.placement else reached or located.members
    if not members:
        return None
    batches = {member["batch"] for member in [*members, *located.members]}
    tensors = {own["name"]: seq for seq, own in upstream.members.items() if own["batch"] in batches | {None}}
    if not is_data and (located.is_all or any(own.is_state for own in trail.findings)):
        return Batch(None, None, None, tensors)
    loaded = [member for member in (*members, *located.members) if member["examples"]]
    if located.placement and located.positions and (located.placement.member["examples"] or not loaded):
        return _some(located.placement, located.positions, tensors)
    examples = sorted({index for member in loaded for index in member["examples"] if index is not None})
    is_data |= bool(located.positions)
    if trail.in_batch and all(lead.is_whole for lead, _ in trail.in_batch) and _is_reduced(trail):
        text = "No one example did it: the value is of the whole batch" + (
            f", which held {_listed(examples, 'example')}" if examples else ""
        )
        return Batch(f"{text}.", examples or None, None, tensors)
    text = f"Cannot tell which example did it. The batch held {_listed(examples, 'example')}."
    return Batch(text if examples and is_data else None, None, None, tensors)


def _is_reduced(trail: Trail) -> bool:
    placement = trail.start and place(trail.start)[0]
    return bool(placement and placement.axis is None) or bool(trail.start and trail.start.size == 0)


def _by_values(upstream: Upstream, located: Located, trail: Trail, *, is_bad_data: bool) -> Located | None:
    """Where the kept batch has what was followed, if that is in some examples only."""
    for member, mask in _masks(upstream, located, trail, is_bad_data=is_bad_data):
        if (placement := placement_of(member, upstream)) and mask.any():
            along = [0] if placement.axis is None else np.nonzero(mask)[placement.axis].tolist()
            return Located(located.members or [member], placement, placement.positions(along))
    return None


def _masks(
    upstream: Upstream, located: Located, trail: Trail, *, is_bad_data: bool
) -> Iterator[tuple[Row, np.ndarray]]:
    for member in sorted(located.members, key=lambda own: own["examples"] is None) if is_bad_data else ():
        if (values := upstream.values(member)) is not None:
            yield member, ~np.isfinite(values)
    for lead, member in reversed(trail.in_batch):
        values, placement = upstream.values(member), placement_of(member, upstream)
        is_telling = placement and (not lead.is_whole or lead.offence is Offence.LARGE or placement.size == 1)
        if values is not None and is_telling and (mask := offending(lead, values)) is not None:
            yield member, mask


def _some(placement: Placement, positions: list[int], tensors: dict[str, int]) -> Batch:
    member = placement.member
    examples, where = member["examples"], f"{_listed(positions, 'position')} of the batch"
    if examples is None:
        return Batch(
            f"The offending elements are in {where}, along the first axis of {member['name']}.",
            None,
            positions,
            tensors,
        )
    found = [examples[at] for at in positions if at < len(examples)]
    if None in found or not (member["ordered"] or len(positions) == placement.size):
        held = _listed(sorted(own for own in examples if own is not None), "example")
        which = (
            f"It held {held}, in an order that cannot be told" if not member["ordered"] else "Its index cannot be told"
        )
        return Batch(f"The offending elements are in {where}. {which}.", None, positions, tensors)
    rows = sorted(set(found))
    whole = " (the whole one, not its Subset)" if member["subset"] else ""
    text = f"The offending elements are in {_listed(rows, 'example')} of the data set{whole}"
    return Batch(text + (f", at {where}." if placement.size > 1 else "."), rows, positions, tensors)


def _listed(numbers: list[int], noun: str) -> str:
    more = len(numbers) - _MOST_LISTED
    return wording.ranks(numbers[:_MOST_LISTED], noun) + (f" and {more:,} more" if more > 0 else "")
