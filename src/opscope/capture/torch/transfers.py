"""What each collective moves, and between which members of its group."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Transfer:
    """The strings name arguments. With no `output`, what arrives is the op's result."""

    name: str
    input: str | None = "input"
    output: str | None = None
    sender: str | None = None  # the one member that sends
    receiver: str | None = None
    splits_input: bool = False  # each member is sent its own part
    splits_output: bool = False
    by_list: bool = False  # the parts are tensors in a list, rather than slices of each tensor
    adds: bool = False
    is_paired: bool = False  # a send or a receive, of which the rest of the group knows nothing


_REDUCE = Transfer("reduce", adds=True)
_BROADCAST = Transfer("broadcast", sender="src")
_GATHER = Transfer("gather", splits_output=True)
_REDUCE_SCATTER = Transfer("reduce_scatter", splits_input=True, adds=True)
_ALL_TO_ALL = Transfer("all_to_all", splits_input=True, splits_output=True)
_SEND = Transfer("send", "tensors", receiver="dst", is_paired=True)
_RECEIVE = Transfer("send", None, "tensors", sender="src", is_paired=True)

_IN_PLACE: dict[str, Any] = {"input": "tensors", "output": "tensors"}
_SINGLE: dict[str, Any] = {"input": "input_tensor", "output": "output_tensor"}
_LISTS: dict[str, Any] = {"input": "input_tensors", "output": "output_tensors", "by_list": True}
_COALESCED: dict[str, Any] = {"input": "inputs", "output": "outputs"}

TRANSFERS = {
    "c10d::allreduce_": replace(_REDUCE, **_IN_PLACE),
    "c10d::allreduce_coalesced_": replace(_REDUCE, **_IN_PLACE),
    "c10d::reduce_": replace(_REDUCE, **_IN_PLACE, receiver="root_rank"),
    "c10d::broadcast_": replace(_BROADCAST, **_IN_PLACE, sender="root_rank"),
    "c10d::allgather_": replace(_GATHER, **_LISTS),
    "c10d::allgather_coalesced_": replace(_GATHER, input="input_list", output="output_lists", by_list=True),
    "c10d::_allgather_base_": replace(_GATHER, **_SINGLE),
    "c10d::allgather_into_tensor_coalesced_": replace(_GATHER, **_COALESCED),
    "c10d::gather_": replace(_GATHER, **_LISTS, receiver="root_rank"),
    "c10d::gather_into_tensor_": replace(_GATHER, **_SINGLE, receiver="root_rank"),
    "c10d::scatter_": Transfer("scatter", **_LISTS, sender="root_rank", splits_input=True),
    "c10d::reduce_scatter_": replace(_REDUCE_SCATTER, **_LISTS),
    "c10d::_reduce_scatter_base_": replace(_REDUCE_SCATTER, **_SINGLE),
    "c10d::reduce_scatter_tensor_coalesced_": replace(_REDUCE_SCATTER, **_COALESCED),
    "c10d::alltoall_": replace(_ALL_TO_ALL, **_LISTS),
    "c10d::alltoall_base_": replace(_ALL_TO_ALL, output="output"),
    "c10d::send": _SEND,
    "c10d::recv_": _RECEIVE,
    "c10d::recv_any_source_": replace(_RECEIVE, sender=None),
    "_c10d_functional::all_reduce": _REDUCE,
    "_c10d_functional::all_reduce_": _REDUCE,
    "_c10d_functional::all_reduce_coalesced": replace(_REDUCE, input="inputs"),
    "_c10d_functional::all_reduce_coalesced_": replace(_REDUCE, input="inputs"),
    "_c10d_functional::broadcast": _BROADCAST,
    "_c10d_functional::broadcast_": _BROADCAST,
    "_c10d_functional::all_gather_into_tensor": _GATHER,
    "_c10d_functional::all_gather_into_tensor_out": _GATHER,
    "_c10d_functional::all_gather_into_tensor_coalesced": replace(_GATHER, input="inputs"),
    "_c10d_functional::reduce_scatter_tensor": _REDUCE_SCATTER,
    "_c10d_functional::reduce_scatter_tensor_out": _REDUCE_SCATTER,
    "_c10d_functional::reduce_scatter_tensor_coalesced": replace(_REDUCE_SCATTER, input="inputs"),
    "_c10d_functional::all_to_all_single": _ALL_TO_ALL,
    "_c10d_functional::isend": replace(_SEND, input="tensor"),
    "_c10d_functional::irecv": replace(_RECEIVE, output="tensor"),
    "_dtensor::shard_dim_alltoall": Transfer("shard_dim_alltoall"),  # its parts are not slices of the flat tensor
}
WAIT = "_c10d_functional::wait_tensor"
STAGE = "fsdp::all_gather_copy_in"


class Split(NamedTuple):
    """How the tensors on one side of a collective are divided among the `size` members of its group."""

    size: int
    tensor_count: int
    by_list: bool
    rows: Sequence[int]  # of each part, where they are not all alike

    def parts(self, index: int, shape: Sequence[int]) -> Iterator[tuple[int, slice]]:
        """Each member that has a part in tensor `index`, with that part of its elements in row-major order."""
        if self.by_list:
            yield index * self.size // self.tensor_count, slice(None)
            return
        lengths = [count * math.prod(shape[1:]) for count in self.rows] or [math.prod(shape) // self.size] * self.size
        for member, bounds in enumerate(itertools.pairwise([0, *itertools.accumulate(lengths)])):
            yield member, slice(*bounds)

    def pair(self, index: int) -> int:
        """The index of the tensor on the other side that tensor `index` goes with."""
        return index % (self.tensor_count // self.size) if self.by_list else index


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
