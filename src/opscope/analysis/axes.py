"""Where an axis of an op's input lies in its result, by the op's name, attributes and shapes in any framework."""

from collections.abc import Sequence
from typing import Any, Protocol

from opscope.recording.vocabulary import ELEMENTWISE, Kind

REDUCING = (Kind.SUM, Kind.MEAN, Kind.VARIANCE, Kind.NORM, Kind.EXTREMUM, Kind.LOGSUMEXP)
RESHAPES = ("view", "unsafeview", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expanddims")
TRANSPOSES = ("t", "transpose", "permute")
REORDERING = (
    "index",
    "gather",
    "take",
    "sort",
    "topk",
    "flip",
    "roll",
    "rev",
    "embedding",
    "unique",
    "shuffle",
    "packed",
)
_DIMENSIONS = ("dim", "dims", "axes", "axis", "dimension", "dimensions", "reduction_indices", "perm")


class Computed(Protocol):
    """One result of one op."""

    @property
    def primitive(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def attributes(self) -> dict[str, Any]: ...
    @property
    def inputs(self) -> Sequence["Computed"]: ...
    @property
    def input_seqs(self) -> list[int]: ...


def axis_after(
    own: Computed, at: int, axis: int, before: Sequence[int], after: Sequence[int], dims: list[int] | None
) -> int | None:
    name = own.primitive
    if name in TRANSPOSES and (order := _permutation(own, len(before))):
        return order.index(axis) if axis in order else None
    if isinstance(spread := own.attributes.get("broadcast_dimensions"), list) and axis < len(spread):
        return spread[axis] if isinstance(spread[axis], int) else None
    if own.kind in ELEMENTWISE or name in ("expand", "broadcastto"):
        return axis + len(after) - len(before)
    if any(word in name for word in REORDERING) and "backward" not in name:
        is_index = at > 0 and len(own.inputs) > at and own.inputs[at].dtype.startswith(("int", "uint"))
        sizes = own.attributes.get("slice_sizes")
        is_untouched = (
            axis not in dims if dims else isinstance(sizes, list) and sizes[axis : axis + 1] == [before[axis]]
        )
        if not (is_index or is_untouched or ("put" in name and at == 0)):
            return None
    if name == "dotgeneral" and len(own.input_seqs) == 2 and (numbers := own.attributes.get("dimension_numbers")):
        return _axis_of_product(numbers, at, axis, len(before), len(after))
    if own.kind == Kind.MATMUL and "conv" not in name:
        is_right = at == len(own.input_seqs) - 1 and at > 0 and name != "linear"
        if axis == len(before) - (2 if is_right else 1) or (is_right and len(before) == 2):
            return None
    if dims and len(after) < len(before) and (own.kind in REDUCING or name in ("select", "unbind")):
        return None if axis in dims else axis - sum(dim < axis for dim in dims)
    if name in ("stack", "pack"):
        return axis + (axis >= (dimensions_of(own, len(after)) or [0])[0])
    alike = [at for at, length in enumerate(after) if length == before[axis]]
    is_only = len(alike) == 1 and before.count(before[axis]) == 1
    return alike[0] if is_only else None if name in TRANSPOSES else axis


def dimensions_of(own: Computed, rank: int) -> list[int] | None:
    """Those that the op works along. TensorFlow has them in a constant."""
    given = [own.attributes[name] for name in _DIMENSIONS if name in own.attributes]
    given += [each.attributes.get("value") for each in own.inputs[1:][-1:] if each.primitive == "const"]
    dims = given[0] if given and isinstance(given[0], list) else given[:1]
    return [dim % rank for dim in dims] if rank and dims and all(type(dim) is int for dim in dims) else None


def _permutation(own: Computed, rank: int) -> list[int] | None:
    order = list(range(rank))
    if own.primitive == "t":
        return order[::-1]
    if all(type(own.attributes.get(name)) is int for name in ("dim0", "dim1")):
        first, second = (own.attributes[name] % rank for name in ("dim0", "dim1"))
        order[first], order[second] = second, first
        return order
    return found if isinstance(found := own.attributes.get("permutation"), list) else dimensions_of(own, rank)


def _axis_of_product(numbers: Any, at: int, axis: int, rank: int, result_rank: int) -> int | None:
    """JAX puts the batched axes first, then the left operand's free ones, then the right's."""
    match numbers:
        case [[list(), list()] as contracted, [list(), list()] as batched] if axis not in contracted[at]:
            if axis in batched[at]:
                return int(batched[at].index(axis))
            free = [own for own in range(rank) if own not in (*contracted[at], *batched[at])]
            return free.index(axis) + (result_rank - len(free) if at else len(batched[at]))
    return None
