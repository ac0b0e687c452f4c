"""Three ranks. In each step one makes a NaN or Inf, and another reads it out after one kind of collective."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.multiprocessing as mp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

import opscope
from opscope.capture.session import Session

CASES = []
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
gathered = getattr(functional, "all_gather_single", None) or functional.all_gather_tensor


def case(guilty, reader, op="sqrt", mechanism="domain"):
    """`op` is the one to blame, and None means that the read-out is no harm."""
    return lambda function: CASES.append((function, {"guilty": guilty, "reader": reader, "op": op, "id": mechanism}))


def nan_on(rank, at=0, size=6):
    values = torch.ones(size)
    values[at] = -1 if dist.get_rank() == rank else 1
    return values.sqrt()


def decoy_on(rank, at):
    """A NaN that is older than the other, and goes elsewhere."""
    values = torch.zeros(6)
    values[at] = 2 if dist.get_rank() == rank else 0
    return values.asin()


def masked_on(rank, at, value=-torch.inf):
    return torch.ones(6).masked_fill((torch.arange(6) == at) & (dist.get_rank() == rank), value)


@case(2, 0)
def all_reduce():
    dist.all_reduce(values := nan_on(2))
    return values


@case(1, 2)
def overlapping_async_all_reduces_of_one_buffer():
    values = decoy_on(0, 0) + nan_on(1, 5)
    works = [dist.all_reduce(half, async_op=True) for half in values.chunk(2)]
    second_half = values[3:]  # taken before it has arrived
    for work in reversed(works):
        work.wait()
    return second_half


@case(1, 0)
def reduce():
    dist.reduce(values := nan_on(1), 0)
    return values


@case(1, 2)
def broadcast_over_an_own_nan():
    dist.broadcast(values := decoy_on(2, 0) + nan_on(1), 1)
    return values


@case(2, 1)
def all_gather():
    dist.all_gather(parts := [torch.empty(6) for _ in range(3)], decoy_on(0, 0) + nan_on(2))
    return parts[2]


@case(2, 1)
def all_gather_into_tensor():
    all_gather_single(whole := torch.empty(18), decoy_on(0, 0) + nan_on(2))
    return whole[12:]


@case(1, 2)
def gather():
    parts = [torch.empty(6) for _ in range(3)]
    dist.gather(nan_on(1), parts if dist.get_rank() == 2 else None, 2)
    return parts[1]


@case(0, 2)
def scatter():
    parts = list((decoy_on(0, 2) + nan_on(0, 4)).chunk(3))
    dist.scatter(part := torch.empty(2), parts if dist.get_rank() == 0 else None, 0)
    return part


@case(1, 2)
def reduce_scatter_tensor():
    reduce_scatter_single(part := torch.empty(2), decoy_on(0, 2) + nan_on(1, 4))
    return part


@case(1, 2)
def reduce_scatter():
    dist.reduce_scatter(part := torch.empty(2), list((decoy_on(0, 2) + nan_on(1, 4)).chunk(3)))
    return part


@case(0, 2)
def uneven_all_to_all():
    rows = dist.get_rank() + 1
    dist.all_to_all_single(got := torch.empty(3 * rows), decoy_on(0, 2) + nan_on(0, 3), [rows] * 3, [1, 2, 3])
    return got


@case(2, 1)
def subgroup():
    group, values = dist.new_group([1, 2]), nan_on(2)
    if dist.get_rank():
        dist.broadcast(values, 2, group)
    return values


@case(0, 2)
def send_along_a_chain():
    values, rank = nan_on(0), dist.get_rank()
    if rank:
        dist.recv(values, rank - 1)
    if rank < 2:
        dist.send(values * 2, rank + 1)
    return values


@case(1, 0)
def messages_waited_for_out_of_order():
    messages = [decoy_on(1, 0), nan_on(1)]
    if (rank := dist.get_rank()) < 2:
        for work in [(dist.isend if rank else dist.irecv)(message, 1 - rank) for message in messages]:
            work.wait()
        messages[1].sum()
    return messages[1]


@case(2, 0)
def receive_from_anyone():
    values = nan_on(2)
    if dist.get_rank() == 2:
        dist.send(values, 0)
    elif dist.get_rank() == 0:
        dist.recv(values)
    return values


@case(1, 0)
def functional_all_gather():
    return gathered(decoy_on(2, 0) + nan_on(1), 0, dist.group.WORLD)[6:12] + 1


@case(0, 2)
def dtensor():
    mesh = init_device_mesh("cpu", (3,))
    partial = DTensor.from_local(nan_on(0, 2), mesh, [Partial()])
    return (partial.redistribute(mesh, [Shard(0)]) * 2).redistribute(mesh, [Replicate()]).to_local() + 1


@case(1, 0, "exp", "overflow")
def inf_that_meets_a_mask_and_turns_nan():
    dist.all_reduce(values := masked_on(2, 0) * torch.full((6,), 100.0 * (dist.get_rank() == 1)).exp())
    return values


@case(1, 0, "exp", "overflow")
def inf_that_turns_nan_on_another_rank():
    dist.broadcast(values := torch.full((6,), 100.0).exp(), 1)
    return values * 0


@case(0, 0, "mul", "zero_times_inf")
def mask_that_another_rank_mishandles():
    dist.broadcast(values := masked_on(1, 0), 1)
    return values * 0


@case(0, 0, "received", "collective_overflow")
def sum_that_overflows():
    dist.all_reduce(values := torch.full((6,), 30000.0, dtype=torch.float16))
    return values


@case(1, 0, "lift_fresh", "bad_data")
def bad_data():
    rows = torch.ones(5).numpy().copy()
    rows[0] = float("nan") if dist.get_rank() == 1 else 1
    dist.broadcast(values := torch.from_numpy(rows), 1)
    return values.mean()


@case(None, 0, None)
def mask_that_is_only_read():
    dist.all_reduce(values := masked_on(1, 0))
    return values


@case(2, 0)
def nan_after_many_harmless_ones():
    for _ in range(10):
        opscope.step()
        dist.all_reduce(values := nan_on(2))
    return values


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    expected = {}
    for function, facts in CASES:
        opscope.step()
        try:
            result = function()
        except RuntimeError as error:
            if "ProcessGroupGloo does not support" not in str(error):  # as in older releases
                raise
            continue
        if rank == facts["reader"]:
            result.tolist()
        expected[function.__name__] = facts | {"step": Session.active.steps.current}
    if rank == 0:
        store.with_name("expected.json").write_text(json.dumps(expected))  # gloo may write to stdout
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.start_processes(main, (Path(os.environ["STORE"]),), nprocs=3, start_method="fork")
