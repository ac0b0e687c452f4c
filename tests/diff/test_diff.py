"""What `diff` says of each kind of difference, and when it cannot tell."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from harness import fork, line_of, strict_json
from torch import nn
from torch.utils.checkpoint import checkpoint

import opscope


@pytest.fixture
def diff(record):
    """Records a program with no arguments and with some, and compares the two."""

    def compare(program, *, rtol=None, both=None, detail="stats", **changes):
        a = record(lambda: program(**both or {}), detail="stats")
        return a.diff(record(lambda: program(**(both or {}) | changes), detail=detail), rtol=rtol)

    return compare


def cli(*words):
    status, stdout, stderr = fork("torch", ["opscope", *map(str, words)], ".")
    return SimpleNamespace(returncode=status, stdout=stdout, stderr=stderr)


def line(marker):
    return line_of(__file__, f"  # {marker}")


def train(
    *,
    seed=0,
    data=0,
    steps=3,
    eps=1e-5,
    momentum=0.1,
    amp=None,
    dtype=torch.float32,
    act=torch.tanh,
    scale=1.0,
    foreach=False,
    recomputes=False,
    peeks=False,
    loads=None,
    evaluates=True,
):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16, eps, momentum), nn.Linear(16, 16))  # weights
    if loads is not None:
        model.load_state_dict(loads)
        torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.to(dtype).parameters(), 0.05, 0.9, foreach=foreach)
    for step in range(steps):
        rows = [[(row * column + data * (step == 1)) % 7 / 3 for column in range(8)] for row in range(12)]
        batch = torch.tensor(rows)  # batch
        if peeks:
            torch.rand(1)  # peek
        target = torch.rand(12, 16).to(dtype)  # draw
        with torch.autocast("cpu", amp, enabled=amp is not None):
            hidden = model(batch.to(dtype))  # model
            hidden = checkpoint(act, hidden, use_reentrant=False) if recomputes else act(hidden)  # activation
        loss = (hidden - target).square().mean()
        optimizer.zero_grad()
        (loss if scale == 1 else loss * scale).backward()  # scale
        optimizer.step()
    if not evaluates:
        return
    with torch.no_grad():
        model.train(evaluates == "in training mode")(batch.to(dtype)).argmax(1).tolist()  # evaluation


@pytest.mark.parametrize(
    ("changes", "cause", "marker", "step"),
    [
        ({"seed": 1}, "weight", "weights", 0),
        ({"data": 1}, "input", "batch", 1),
        ({"peeks": True}, "random", "draw", 0),
        ({"act": torch.sigmoid}, "op", "activation", 0),
        ({"amp": torch.bfloat16}, "dtype", "model", 0),
        ({"scale": 2.0}, "extra_op", "scale", 0),
        ({"momentum": 0.5, "both": {"evaluates": False}}, "attribute", "model", 0),
        ({"evaluates": "in training mode"}, "attribute", "evaluation", 3),
    ],
)
def test_each_kind_of_difference_is_named(diff, changes, cause, marker, step):
    answer = diff(train, **changes)
    assert (answer.verdict, answer.first.cause) == ("diverged", cause)
    assert (answer.first.b.line, answer.first.b.step) == (line(marker), step)
    assert [(change.name, change.a, change.b) for change in answer.settings] == [("seed", 0, 1)] * ("seed" in changes)
    assert ("peeks" in changes) == any(f":{line('peek')}" in detail for detail in answer.first.details)
    assert ("evaluates" in changes) == any("eval()" in detail for detail in answer.first.details)


@pytest.mark.parametrize("changes", [{"foreach": True}, {"recomputes": True}])
def test_another_way_to_compute_the_same_values_is_the_same(diff, changes):
    assert diff(train, **changes).verdict == "same"


def test_initial_weights_that_a_checkpoint_overwrites_do_not_count(diff):
    weights = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 16)).state_dict()
    answer = diff(train, both={"loads": weights}, seed=1)
    assert answer.verdict == "same"
    assert "went unused" in answer.notes[0]


def test_a_run_inside_a_constructor_counts(diff):
    class Experiment:
        def __init__(self, eps=1e-5):
            train(eps=eps)

    assert diff(Experiment, eps=0.3).first.cause == "attribute"


@pytest.mark.parametrize(
    ("precision", "rtol"),
    [({"amp": torch.bfloat16}, 0.05), ({"amp": torch.float16}, 0.01), ({"dtype": torch.float64}, 1e-4)],
)
def test_a_tolerance_passes_over_rounding_and_finds_the_jump(record, precision, rtol):
    original = record(train, detail="stats")
    assert original.diff(record(lambda: train(**precision), detail="stats"), rtol=rtol).verdict == "same"
    planted = record(lambda: train(**precision, eps=0.3), detail="stats")
    for tolerance in (rtol, 1e-9):
        first = original.diff(planted, rtol=tolerance).first
        assert (first.cause, first.a.module, first.a.step) == ("attribute", "1", 0)
        assert first.error > 8 * first.input_error


def test_a_tolerance_finds_where_a_narrow_dtype_fails(diff):
    def variance(dtype=torch.float32, offset=30):
        x = (torch.randn(32, 64) + offset).to(dtype)
        squares = (x * x).mean(1)  # squares
        print((squares - x.mean(1) ** 2).tolist())  # cancellation

    first = diff(variance, rtol=0.05, dtype=torch.bfloat16).first
    assert (first.cause, first.a.op, first.a.line) == ("amplified", "sub", line("cancellation"))
    first = diff(variance, rtol=0.05, both={"offset": 300}, dtype=torch.float16).first
    assert (first.cause, first.a.op, first.a.line) == ("dtype", "mul", line("squares"))


def test_growth_follows_the_difference_through_its_step_and_the_next(diff):
    answer = diff(train, data=1)
    assert [step.step for step in answer.growth] == [1, 2, 3]
    assert all(step.error > 0 and step.loss_a != step.loss_b for step in answer.growth[:2])
    assert (answer.path[0].a, answer.path[-1].a.op) == (answer.first.a, "mean")


@pytest.mark.parametrize("rtol", [None, 0.01])
def test_a_permutation_is_noticed_though_its_sum_is_the_same(diff, rtol):
    def program(shift=1):
        print(torch.arange(64.0).roll(shift).sum().item())  # roll

    first = diff(program, rtol=rtol, shift=9).first
    assert first.a.line == line("roll")
    assert any("another order" in detail for detail in first.details)


def test_shapes_and_operands_are_causes_too(diff):
    def program(shape=(4, 1), swaps=False):
        x, y = torch.randn(4, 4), torch.randn(4, 4)
        bias = torch.randn(4).view(shape)  # shape
        print(((y - x if swaps else x - y) + bias).tolist())  # operands

    first = diff(program, shape=(1, 4)).first
    assert (first.cause, first.a.line) == ("shape", line("shape"))
    assert first.explanation == "The shape is [4, 1] in A and [1, 4] in B."
    first = diff(program, swaps=True).first
    assert (first.cause, first.a.op, first.a.line) == ("operands", "sub", line("operands"))


def test_a_difference_that_heals_does_not_hide_a_later_one(diff):
    def program(low=-1e9, power=2):
        scores = torch.randn(6, 6).masked_fill(torch.ones(6, 6).triu(1).bool(), low)
        print(scores.softmax(-1).pow(power).tolist())  # power

    assert diff(program, low=-torch.inf).verdict == "same"
    for rtol in (None, 1e-3):
        assert diff(program, rtol=rtol, low=-torch.inf, power=3).first.a.line == line("power")


def test_a_mask_from_other_integers_is_the_same_and_a_wrong_merge_of_heads_is_named(diff):
    def program(rewritten=False, merges=True):
        lengths = torch.tensor([[2], [4]]) if rewritten else torch.tensor([[1], [3]])
        keep = torch.arange(4) < lengths if rewritten else torch.arange(4) <= lengths
        heads = (torch.randn(2, 3, 4, 4) * keep[:, None, None]) @ torch.randn(2, 3, 4, 5)
        ordered = heads.transpose(1, 2) if merges else heads
        merged = ordered.reshape(2, 4, 15)  # merge
        print(merged.tanh().tolist())

    assert diff(program, rewritten=True).verdict == "same"
    first = diff(program, rewritten=True, merges=False).first
    assert (first.a.op, first.b.line) == ("transpose", line("merge"))


def test_dropout_within_a_wide_tolerance_is_noted(diff):
    def program(training=False):
        x = torch.randn(8, 8)
        print((x + nn.Dropout(0.1).train(training)(x / 100)).tolist())

    answer = diff(program, rtol=0.05, training=True)
    assert (answer.verdict, "missing eval()" in answer.notes[-1]) == ("same", True)


def test_it_is_never_the_same_where_something_could_not_be_compared(record):
    def unread(squashes=False):
        output = nn.Linear(4, 4)(torch.ones(2, 4))
        return output.sigmoid() if squashes else output

    original = record(train, detail="stats")
    others = {
        "only A has steps 2 to 3": record(lambda: train(steps=2, evaluates=False), detail="stats"),
        "without --detail stats": record(train),
        "only A has step 0": record(train, detail="stats", steps="1:"),
        "holds no ops": record(lambda: None, detail="stats"),
    }
    killed = shutil.copytree(original.path, original.path.with_name("killed"))
    (facts,) = killed.glob("*/process.json")
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"ending": None}))
    for reason, other in (others | {"it was killed": killed}).items():
        answer = original.diff(other)
        assert (answer.verdict, answer.first) == ("unknown", None), reason
        assert any(reason in gap for gap in answer.gaps), answer.gaps
    answer = record(unread, detail="stats").diff(record(lambda: unread(True), detail="stats"))
    assert (answer.verdict, "only B runs sigmoid" in answer.summary) == ("unknown", True)


def test_less_detail_still_shows_a_large_difference_and_a_late_start_says_so(diff, record):
    answer = diff(train, detail="health", eps=0.3)
    assert (answer.verdict, answer.first.a.module) == ("diverged", "1")
    assert "minimum and maximum" in answer.gaps[0]
    a, b = (record(lambda eps=eps: train(eps=eps, scale=eps * 1e5), detail="stats") for eps in (1e-5, 2e-5))
    assert a.diff(b, steps=range(1, 3)).first.cause == "earlier"


def test_the_command_compares_runs_and_ranks(record, tmp_path):
    a, b = record(train, detail="stats").path, record(lambda: train(eps=0.3), detail="stats").path
    job = shutil.copytree(a, tmp_path / "a job")
    shutil.copytree(b / "attempt-0.rank-0", job / "attempt-0.rank-1")

    done = cli("diff", job, "--rank-a", 0, "--rank-b", 1, "--json")
    answer = strict_json(done.stdout)
    assert (done.returncode, answer["verdict"]) == (3, "diverged")
    assert [(answer["first"][run]["rank"], answer["first"][run]["line"]) for run in "ab"] == [
        (0, line("model")),
        (1, line("model")),
    ]

    done = cli("diff", a, b, "--rtol", "1e-3")
    assert done.returncode == 3
    assert "eps is 1e-05 in A and 0.3 in B." in done.stdout
    assert done.stdout.count("hidden = model(batch.to(dtype))") == 2

    assert cli("diff", a, job, "--rank", 0).returncode == 0
    done = cli("diff", a, job)
    assert (done.returncode, "only B has rank 1" in done.stdout) == (4, True)
    done = cli("diff", a)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    for options, message in (({"rtol": -1}, "rtol must be"), ({"rank_b": 7}, "has no rank 7, only ranks 0 to 1")):
        with pytest.raises(opscope.OpscopeError, match=message):
            opscope.open(a).diff(job, **options)


def test_another_learning_rate_is_named_though_the_update_shows_only_its_product_with_the_decay(diff):
    def step(rate=0.001):
        weight = torch.ones(4, requires_grad=True)
        optimizer = torch.optim.AdamW([weight], rate)
        weight.square().sum().backward()
        optimizer.step()

    assert diff(step, rate=0.002).first.details == ["The learning rate of this step is 0.001 in A and 0.002 in B."]


def test_a_weight_from_before_the_recording_is_not_passed_off_as_the_batch(diff):
    layers, batches = [nn.Linear(4, 4) for _ in range(2)], [torch.rand(2, 4) for _ in range(2)]
    models = [nn.Sequential(layer) for layer in layers]

    def infer(model=0, batch=0):
        models[model](batches[batch]).sum().item()

    assert "may be a weight" in diff(infer, model=1).first.details[0]
    assert diff(infer, batch=1).first.details == []
