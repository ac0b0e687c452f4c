"""Resident memory over a million ops, beside the plain run's, and the bytes that each op takes on disk."""

import subprocess
import sys
import tempfile
from pathlib import Path

import opscope

# It has a mask, a harmless 0 / 0 in every step, and an infinity that it carries from start to end.
PROGRAM = """
import resource, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
optimizer = torch.optim.Adam(model.parameters())
mask, best = torch.full((8, 8), -torch.inf).triu(1), torch.tensor([0, torch.inf])
for step in range(1, 14_001):
    x = torch.randn(8, 8).relu()
    loss = (model((x / x).nan_to_num()) + mask).softmax(1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    best = best + loss.detach()
    if step % 2800 == 0:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""


def peaks(*command: object) -> str:
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, check=True)
    return " | ".join(done.stdout.split())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        script, recording = Path(folder, "train.py"), Path(folder, "recording")
        script.write_text(PROGRAM)
        print("| Peak MB after | 20% | 40% | 60% | 80% | 100% |\n|---|---|---|---|---|---|")
        print(f"| plain | {peaks(script)} |")
        print(f"| recorded | {peaks('-m', 'opscope', 'run', '-o', recording, script)} |")
        ops = opscope.open(recording).run_info().ops
        size = sum(path.stat().st_size for path in recording.rglob("*.parquet"))
        print(f"\n{ops:,} ops, {size / ops:.1f} bytes each")


if __name__ == "__main__":
    main()
