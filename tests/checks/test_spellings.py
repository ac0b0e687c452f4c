"""The ways in which PyTorch programs spell a bug, or come close to one. Each goes on from the manual's program."""

import textwrap

import pytest
from harness import line_of

import opscope
from checks.manual import START

pytestmark = pytest.mark.torch
LOOP = "for xb, yb in batches:\n"


def loop(body, before=""):
    return (
        f"{START}{textwrap.dedent(before).lstrip()}\n{LOOP}{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"
    )


STRAIGHT_THROUGH = """
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda context, value: value.round())
        backward = staticmethod(lambda context, gradient: gradient)
"""
BY_HAND = """
    F.cross_entropy(head(body(xb)), yb).backward()  # here
    with torch.no_grad():
        for weight in optimizer.param_groups[0]["params"]:
            weight -= 0.01 * weight.grad
"""
SCALED = """
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(head(body(xb)), yb)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
ACCUMULATED = """
    F.cross_entropy(head(body(xb)), yb).backward()
    if (count := count + 1) % 4 == 0:
        optimizer.step()
    optimizer.zero_grad()  # here
"""
PENALTY = """
    out = head(body(given := xb.clone().requires_grad_()))
    (slope,) = torch.autograd.grad(out.sum(), given, create_graph=True)
    update(F.cross_entropy(out, yb) + slope.square().mean())
"""
CLOSURE = """
    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(head(body(xb)), yb)).backward()
        return loss
    optimizer.step(closure)
"""
IN_BFLOAT16 = """
    body.bfloat16(), head.bfloat16()
    optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()], lr=1e-5, {})
"""
LOW = "update(F.cross_entropy(head(body(xb.bfloat16())), yb))"
COMPILED = "model = torch.compile(lambda xb, yb: F.cross_entropy(head(body(xb)){}, yb), backend='aot_eager')  # here"
INFERENCE = """
model.{}()
with torch.inference_mode():
    print(F.cross_entropy(model(x), y).item())  # here
"""
OVER_TIME = "out = head(body(xb)).view(4, 5, 3).log_softmax({})  # here\nupdate(F.nll_loss(out.view(-1, 3), yb))"


def evaluated(layer, mode):
    training = loop("update(F.cross_entropy(model(xb), yb))", f"model = nn.Sequential(body, {layer}, head)")
    return training + INFERENCE.format(mode)


BUGS = {
    "dropout in inference mode": ("wrong_mode", evaluated("nn.Dropout(0.2)", "train")),
    "batch norm in inference mode": ("wrong_mode", evaluated("nn.BatchNorm1d(16, affine=False)", "train")),
    "over time": ("softmax_misuse", loop(OVER_TIME.format(1))),
    "no_grad": (
        "gradient_cut",
        loop("with torch.no_grad():  # here\n    h = body(xb)\nupdate(F.cross_entropy(head(h), yb))"),
    ),
    "numpy": (
        "gradient_cut",
        loop("h = body(xb).detach().numpy()  # here\nupdate(F.cross_entropy(head(torch.tensor(h)), yb))"),
    ),
    "data": ("gradient_cut", loop("update(F.cross_entropy(head(body(xb).data), yb))  # here")),
    "round": ("gradient_cut", loop("update(F.cross_entropy(head(body(xb).round()), yb))  # here")),
    "term": (
        "gradient_cut",
        loop("h = body(xb)\npenalty = h.abs().mean().item()  # here\nupdate(F.cross_entropy(head(h), yb) + penalty)"),
    ),
    "by hand": ("grad_clearing", loop(BY_HAND)),
    "accumulated": ("grad_clearing", loop(ACCUMULATED, "count = 0")),
    "no step": (
        "param_not_optimized",
        loop("optimizer.zero_grad()\nF.cross_entropy(head(body(xb)), yb).backward()").replace(
            "lr=1e-3)", "lr=1e-3)  # here"
        ),
    ),
    "fused": ("update_rounded_away", loop(LOW, IN_BFLOAT16.format("fused=True")).replace("step()", "step()  # here")),
    "foreach": (
        "update_rounded_away",
        loop(LOW, IN_BFLOAT16.format("foreach=True")).replace("step()", "step()  # here"),
    ),
    "counter": (
        "update_rounded_away",
        loop("update(F.cross_entropy(head(body(xb)), yb))\nseen += 1  # here", "seen = torch.tensor(250.0).bfloat16()"),
    ),
    "compiled": ("softmax_misuse", loop("update(model(xb, yb))", COMPILED.format(".softmax(1)"))),
}
SOUND = {
    "inference mode": evaluated("nn.BatchNorm1d(16, affine=False), nn.Dropout(0.2)", "eval"),
    "over classes": loop(OVER_TIME.format(2)),
    "columns of a matching": loop(
        "scores = head(body(xb)) @ xb[:, :3].T\nupdate(F.nll_loss(scores.log_softmax(0), torch.tensor(range(20))))"
    ),
    "custom function": loop("update(F.cross_entropy(head(Round.apply(body(xb))), yb))", STRAIGHT_THROUGH),
    "checkpoint": loop(
        "update(F.cross_entropy(head(checkpoint(body, xb.requires_grad_(), use_reentrant=True)), yb))",
        "from torch.utils.checkpoint import checkpoint\nbody.append(nn.Dropout(0.2))",
    ),
    "momentum by hand": loop(BY_HAND + "            weight.grad = None"),
    "scaler": loop(SCALED, "scaler = torch.amp.GradScaler('cpu', init_scale=2.0**30)"),
    "pairs": loop("score = head(body(xb))[:, 0]\nupdate(F.softplus(score[:, None] - xb[:, 0]).mean())"),
    "penalty": loop(PENALTY),
    "compiled": loop("update(model(xb, yb))", "body.append(nn.Dropout(0.2))\n" + COMPILED.format("")),
    "closure": loop(CLOSURE, "optimizer = torch.optim.LBFGS(optimizer.param_groups[0]['params'], 0.1, max_iter=2)"),
}


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_found_at_its_line(name, check):
    kind, source = BUGS[name]
    done, answer = check(source)

    assert [(own["id"], own["line"]) for own in answer["findings"]] == [(kind, line_of(done.script, "# here"))], (
        done.stderr
    )


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_is_looked_at_and_has_no_finding(name, check):
    done, answer = check(SOUND[name])

    assert (answer["findings"], [own["id"] for own in answer["checks"] if not own["looked"]]) == ([], []), done.stderr


@pytest.mark.parametrize("name", ["no_grad", "foreach"])
def test_an_accelerators_backlog_changes_no_finding(name, check, tap):
    kind, source = BUGS[name]
    done, answer = check(source, env={"OPSCOPE_CPU_AS_ACCELERATOR": "1"})

    assert [(own["id"], own["line"]) for own in answer["findings"]] == [(kind, line_of(done.script, "# here"))]


def test_both_taps_record_the_same_facts(check):
    def facts(tap):
        done, _ = check(SOUND["scaler"] + SOUND["checkpoint"], env={"OPSCOPE_TAP": tap})
        recording = opscope.open(done.recording)
        ops = "SELECT op, step, len(tracked) AS tracked FROM events JOIN sites ON site = id WHERE op != 'detach'"
        readings = recording.table("readings").drop_columns(["seq", "site"])  # as the Python tap sees fewer aliases
        return recording.sql(f"{ops} ORDER BY seq").to_pylist(), readings.to_pylist()

    tracked, readings = facts("native")
    assert (tracked, readings) == facts("python")
    assert {row["tracked"] for row in tracked} >= {None, 0, 1, 2} and len({row["gauge"] for row in readings}) > 1
