"""Two stages under PyTorch's own schedule. The first one's gradient turns NaN in step 2."""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe


class Stage(nn.Linear):
    gain = 1.0

    def forward(self, x):
        return (super().forward(x).square() * self.gain).sqrt()  # singular


def train(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.environ['STORE']}", rank=rank, world_size=2)
    torch.use_deterministic_algorithms(True)  # so the memory on which the schedule rehearses is NaN
    torch.manual_seed(0)
    stage = Stage(4, 4)
    schedule = ScheduleGPipe(PipelineStage(stage, rank, 2, torch.device("cpu")), 2, nn.functional.mse_loss)
    optimizer = torch.optim.SGD(stage.parameters(), 0.01)
    for step in range(4):
        stage.gain = float((rank, step) != (0, 2))
        batch = torch.randn(6, 4)
        schedule.step(target=batch) if rank else schedule.step(batch)
        optimizer.step()
        optimizer.zero_grad()


mp.start_processes(train, nprocs=2, start_method="fork")
