"""Measures the size of a report, and the time to write it, for recordings that are large in each way.

python benchmarks/report.py [--ops N] [--folder DIR]
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from commands import COST_HEADINGS, FAULT_FOUND, OPSCOPE, answer, build_and_report, measure
from reading import build

MOST_BYTES = 5_000_000
RANKS = 256
FILES, CLASSES_PER_FILE, PADDING = 60, 30, 100

MANY_STEPS = """\
import torch

weight = torch.ones(4, requires_grad=True)
for step in range(30_000):
    (weight * torch.rand(4)).sum().backward()
"""
BLOCK = """\
class Block{at}(nn.Module):
    def forward(self, x):
        y = torch.tanh(x * {at}.5 + 1) - torch.sigmoid(x / 3)
        return x + y * 0.01
"""
MANY_MODULES = f"""\
import importlib

import torch
from torch import nn

files = [importlib.import_module(f"layers{{at}}") for at in range({FILES})]
model = nn.Sequential(*(getattr(file, f"Block{{at}}")() for file in files for at in range({CLASSES_PER_FILE})))
for step in range(6):
    torch.log(model(torch.rand(64, 64, requires_grad=True)).abs() * (step < 5)).sum().backward()
"""


def record(folder, program, others=()):
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in [("train.py", program), *others]:
            Path(scratch, name).write_text(text)
        done = subprocess.run([*OPSCOPE, "run", "-o", folder, "train.py"], cwd=scratch, capture_output=True, text=True)
        assert done.returncode in (0, FAULT_FOUND), done.stderr


def build_all(folder, ops):
    build(folder / "ops", ops)
    record(folder / "steps", MANY_STEPS)
    padding = "".join(f"CONSTANT_{at} = [{at}, 'text', 1.5]  # as in a long file\n" for at in range(PADDING))
    blocks = "".join(BLOCK.format(at=at) + padding for at in range(CLASSES_PER_FILE))
    layers = [(f"layers{at}.py", f"import torch\nfrom torch import nn\n{blocks}") for at in range(FILES)]
    record(folder / "modules", MANY_MODULES, layers)
    build(folder / "ranks", 0)
    (first,) = folder.glob("ranks/attempt-*")
    for rank in range(1, RANKS):
        shutil.copytree(first, first.with_name(f"attempt-0.rank-{rank}"), copy_function=os.link)


def report(folder):
    print(f"{'':10}{'ops':>12}{'steps':>8}{'ranks':>7}{'page MB':>9}{COST_HEADINGS}")
    missed = False
    for name in ("ops", "steps", "modules", "ranks"):
        info, page = answer("ri", folder / name), folder / f"{name}.html"
        cost = measure("report", folder / name, "-o", page)
        size = page.stat().st_size
        missed |= size >= MOST_BYTES
        extent = f"{name:10}{info['ops']:12,}{info['steps']:8,}{len(info['ranks']):7}"
        print(f"{extent}{size / 1e6:9.2f}{cost}{'  too large' * (size >= MOST_BYTES)}")
    return missed


if __name__ == "__main__":
    build_and_report(__doc__, build_all, report, ops=10_000_000)
