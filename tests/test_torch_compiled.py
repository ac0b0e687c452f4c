"""The code of `torch.compile` stays compiled, and a fault that only it has gets its line."""

import pytest
import torch
from test_torch_guard import marked_line
from torch import nn
from torch.utils.checkpoint import checkpoint

both_modes = pytest.mark.parametrize("mode", ["trace", "guard"])


def fusing(graph, inputs):
    """Like a fused kernel, it computes in float32. It needs no C++ compiler."""
    return lambda *args: graph(*(arg.float() if arg.dtype == torch.bfloat16 else arg for arg in args))


def scaling(graph, inputs):
    return lambda *args: [result * 1.5 for result in graph(*args)]


fusing_backends = pytest.mark.parametrize("backend", [fusing, pytest.param("inductor", marks=pytest.mark.thorough)])


def halves(value, requires_grad=False):
    return torch.full((4,), value, dtype=torch.bfloat16, requires_grad=requires_grad)


def train(weights, loss_at, rate=0.0):
    updates = torch.optim.SGD(weights, lr=rate)
    for step in range(3):
        updates.zero_grad()
        loss_at(step).backward()
        updates.step()


@both_modes
@fusing_backends
def test_a_value_that_is_not_rounded_leaves_the_domain(record, mode, backend):
    def loss_of(third, gain):
        mask = torch.full((4,), -torch.inf).masked_fill(third > 0, 0).exp()
        return ((third * gain).acos().float() * mask).sum()  # born

    def program(run):
        gain = halves(3.0, requires_grad=True)
        train([gain], lambda step: run(halves(1 / 3 if step == 2 else 0.1), gain))

    why = record(lambda: program(torch.compile(loss_of, backend=backend)), mode=mode).why()
    assert why.origin, why.summary
    assert (why.origin.line, why.origin.op, why.origin.step) == (marked_line(loss_of), "acos", 2)
    assert all(words in why.mechanism for words in ("1.002", "only when compiled", "rounds to bfloat16"))


@both_modes
@fusing_backends
def test_a_gradient_that_only_the_compiled_backward_pass_spoils(record, mode, backend):
    def loss_of(base, shift, target):
        error = (base + shift) - base - target  # in bfloat16 the shift is lost
        distance = error.square().sqrt()  # born
        return distance.float().sum()

    def program(run):
        shift = halves(0.5, requires_grad=True)
        train([shift], lambda step: run(halves(256.0), shift, halves(0.5 if step == 1 else 2.0)))

    assert record(lambda: program(loss_of), mode=mode).why().verdict == "healthy"
    why = record(lambda: program(torch.compile(loss_of, backend=backend)), mode=mode).why()
    assert why.origin, why.summary
    assert (why.origin.line, why.origin.phase, why.origin.step) == (marked_line(loss_of), "backward", 1)
    assert all(words in why.mechanism for words in ("derivative of sqrt", "only when compiled"))


@both_modes
def test_a_line_that_the_probes_do_not_show_is_not_named(record, mode):
    compilations = []

    def fusing_once(graph, inputs):
        compilations.append(graph)
        return fusing(graph, inputs) if len(compilations) == 1 else graph

    def program():
        gain = halves(3.0, requires_grad=True)
        run = torch.compile(lambda third: (1 - third * gain).sqrt().float().sum(), backend=fusing_once)
        run(halves(1 / 3)).backward()

    why = record(program, mode=mode).why()
    assert (why.verdict, why.origin, len(compilations) > 1) == ("unknown", None, True)


def test_an_overflow_that_only_eager_code_has_is_no_fault(record):
    def widening(graph, inputs):
        return lambda *args: graph(*(arg.float() for arg in args))

    def program():
        run = torch.compile(lambda x: (x * x / (x * x)).float().argmax(), backend=widening)
        print(run(torch.full((2,), 300.0, dtype=torch.float16)).item())

    assert record(program).why().verdict == "healthy"


class Net(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.inner, self.norm, self.head, self.breaks = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2), breaks

    def forward(self, x):
        hidden = nn.functional.dropout(self.norm(self.inner(x)).relu_(), 0.2)
        if self.breaks and hidden.sum().item() > 0:
            hidden = checkpoint(torch.tanh, hidden, use_reentrant=False)
        scores = self.head(hidden)
        return scores.masked_fill(torch.tensor([False, True]), -torch.inf), scores[:, 0]


@pytest.mark.parametrize(
    ("backend", "breaks"),
    [("aot_eager", True), (scaling, False), pytest.param("inductor", False, marks=pytest.mark.thorough)],
)
def test_a_healthy_model_has_its_own_results_and_all_its_ops(record, tap, backend, breaks):
    def program():
        torch.compiler.reset()
        torch.manual_seed(0)
        model = Net(breaks)
        compiled = torch.compile(model, backend=backend)

        def loss_at(_):
            masked, first = compiled(torch.randn(8, 4))
            return masked.logsumexp(1).mean() + first.square().mean()

        train(model.parameters(), loss_at, rate=0.1)
        states.append([*model.state_dict().values(), torch.rand(1)])

    states = []
    program()
    recording = record(program)
    why = recording.why()
    assert (why.verdict, why.gaps, why.details) == ("healthy", [], [])
    assert all(map(torch.equal, *states))
    sites = {(row["op"], row["phase"], row["module"]) for row in recording.sql("SELECT * FROM sites").to_pylist()}
    assert {("addmm", "forward", "inner"), ("compiled", "backward")} <= sites | {site[:2] for site in sites}
    assert backend is scaling or ("mm", "backward", "inner") in sites


@pytest.mark.parametrize("backend", ["eager", "aot_eager", scaling])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_fault_that_eager_code_has_too_is_not_put_down_to_the_compiler(record, backend, is_checkpointed):
    def loss_of(weight, scale):
        return (weight * scale).sqrt().sum()  # born

    def program():
        weight, run = torch.ones(4, requires_grad=True), torch.compile(loss_of, backend=backend)
        call = (lambda *args: checkpoint(run, *args, use_reentrant=False)) if is_checkpointed else run
        train([weight], lambda step: call(weight, torch.tensor(float(step != 1))))

    why = record(program).why()
    assert why.origin, why.summary
    assert (why.origin.line, why.origin.phase, why.origin.step) == (marked_line(loss_of), "backward", 1)
    assert "compiled" not in why.mechanism


def test_a_batch_that_compiled_code_tests_and_skips_is_no_fault(record):
    def program():
        model = nn.Linear(2, 1)
        updates = torch.optim.SGD(model.parameters(), lr=0.1)

        @torch.compile(backend="aot_eager")
        def step(x):
            loss = model(x.log()).sum()
            if torch.isfinite(loss):
                loss.backward()
                updates.step()
            updates.zero_grad()

        for value in (1.0, -1.0, 2.0):
            step(torch.full((2,), value))

    why = record(program).why()
    assert (why.verdict, why.gaps) == ("healthy", [])


def test_a_compiled_update_that_overflows_is_named_and_undone(record):
    weight = nn.Parameter(torch.ones(2))

    @torch.compile(backend="aot_eager")
    def update(rate):
        with torch.no_grad():
            weight.sub_(weight.grad / rate)  # born

    def program():
        for rate in (1.0, 0.0, 1.0):
            weight.sum().backward()
            update(torch.tensor(rate))

    origin = record(program).why().origin
    assert (origin.line, origin.step, weight.tolist()) == (marked_line(update), 1, [0, 0])


def test_an_effect_is_not_repeated(record):
    calls = []

    @torch.compiler.allow_in_graph
    def counted(x):
        calls.append(x)
        return x.log()

    def program():
        run = torch.compile(lambda x: counted(x).sum(), backend=scaling)
        run(torch.ones(2, requires_grad=True))
        calls.clear()
        run(torch.zeros(2, requires_grad=True)).backward()

    why = record(program).why()
    assert (len(calls), why.verdict, "TORCHDYNAMO_DISABLE" in why.summary) == (1, "unknown", True)


@pytest.mark.parametrize(("backend", "verdict"), [(scaling, "diverged"), ("aot_eager", "same")])
def test_diff_names_the_compiled_region_at_which_runs_part(record, backend, verdict):
    def total(model, x):
        return model(x).sum()  # born

    def recorded(run):
        def program():
            model = nn.Sequential(nn.Linear(4, 4), nn.GELU())
            train(model.parameters(), lambda _: run(model, torch.ones(2, 4)), rate=0.1)

        return record(program, detail="stats")

    diff = recorded(total).diff(recorded(torch.compile(total, backend=backend)))
    assert diff.verdict == verdict, diff
    if diff.first:
        assert (diff.first.cause, diff.first.a, diff.first.b.line) == ("compiled", None, marked_line(total))


def test_a_choice_among_nans_that_the_compiled_code_has_too_is_harm(record):
    def best(x):
        return x.log().argmax()  # born

    run = torch.compile(best, backend="aot_eager")
    why = record(lambda: run(-torch.ones(2, dtype=torch.float16))).why()
    assert (why.harm.kind, why.origin.line, "compiled" in why.mechanism) == ("choice", marked_line(best), False)
