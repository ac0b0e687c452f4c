"""Each program fails late. It is then retried as it is, with a wrong fix, and with the fix."""

import functools
import json
import socket
import sys

import pytest
from harness import cli, fork, write_script

from retry.outcomes import expect

pytestmark = pytest.mark.torch

MODEL = """
import random, sys
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x, size):
        out = self.net(x)[:, 0]
        return {"loss": (out - size.log()).square().mean()}

class Boxes(Dataset):
    def __init__(self):
        self.x, self.size = torch.randn(400, 4), torch.rand(400) + 0.5
        self.size[301] = 0

    def __len__(self):
        return 400

    def __getitem__(self, at):
        return {"x": self.x[at], "size": self.size[at]}
"""
OPTIMIZER = """
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
"""
LOADER = f"""{MODEL}{OPTIMIZER}
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
losses = []
def main():
    for number, batch in enumerate(DataLoader(Boxes(), batch_size=8), 1):
        size = batch["size"] * 2
        loss = model(batch["x"], size)["loss"]
        (loss / 4).backward()
        losses.append(loss.item())
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
main()
"""
BY_HAND = f"""{MODEL}{OPTIMIZER}
for step in range(60):
    x, size = torch.randn(8, 4) + np.random.rand(), torch.rand(8) + random.random()
    size[3] *= step != 40
    optimizer.zero_grad()
    model(x, size)["loss"].backward()
    optimizer.step()
"""
SCALED = f"""{MODEL}{OPTIMIZER}
scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=10)
for batch in DataLoader(Boxes(), batch_size=8, num_workers=1):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch)["loss"]
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
TRAINER = f"""{MODEL}
from transformers import Trainer, TrainingArguments
arguments = TrainingArguments(
    "output", per_device_train_batch_size=4, gradient_accumulation_steps=3, save_strategy="no", report_to=[],
    disable_tqdm=True, use_cpu=True,
)
Trainer(model=Net(), args=arguments, train_dataset=Boxes()).train()
"""
LIGHTNING = f"""{MODEL}
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Net()

    def training_step(self, batch, index):
        loss = self.model(batch["x"], batch["size"])["loss"]
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", accumulate_grad_batches=3, logger=False)
trainer.fit(Module(), DataLoader(Boxes(), batch_size=8))
"""
WRONG, FIX = ("size.log()", "size.abs().log()"), ("size.log()", "(size + 1e-6).log()")


@pytest.fixture
def failed(failed):
    return functools.partial(failed, framework="torch")


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("LOADER", "guard"),
        thorough("BY_HAND", "trace"),
        *(
            thorough(*own)
            for own in [("SCALED", "guard"), ("LOADER", "trace"), ("BY_HAND", "guard"), ("SCALED", "trace")]
        ),
        *(thorough(name, mode) for name in ("TRAINER", "LIGHTNING") for mode in ("guard", "trace")),
    ],
)
def test_only_the_fix_passes(failed, name, mode):
    framework = "trainers" if name in ("TRAINER", "LIGHTNING") else "torch"
    retry = failed(globals()[name], "--mode", mode, framework=framework)
    expect(retry(), 3, "still does harm, on the same line")
    expect(retry(WRONG), 3, "still does harm, on the same line")
    expect(retry(FIX), 0, "now does no harm")


def test_fixes_in_the_data_are_tried_on_the_same_examples(failed):
    retry = failed(LOADER, "--mode", "guard")
    expect(retry(("self.size[at]}", "self.size[at].clamp_min(0.1)}")), 0, "same examples")
    expect(retry(("self.size[at]}", "self.size[at].clamp_min(0.0)}")), 3, "example 301")
    expect(retry(('batch["size"] * 2', 'batch["size"] * 2 + 1')), 0, "makes of the saved batch")


@pytest.mark.thorough
def test_what_does_not_fit_is_refused(failed):
    retry = failed(LOADER)
    expect(retry(FIX, ("nn.Linear(4, 8)", "nn.Linear(4, 8, bias=False)")), 4, "has no Net.net.0.bias")
    expect(retry(FIX, ("batch_size=8", "batch_size=4")), 4, "shape [4, 4] where the saved one has [8, 4]")


COUNTED = BY_HAND.replace("    size[3] *= step != 40\n", "").replace("size.log()", "(size * left).log()")
COUNTERS = {
    "attribute": (
        "        out =",
        "        self.calls = getattr(self, 'calls', 0) + 1\n        left = 40 - self.calls\n        out =",
    ),
    "iterator": ("        out =", "        left = 40 - next(ticks)\n        out ="),
}


@pytest.mark.parametrize("kind", ["attribute", thorough("iterator")])
def test_a_counter_that_the_step_reads_is_never_a_pass(failed, kind):
    retry = failed(COUNTED.replace(*COUNTERS[kind]).replace("model = Net()", "model, ticks = Net(), iter(range(99))"))
    expect(retry(("40 -", "40.0 -")), 4, "could not be put back")


@pytest.mark.thorough
def test_an_edit_that_only_draws_another_batch_is_no_pass(failed):
    lucky = BY_HAND.replace("    size[3] *= step != 40\n", "    size = size * (torch.rand(8) > 0.003)\n")
    retry = failed(lucky.replace("range(60)", "range(600)"))
    expect(retry(("torch.randn(8, 4)", "torch.randn(9, 4)[:8]")), 4, "another batch")


def test_checkpoints_are_left_alone_and_the_program_is_ended(failed, tmp_path):
    saving = """
import os, shutil
torch.save(model.state_dict(), "first.pt")
open("log.txt", "w").write(str(os.getpid()))
shutil.rmtree("old", ignore_errors=True)
os.mkdir("old")
open("old/new.tmp", "w").write(str(os.getpid()))
os.replace("old/new.tmp", "old/last")
try:
    main()
finally:
    torch.save(model.state_dict(), f"last{os.getpid()}.pt")
"""
    retry = failed(LOADER.replace("\nmain()\n", saving))

    def files():
        found = [*tmp_path.glob("*.pt"), tmp_path / "log.txt", tmp_path / "old/last"]
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}

    before = files()
    expect(retry(FIX), 0)
    assert files() == before


def test_the_budget_says_what_it_left_out(failed):
    retry = failed(BY_HAND, "--max-state", "1kB")
    assert "--max-state left out the batches and the random state" in retry.run.stderr
    expect(retry(), 4, "--max-state left out")


def test_a_healthy_run_saves_nothing(run, tmp_path):
    done = run(BY_HAND.replace(*FIX), "--mode", "guard")
    assert done.status == 0 and not list(done.recording.glob("*/step"))
    status, _, stderr = fork("torch", ["opscope", "retry", done.recording], tmp_path)
    assert status == 2 and "holds no fault" in stderr


@pytest.mark.thorough
def test_a_masked_command_is_asked_for(failed, tmp_path):
    retry = failed(BY_HAND)
    (facts,) = tmp_path.glob("rec/*/process.json")
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"command_masked": True}))
    expect(retry(), 2, "give the command")
    assert fork("torch", ["opscope", "retry", "rec", "train.py"], tmp_path)[0] == 3


@pytest.mark.thorough
def test_the_guilty_rank_of_a_replicated_job_is_retried_alone(tmp_path):
    job = f"""{MODEL}
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Net(), broadcast_buffers=False)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
data = Boxes()
for batch in DataLoader(data, batch_size=8, sampler=torch.utils.data.DistributedSampler(data, shuffle=False)):
    optimizer.zero_grad()
    model(**batch)["loss"].backward()
    optimizer.step()
"""
    write_script(tmp_path, job)
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    done = cli("run", "-o", "rec", "--", *launcher, f"--master-port={port}", "train.py", cwd=tmp_path)
    assert "rank 1" in done.stderr, done.stderr
    for folder, edit, status in (("wrong", WRONG, 3), ("fixed", FIX, 0)):
        write_script(tmp_path, job.replace(*edit))
        expect(fork("torch", ["opscope", "retry", "rec", "-o", folder], tmp_path)[::2], status)
