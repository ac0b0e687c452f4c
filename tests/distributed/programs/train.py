"""Data-parallel training. The environment says how the ranks start, how the model is wrapped, and what goes wrong."""

import os
import signal

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.data import DataLoader

START, WRAP, TROUBLE, RANKS = (os.environ.get(name, "") for name in ("START", "WRAP", "TROUBLE", "RANKS"))


def wrapped(model):
    if WRAP == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model[0])
        return fully_shard(model)
    if WRAP == "tensor":
        from torch.distributed.tensor import init_device_mesh, parallel

        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        return parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    model.register_buffer("unset", torch.tensor([torch.nan, torch.inf, -torch.inf]))  # broadcast in every step
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=WRAP == "view")
    if WRAP == "hook":
        model.register_comm_hook(None, fp16_compress_hook)
    return model


def train(rank, size):
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    dist.init_process_group("gloo", init_method=f"file://{os.environ['STORE']}{restarts}", rank=rank, world_size=size)
    torch.manual_seed(rank)
    model = wrapped(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=TROUBLE == "skip")
    batches = DataLoader(torch.randn(24, 3), 4, num_workers=START == "fork" and WRAP == "view")
    for step, batch in enumerate(batches):
        trouble = TROUBLE if (rank, step, restarts) == (size - 1, 3, "0") else None
        if trouble == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        squares = model(batch).square().sum() * (trouble not in ("gradient", "loss", "skip"))
        loss = squares.sqrt()  # singular
        if trouble == "loss":
            loss = loss.log()  # log of zero
        scaler.scale(loss).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if TROUBLE == "skip":
            norm.item()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    print(f"rank {rank} finished")
    dist.destroy_process_group()


if __name__ == "__main__":
    if START == "process":
        processes = [mp.Process(target=train, args=(rank, int(RANKS))) for rank in range(int(RANKS))]
        for method in (mp.Process.start, mp.Process.join):
            list(map(method, processes))
    elif START:
        mp.start_processes(train, (int(RANKS),), int(RANKS), start_method=START)
    else:
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
