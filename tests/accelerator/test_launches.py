"""Trace mode adds few kernels to a step. The simulated device counts them exactly."""

import json

import pytest
from harness import fork, run_preloaded, write_script

pytestmark = pytest.mark.slow
PROGRAM = """
import json, sys, torch, simdevice
from torch import nn

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(40), nn.Linear(40, 40)

    def forward(self, x):
        future = torch.ones(30, 30, dtype=torch.bool).triu(1)
        scores = (self.project(self.norm(x)) @ x.mT).masked_fill(future, -torch.inf)
        return x + scores.softmax(-1) @ x

simdevice.as_default()
torch.manual_seed(0)
layer, shape = {
    "dense": (lambda: [nn.Linear(40, 40), nn.Tanh()], (30, 40)),
    "attention": (lambda: [Attention()], (2, 30, 40)),
    "convolution": (lambda: [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)], (4, 8, 9, 9)),
}[sys.argv[1]]
model, inputs = nn.Sequential(*(own for _ in range(12) for own in layer())), torch.randn(shape)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    before = simdevice.counts()
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()
print(json.dumps([new - old for new, old in zip(simdevice.counts(), before)][:4]))
"""


# Each in-place ReLU needs a copy, and so do the statistics of each batch norm.
@pytest.mark.parametrize(
    ("model", "ratio", "most_reads"), [("dense", 1.3, 6), ("attention", 1.2, 8), ("convolution", 1.5, 6)]
)
def test_a_traced_step_launches_few_more_kernels(model, ratio, most_reads, tmp_path):
    script = write_script(tmp_path, PROGRAM)
    run = run_preloaded(script, tmp_path / "recording", "--mode", "trace", framework="simdevice", arguments=[model])
    assert run.status == 0, run.stderr
    plain = json.loads(fork("simdevice", [script, model], tmp_path)[1])[0]
    launches, reads, uploads, waits = json.loads(run.stdout)

    assert plain < launches <= ratio * plain
    assert (reads <= most_reads, uploads, waits) == (True, 0, 3)


def test_an_op_on_a_list_counts_as_the_kernels_that_cuda_launches(tmp_path):
    source = """
        import torch, simdevice
        simdevice.as_default()
        plain, gapped = list(torch.ones(130, 4)), list(torch.ones(130, 4)[:, ::2])
        for op in (
            lambda: torch.cat(plain),
            lambda: torch.cat(gapped),
            lambda: torch.cat([plain[0].half(), *plain]),
            lambda: torch._foreach_add(plain, plain),
            lambda: torch._foreach_neg_(gapped),
        ):
            before = simdevice.counts().launches
            op()
            print(simdevice.counts().launches - before)
    """
    assert fork("simdevice", [write_script(tmp_path, source)], tmp_path)[1].split() == ["2", "3", "132", "3", "130"]
