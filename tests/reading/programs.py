"""The programs whose recordings the reading tests share, and a way to run commands on them."""

from dataclasses import dataclass
from pathlib import Path

from harness import line_of, run_preloaded, strict_json, write_script

import opscope
from opscope.views.commands import Commands
from opscope.views.page import text_of
from opscope.views.prompt_line import parse_line

# Its loss is infinite at step 3, and it goes on to step 4.
DETECTOR = '''
import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 6)
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


def encode(width):
    """[bold red]Not markup[/] \x1b]0;title\x07 nor \x1b[2J an escape."""
    ratio = width / 2
    return torch.log(ratio)


grid = torch.arange(24.0).reshape(2, 3, 4) - 4
wide = torch.arange(6000.0).reshape(60, 100) + 0.5
top, where = grid.max(dim=2)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    width = torch.tensor([[1.0, 2.0], [4.0, 3.0 - step]]).abs()
    loss = (model(torch.ones(2, 4) * step) - encode(width)).square().mean()
    loss.backward()
    if step != 3:
        optimizer.step()
    optimizer.zero_grad()
'''
WATCHES = ["--watch", r"train@\d+/(sub|add|mul):", "--watch", "body/addmm:"]
AWKWARD_NAME = "it's [a] run"


@dataclass
class Recorded:
    script: Path
    path: Path
    opened: opscope.Recording | None = None

    def line(self, marker):
        return line_of(self.script, marker)

    def name(self, marker, op, scope="train"):
        return f"{scope}@{self.line(marker)}/{op}"

    def text(self, line):
        """What a line at the prompt prints."""
        request = parse_line(line)
        page = Commands(self.opened or opscope.open(self.path), 120).run(request)
        return "\n".join(text.plain for text in text_of(page, request))

    def json(self, line):
        return strict_json(self.text(f"{line} --json"))


def record_detector(folder):
    script = write_script(folder, DETECTOR)
    run = run_preloaded(script, folder / AWKWARD_NAME, "--keep-going", *WATCHES)
    assert run.status == 3, run.stderr
    return Recorded(script, run.recording)
