"""Records the runs that the report's tests share, into the current folder."""

import contextlib
import math

import torch
from torch import nn

import opscope

HOSTILE = """</script><img src=x onerror="alert('run')">{{ 7 * 7 }}&amp;<!--"""
SECRET = 731.25  # reaches the tensors, and must not reach a page without values


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x, sizes):
        # </code></script><script>document.title = "run"</script> \x1b[2J é 漢
        ratio = sizes / 1
        return self.fc(x) - torch.log(ratio)  # origin <b>bold</b>


def train(last_size):
    model = nn.Sequential()
    model.add_module(HOSTILE, Head())
    model.forward = lambda *inputs: model[0](*inputs)
    for step in range(4):
        sizes = torch.full((2, 3), SECRET)
        sizes[1, 2] = last_size if step == 3 else 2
        model(torch.randn(2, 4), sizes).square().mean().backward()


def attend():
    weight = torch.ones(4, 4, requires_grad=True)
    allowed = torch.ones(4, 4).tril().half()
    for step in range(3):
        scores = weight.half() * (10 + step)
        filled = scores.masked_fill(allowed == 0, torch.finfo(torch.float16).min)  # mask
        added = (scores + (1 - allowed) * -1e4) / 2  # mask
        endless = scores.masked_fill(allowed == 0, -math.inf)
        mixed = filled.t().clone().softmax(0) + added.softmax(-1) + endless.softmax(-1)  # mask
        large = scores * -2500  # nearest to overflow
        small = scores * 2e-7  # nearest to underflow
        nothing = scores * 0
        (mixed + small + nothing + large.tanh()).float().sum().backward(inputs=[mixed])


def count_steps():
    weight, rare = torch.full((2,), 2.5, requires_grad=True), nn.Tanh()
    optimizer = torch.optim.Adam([weight])
    for step in range(5):
        (rare(weight) if step == 2 else weight * 0.1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fail():
    raise ValueError(f"cannot go on with {torch.full((2,), SECRET)}")


def record(name, program, *arguments, **options):
    torch.manual_seed(0)
    with contextlib.suppress(opscope.Fault, ValueError), opscope.record(name, **options):
        program(*arguments)


if __name__ == "__main__":
    record("fault", train, 0, detail="stats")
    record("sound", train, 5, detail="stats", watch=[".*/div"])
    record("masks", attend)
    record("counted", count_steps)
    record("exception", fail)
