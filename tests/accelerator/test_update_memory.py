"""An update that has to be watched takes little more of the device's memory than one that has not."""

import json

import pytest
from harness import fork, line_of, run_preloaded, write_script

import opscope

pytestmark = pytest.mark.slow
MEGABYTE = 2**20
PROGRAM = """
import json, sys, zlib, torch, simdevice
from torch import nn, optim

class Subclass(optim.AdamW):
    pass

class Own(optim.Optimizer):
    def __init__(self, weights, replaces):
        super().__init__(weights, {"lr": 1e-3})
        self.replaces = replaces

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            old = state["moment"] if state else torch.zeros_like(weight)
            state["moment"] = old.lerp(weight.grad, 0.1) if self.replaces else old.lerp_(weight.grad, 0.1)
            direction = weight.grad / weight.grad.norm()  # update
            if self.replaces:
                state["moment"] = state["moment"] + 1e-3 * direction
                weight.data = weight - 1e-3 * state["moment"]
            else:
                weight.sub_(direction, alpha=1e-3)

class InBackward:
    def __init__(self, weights):
        self.own = {weight: optim.AdamW([weight]) for weight in weights}
        for weight in self.own:
            weight.register_post_accumulate_grad_hook(lambda it: (self.own[it].step(), self.own[it].zero_grad())[0])
        self.step = self.zero_grad = lambda: None

    state = property(lambda self: {weight: own.state[weight] for weight, own in self.own.items()})

torch.manual_seed(0)
name, fault = sys.argv[1:]
weights = [nn.Parameter(torch.full((2**19,), 1.0 + at, device="sim")) for at in range(20)]
optimizer = {
    "fused": lambda: Subclass(weights, fused=True),
    "foreach": lambda: optim.NAdam(weights, foreach=True),
    "loop": lambda: Own(weights, replaces=False),
    "replacing": lambda: Own(weights, replaces=True),
    "in_backward": lambda: InBackward(weights),
}[name]()
try:
    for step in range(3):
        optimizer.zero_grad()
        sizes = [weight[:64].square().sum() for weight in weights]
        sizes[-3] = sizes[-3] * (step < 2 or not fault)
        if fault == "gradient":
            sizes[-3] = sizes[-3].sqrt()  # gradient
        sum(sizes).backward()
        optimizer.step()
finally:
    peak = simdevice.counts().peak_bytes
    tensors = [*weights, *(value for state in optimizer.state.values() for value in state.values())]
    sums = [zlib.crc32(tensor.detach().cpu().numpy().tobytes()) for tensor in tensors]
    print(json.dumps({"peak": peak, "sums": sums, "is_finite": all(own.isfinite().all() for own in tensors)}))
"""


def cases(*given, in_ci):
    return [
        pytest.param(*own.split(), mode, marks=[] if f"{own} {mode}" in in_ci else [pytest.mark.thorough])
        for own in given
        for mode in ("guard", "trace")
    ]


def record(folder, mode, *arguments):
    script = write_script(folder, PROGRAM)
    return run_preloaded(script, folder / "recording", "--mode", mode, framework="simdevice", arguments=arguments)


@pytest.mark.parametrize(
    ("optimizer", "mode"), cases("fused", "foreach", "loop", "replacing", "in_backward", in_ci=["fused guard"])
)
def test_the_results_are_the_same_and_the_memory_nearly(optimizer, mode, tmp_path):
    run = record(tmp_path, mode, optimizer, "")
    plain = json.loads(fork("simdevice", [run.script, optimizer, ""], tmp_path)[1])
    recorded = json.loads(run.stdout)

    assert (run.status, recorded["sums"]) == (0, plain["sums"])
    # The weights take 40 MB. Trace mode also keeps the results that it has yet to look at.
    assert recorded["peak"] - plain["peak"] <= (32 + 128 * (mode == "trace")) * MEGABYTE


@pytest.mark.parametrize(
    ("optimizer", "fault", "mode"),
    cases(
        "fused gradient",
        "loop update",
        "replacing update",
        "in_backward gradient",
        in_ci=["fused gradient guard", "replacing update guard"],
    ),
)
def test_a_fault_late_in_a_large_update_is_named_and_undone(optimizer, fault, mode, tmp_path):
    run = record(tmp_path, mode, optimizer, fault)
    answer = opscope.open(run.recording).why()

    assert (answer.verdict, run.status) == ("fault", 3), run.stderr
    assert (answer.origin.line, answer.origin.step) == (line_of(run.script, f"# {fault}"), 2)
    assert json.loads(run.stdout)["is_finite"]


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["guard", "trace"])
def test_values_that_a_large_update_discards_are_no_fault_though_it_is_checked_midway(mode, run):
    source = """
        import torch, simdevice
        from torch import nn, optim

        class Subclass(optim.AdamW):
            pass

        class Cleaning(optim.SGD):
            @torch.no_grad()
            def step(self):
                weights = self.param_groups[0]["params"]
                directions = [weight.grad / weight.grad.abs() for weight in weights]
                for weight, direction in zip(weights, directions):
                    weight.mul_(0.999).sub_(direction.nan_to_num(), alpha=1e-3)

        weights = [nn.Parameter(torch.ones(2**19, device="sim")) for _ in range(12)]
        scaler = torch.amp.GradScaler("sim", init_scale=2.0**17)
        for optimizer in (Subclass(weights, fused=True), Cleaning(weights)):
            for step in range(6):
                optimizer.zero_grad()
                scaler.scale(sum(weight[:4].half().sum().float() for weight in weights)).backward()
                scaler.step(optimizer)
                scaler.update()
        print(scaler.get_scale() < 2.0**17)
    """
    done = run(source, "--mode", mode, framework="simdevice")
    assert (done.status, done.stdout, opscope.open(done.recording).why().verdict) == (0, "True\n", "healthy"), (
        done.stderr
    )
