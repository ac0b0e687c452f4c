"""Records programs whose reports must each tell one thing, into the current folder."""

import contextlib
import importlib
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import opscope
from opscope.capture.stop import FAULT
from opscope.runner import block
from opscope.runner.answer import Answer

LIBRARY = """def entropy(p):
    logs = p.log()
    terms = p * logs
    return -terms.sum()


def call(function):
    return function()
"""


class Block(nn.Module):
    def __init__(self, factor, first_step):
        super().__init__()
        self.lin, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.factor, self.first_step, self.step = factor, first_step, 0
        self.register_buffer("gain", torch.ones(8))

    def forward(self, x):
        h = self.lin(self.norm(x))
        if self.step >= self.first_step:
            self.gain.mul_(self.factor)
        self.step += 1
        return x + h * self.gain  # grows


def grow(growing, factor, first_step, steps):
    model = nn.Sequential()
    blocks = (Block(factor, first_step if at == growing else steps) for at in range(6))
    model.encoder_layers_with_a_long_name, model.head = nn.Sequential(*blocks), nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, foreach=True)
    total = torch.zeros(())
    for _ in range(steps):
        loss = model(torch.randn(16, 8)).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += 10 + loss.detach().clamp(max=1)  # which grows, and does no harm


def small_model():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def mixed_precision():
    model = small_model()
    for _ in range(3):
        x = torch.randn(16, 8)
        energy = (x * 120).pow(2).sum(-1)  # energy
        faint = x * 1e-7  # faint
        with torch.autocast("cpu", dtype=torch.float16):
            a = model(x)
            b = a * 2
            c = b + 1
            d = c.tanh()
            e = d * 3
            f = e - 1
            g = f.relu()
        (g.float().mean() + energy.mean() * 1e-6 + faint.mean()).backward()


def large_value_or_mask():
    model = small_model()
    for _ in range(3):
        x = torch.randn(16, 8)
        scores = model(x) + (x[:, :4] > 1).float() * -1e9  # a mask
        drawn = model(x) + (1 - torch.bernoulli(torch.full((4,), 0.3))) * -1e9  # a drawn mask
        big = torch.sigmoid(x * 50) * 1e5  # big
        unused = torch.tanh(x * 50) * -1e6  # unused
        penalty = torch.where(x > 0, 1e7, x)  # penalty
        loss = scores.softmax(-1).pow(2).mean() + drawn.softmax(-1).max()
        (loss + (big.mean() + penalty.mean()) * 1e-9).backward()
    return unused


def mixed_elements():
    layer = nn.Linear(100, 100)
    for step in range(5):
        x = torch.rand(4, 30, 100) + 0.1
        if step == 3:
            x[1, 7, 55], x[2, 20, 3], x[3, 29, 98] = 0, -2.5, 0
        layer(torch.log(x)).pow(2).mean().backward()


def bad_example():
    """With a loss scaler that skips its first updates, and a learning rate that warms up."""
    sizes = torch.rand(48, 8) + 1
    sizes[37] = 0
    model, scaler = small_model(), torch.amp.GradScaler("cpu", init_scale=2.0**17)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step, (batch,) in enumerate(DataLoader(TensorDataset(sizes), 4)):  # cause
        optimizer.param_groups[0]["lr"] = 1e-3 * (step + 1)
        shares = batch / batch.sum(-1, keepdim=True)
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(shares).float().sum() / 4
        optimizer.zero_grad()
        (scaler.scale(loss) if step < 9 else loss).backward()
        scaler.step(optimizer) if step < 9 else optimizer.step()
        if step < 9:
            scaler.update()


def in_a_library(library):
    """Once the library computes, and once it only calls back."""
    weight = torch.ones(3, requires_grad=True)
    zeros = library.call(lambda: weight * 0)
    library.entropy(zeros).backward()  # calls


def no_labels():
    """The gradients of the failing step are zero, so the factor by which they are clipped jumps."""
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(6):
        labels = torch.full((4,), -100 if step == 5 else 1)
        nn.functional.cross_entropy(model(torch.randn(4, 8)), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def long_path():
    x = torch.zeros(3, requires_grad=True).log()
    for _ in range(60):
        x = x * 2
    x.sum().backward()


def installed_library():
    folder = Path("site-packages").resolve()
    folder.mkdir()
    (folder / "information.py").write_text(LIBRARY)
    sys.path.append(str(folder))
    return importlib.import_module("information")


def record(name, program, *arguments, **options):
    torch.manual_seed(0)
    with contextlib.suppress(opscope.Fault), opscope.record(name, **options):
        program(*arguments)


if __name__ == "__main__":
    block.ask_why = lambda *_, **__: Answer(FAULT, "a fault")  # which spares each fault a process
    record("growth", grow, 3, 4.0, 60, 200)
    record("slow_growth", grow, 1, 1.1, 20, 110)
    record("jump", grow, 4, 1e4, 39, 40)
    record("steady", grow, 0, 1.0, 0, 40)
    record("bad_example_guarded", bad_example, mode="guard")
    record("mixed_elements_guarded", mixed_elements, mode="guard")
    for story in (mixed_precision, large_value_or_mask, mixed_elements, bad_example, no_labels, long_path):
        record(story.__name__, story)
    record("library", in_a_library, installed_library())
