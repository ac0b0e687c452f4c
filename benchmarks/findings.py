"""Times the checks' analysis, start-up included, on a recording of a million ops.

    python benchmarks/findings.py [--ops N] [--folder DIR]

It records a Transformer under `opscope check`, with a softmax too many before its loss.
"""

import subprocess
import tempfile
from pathlib import Path

from commands import COST_HEADINGS, FAULT_FOUND, OPSCOPE, answer, build_and_report, median_cost

MOST_SECONDS = 10
OPS_IN_A_STEP = 1900

PROGRAM = """\
import torch
from torch import nn

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
model = nn.Sequential(nn.TransformerEncoder(layer, 6), nn.Linear(32, 5))
optimizer = torch.optim.AdamW(model.parameters())
while True:
    x = torch.randn(8, 16, 32)
    loss = nn.functional.cross_entropy(model(x).mean(1).softmax(1), x[:, 0, :5].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def build(folder, ops):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "train.py").write_text(PROGRAM)
        command = [*OPSCOPE, "check", "--stop-after", str(ops // OPS_IN_A_STEP), "-o", folder, "train.py"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        assert done.returncode == FAULT_FOUND, done.stderr


def report(folder):
    info, why, cost = answer("ri", folder), answer("why", folder), median_cost("why", folder, status=0)
    assert [own["id"] for own in why["findings"]] == ["softmax_misuse"] and all(own["looked"] for own in why["checks"])
    print(f"{info['ops']:,} ops in {info['steps']:,} steps\n\n{'':8}{COST_HEADINGS}\n{'why':8}{cost}")
    return cost.wall >= MOST_SECONDS


if __name__ == "__main__":
    build_and_report(__doc__, build, report, ops=1_000_000)
