"""Records a small program on a PyTorch that has lost some private names, and prints what came of it.

The names are deleted while opscope attaches. Then they are put back, since PyTorch itself still uses them, as a release
that has renamed one would use the new name.
"""

import contextlib
import json
import operator
import os
import sys
from pathlib import Path

import torch

import opscope
from opscope.runner import record
from opscope.runner.answer import FAULT, Answer

PATCHED = torch.nn.Module, torch.Tensor, torch.optim.Optimizer, torch.autograd, torch.autograd.Function


def train(spoilt_step=None, wrap=lambda model: model):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    forward, optimizer = wrap(model), torch.optim.Adam(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        (forward(torch.randn(8, 4)).abs() * (step != spoilt_step)).log().mean().backward()  # born
        optimizer.step()
    return model[0].weight.tolist()


def traced():
    convolution = torch.jit.trace(torch.nn.Conv1d(1, 1, 2), torch.ones(1, 1, 3))
    return convolution(torch.randn(1, 1, 3)).tolist()


PROGRAMS = {
    "healthy": train,
    "faulty": lambda: train(spoilt_step=1),
    "compiled": lambda: train(spoilt_step=1, wrap=lambda model: torch.compile(model, backend="eager")),
    "saves": lambda: torch.save(torch.tensor(train()), "weights.pt"),
    "prints": lambda: repr(torch.tensor(train())),
    "decomposes": lambda: len(torch.linalg.svdvals(torch.tensor(train()))),
    "traces": traced,
}


def owner_and_name(path):
    owner, _, name = path.rpartition(".")
    return operator.attrgetter(owner)(torch) if owner else torch, name


def forget_adapter():
    for name in [name for name in sys.modules if name.startswith("opscope.capture.torch")]:
        del sys.modules[name]


@contextlib.contextmanager
def deleted(paths):
    with contextlib.ExitStack() as undo:
        for owner, name in map(owner_and_name, paths):
            if name in vars(owner):  # else this release has lost it already
                undo.callback(setattr, owner, name, vars(owner)[name])
                delattr(owner, name)
        yield


def can_be_deleted(path):
    """A type that is written in C keeps its attributes, and an op is found again."""
    with contextlib.suppress(AttributeError, TypeError), deleted([path]):
        return not hasattr(*owner_and_name(path))
    return False


def names_asked_for():
    asked = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name == "required" and "opscope" in frame.f_code.co_filename:
            asked.add(frame.f_locals["path"])

    forget_adapter()
    sys.setprofile(note)
    with opscope.record("recording", mode="guard"):
        sys.setprofile(None)
    return sorted(filter(can_be_deleted, asked))


def outcome(mode, program, *paths):
    torch.manual_seed(0)
    plain, result, before = PROGRAMS[program](), None, [dict(vars(owner)) for owner in PATCHED]
    torch.manual_seed(0)
    forget_adapter()
    with contextlib.suppress(opscope.Fault), contextlib.ExitStack() as recording:
        with deleted(paths):
            recording.enter_context(opscope.record("recording", mode=mode))
        is_patched = [dict(vars(owner)) for owner in PATCHED] != before or bool(torch._C._len_torch_dispatch_stack())
        result = PROGRAMS[program]()
    why, (facts,) = opscope.open("recording").why(), Path("recording").glob("*/process.json")
    return {
        "verdict": why.verdict,
        "line": why.origin and why.origin.line,
        "gaps": {gap["id"]: gap["text"] for gap in json.loads(facts.read_text())["gaps"]},
        "is_patched": is_patched,
        "is_same": repr(result) == repr(plain),
    }


if __name__ == "__main__":
    del os.environ["OPSCOPE_DEBUG"]
    record.ask_why = lambda *_, **__: Answer(FAULT, "a fault")  # which saves a process; the recording is opened here
    print(json.dumps(outcome(*sys.argv[1:]) if sys.argv[1:] else names_asked_for()))
