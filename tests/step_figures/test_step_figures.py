"""The steps table holds what NumPy works out for the same training, in every framework and both modes."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from figures import BAD_STEP, FIRST_SCALE, STEPS, WEIGHTS, batch, rate
from harness import once, run_preloaded, write_script

import opscope

pytestmark = pytest.mark.slow
COLUMNS = ("loss", "gradient_norm", "learning_rate", "loss_scale")


def expected():
    weights, updates = WEIGHTS.astype(float), 0
    for step in (step for step in range(STEPS) if step != BAD_STEP):
        x = batch(step)
        gradient = x.T @ (x @ weights)
        scale = FIRST_SCALE / (2 if step > BAD_STEP else 1)
        yield step, [np.mean((x @ weights) ** 2), np.linalg.norm(gradient), rate(updates), scale]
        weights, updates = weights - rate(updates) * gradient, updates + 1


def rows_of(folder):
    return opscope.open(folder).sql("SELECT * FROM steps ORDER BY step").to_pylist()


@pytest.mark.parametrize(
    ("framework", "programs"),
    [("torch", ["scaled", "fused"]), ("tensorflow", ["eager", "xla", "fit"]), ("jax", ["scaled", "chained"])],
)
def test_each_step_has_its_figures_and_the_skipped_one_is_marked(framework, programs, tmp_path_factory):
    folder = once(tmp_path_factory, framework, Path(__file__).with_name(f"{framework}_programs.py"))
    weights = json.loads((folder / "weights.json").read_text())
    for program in programs:
        assert weights[f"{program}-guard"] == weights[f"{program}-plain"]
        for name in (f"{program}-trace", f"{program}-guard"):
            rows = rows_of(folder / name)
            assert [(row["step"], row["skipped"]) for row in rows] == [
                (step, step == BAD_STEP or None) for step in range(STEPS)
            ], name
            assert rows[BAD_STEP]["loss_scale"] == FIRST_SCALE, name
            for step, figures in expected():
                wanted = dict(zip(COLUMNS, figures, strict=True))
                if (framework, name) == ("jax", "scaled-guard"):
                    del wanted["gradient_norm"]  # to measure it would change the last bits of the update
                assert {column: rows[step][column] for column in wanted} == pytest.approx(wanted, 1e-4), (name, step)


@pytest.mark.torch
@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize("program", ["clipped", "clipped_in_two_calls"])
def test_the_norm_is_that_before_clipping_and_a_skip_by_hand_is_marked(program, mode, tmp_path_factory):
    folder = once(tmp_path_factory, "torch", Path(__file__).with_name("torch_programs.py"))
    rows = rows_of(folder / f"{program}-{mode}")
    assert rows[0]["gradient_norm"] == pytest.approx(next(expected())[1][1] * FIRST_SCALE)
    assert [row["step"] for row in rows if row["skipped"]] == [BAD_STEP]


@pytest.mark.torch
def test_guard_mode_measures_fewer_norms_as_a_run_goes_on_but_misses_no_spike(record):
    import torch

    def train():
        weight = torch.ones(4, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0)
        for step in range(600):
            optimizer.zero_grad()
            (weight * {555: 50.0, 556: 1e30, 599: math.inf}.get(step, 1.0)).sum().backward()
            optimizer.step()

    norms = {row["step"]: row["gradient_norm"] for row in rows_of(record(train, mode="guard").path)}
    assert all(norms[step] == 2 for step in range(256)) and 20 < sum(map(bool, [*norms.values()][512:])) < 40
    # The squares of 1e30 overflow, though the gradient is finite.
    assert (norms[555], norms[556], norms[599]) == (100, None, math.inf)


@pytest.mark.torch
@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_clipping_still_compiles_into_one_graph(mode, run):
    program = """
        import torch
        weight = torch.nn.Parameter(torch.ones(4))
        weight.sum().backward()
        clip = torch.compile(lambda: torch.nn.utils.clip_grad_norm_([weight], 1.0), backend="aot_eager", fullgraph=True)
        print(clip().item())
    """
    done = run(program, "--mode", mode)
    assert (done.status, done.stdout) == (0, "2.0\n"), done.stderr


ON_A_DEVICE = """
import json, torch, simdevice
from opscope.capture.torch.figures import Figures

if {is_off}:
    Figures.update_begins = lambda *_: None
simdevice.as_default()
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.5)
for step in range(4):
    before = simdevice.counts()
    optimizer.zero_grad()
    (weight * (step + 1)).sum().backward()
    optimizer.step()
print(json.dumps([getattr(simdevice.counts(), name) - getattr(before, name) for name in ("reads", "waits")]))
"""


@pytest.mark.torch
@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_a_device_is_not_read_or_waited_for_more_often(mode, tmp_path):
    on, off = (
        run_preloaded(script, tmp_path / script.stem, "--mode", mode, framework="simdevice")
        for is_off in (False, True)
        for script in [write_script(tmp_path, ON_A_DEVICE.format(is_off=is_off), f"off_{is_off}.py")]
    )
    assert json.loads(on.stdout) == json.loads(off.stdout), on.stderr
    assert [row["gradient_norm"] for row in rows_of(on.recording)] == [2, 4, 6, 8]
    assert [row["gradient_norm"] for row in rows_of(off.recording)] == [None] * 4
