"""Times `opscope diff`, start-up included, on runs of a million ops each.

    python benchmarks/diff.py [--ops N] [--folder DIR]

It trains a Transformer three times under `--detail stats`, which takes some minutes: as it is, and refactored with an
epsilon that changes in the last steps or in the first. Recordings already in DIR are used as they are.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from reading import OPSCOPE, REPEATS, measure

MOST_SECONDS = 10
TRIAL_STEPS = 20

PROGRAM = """\
import sys

import torch
from torch import nn

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
model = nn.Sequential(nn.TransformerEncoder(layer, 6), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(int(sys.argv[1])):
    if str(step) in sys.argv[2:]:
        model[0].layers[3].norm1.eps = 0.1
    batch = torch.randn(4, 8, 16)
    loss = nn.functional.mse_loss(model(batch), torch.rand(4, 8, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
REFACTORED = "# Moved down.\n" + PROGRAM.replace(
    "model(batch)", "model(batch.clone()).flatten(1)[..., None]"
)
REFACTORED += "    print([parameter.grad.norm().item() for parameter in model[1].parameters()])\n"

COMPARISONS = [(name, options) for options in ([], ["--rtol", "1e-3"]) for name in ("late", "early")]


def run_info(recording):
    return json.loads(subprocess.check_output([*OPSCOPE, "ri", recording, "--json"]))


def record(folder, name, program, *arguments):
    (folder / f"{name}.py").write_text(program)
    command = [*OPSCOPE, "run", "--detail", "stats", "-o", name, f"{name}.py", *map(str, arguments)]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)


def build(folder, ops):
    folder.mkdir(parents=True)
    record(folder, "trial", PROGRAM, TRIAL_STEPS)
    # Setting up adds to the ops of the trial, so this allows for a step of it.
    steps = math.ceil(ops * (TRIAL_STEPS + 1) / run_info(folder / "trial")["ops"])
    record(folder, "original", PROGRAM, steps)
    record(folder, "late", REFACTORED, steps, steps - 2)
    record(folder, "early", REFACTORED, steps, 0)


def report(folder):
    for name in ("original", "late", "early"):
        info = run_info(folder / name)
        print(f"{name}: {info['ops']:,} ops in {info['steps']:,} steps")
    print(f"the median of {REPEATS} runs\n\n{'':24}  wall s   CPU s  peak MB")
    missed = False
    for name, options in COMPARISONS:
        words = ["diff", str(folder / "original"), str(folder / name), *options]
        runs = [measure(words) for _ in range(REPEATS)]
        wall, cpu, megabytes = (sorted(column)[REPEATS // 2] for column in zip(*runs, strict=True))
        missed |= (misses := wall >= MOST_SECONDS)
        print(f"{' '.join([name, *options]):24}{wall:8.2f}{cpu:8.2f}{megabytes:9.0f}{'  over the target' * misses}")
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ops", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="where to keep the recordings (default: a temporary folder)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch, "long")
        if not folder.exists():
            build(folder, arguments.ops)
        return report(folder)


if __name__ == "__main__":
    sys.exit(main())
