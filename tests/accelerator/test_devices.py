"""What differs on an accelerator, one thing at a time, on the simulated device."""

import textwrap

import pytest
from harness import line_of

import opscope

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough
IN_GUARD_FIRST = pytest.mark.parametrize("mode", ["guard", pytest.param("trace", marks=thorough)])
IN_TRACE_FIRST = pytest.mark.parametrize("mode", ["trace", pytest.param("guard", marks=thorough)])
START = """
import torch, simdevice
from torch import nn
simdevice.as_default()
torch.manual_seed(0)
"""


@pytest.fixture
def ask(run):
    """Runs a program on the device, and gives the run and its answer. A fault must be at the line marked `# here`."""

    def run_and_ask(source, mode, *options, verdict="fault"):
        done = run(START + textwrap.dedent(source), "--mode", mode, *options, framework="simdevice")
        answer = opscope.open(done.recording).why()
        assert (answer.verdict, "Traceback" in done.stderr) == (verdict, False), done.stderr
        assert verdict != "fault" or answer.origin.line == line_of(done.script, "# here"), done.stderr
        return done, answer

    return run_and_ask


@IN_GUARD_FIRST
def test_a_back_end_whose_module_offers_next_to_nothing_is_recorded(mode, ask):
    """`torch.mps` has no `is_initialized`, for one. Its autocast is followed all the same."""
    source = """
        for name in ("is_initialized", "get_rng_state", "set_rng_state", "synchronize", "current_stream"):
            delattr(simdevice, name)
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for scale in (1, 1e5):
            with torch.autocast("sim", torch.float16):
                result = model(torch.rand(8, 4) * 0 + scale)  # here
            result.float().sum().backward()
            optimizer.step()
    """
    assert ask(source, mode)[1].origin.step == 1


@IN_TRACE_FIRST
def test_a_fused_norm_is_one_op_on_one_tensor(mode, ask):
    source = """
        weight = torch.ones(4, requires_grad=True)
        values = torch.tensor([[1.0, 2, 3, 4], [1, -2, 3, 4]]).log()  # here
        torch._fused_rms_norm(values, [4], weight, None)[0].sum().backward()
    """
    _, answer = ask(source, mode)
    assert (answer.gaps, "fused_rms_norm" in [site.op for site in answer.path]) == ([], True)


@IN_TRACE_FIRST
def test_the_ctc_loss_of_cudnn_is_explained(mode, ask):
    source = """
        scores = torch.randn(2, 1, 5, requires_grad=True)
        targets = torch.tensor([1, 2, 3], dtype=torch.int32, device="cpu")
        losses, _ = torch._cudnn_ctc_loss(scores.log_softmax(2), targets, [2], [3], 0, True, False)  # here
        losses.sum().backward()
    """
    assert ask(source, mode)[1].mechanism_id == "no_alignment"


@IN_GUARD_FIRST
def test_statistics_that_are_gathered_from_the_ranks_are_seen_and_put_back(mode, ask):
    source = """
        class Gathering(nn.BatchNorm1d):
            def forward(self, x):
                own = x.mean(0, True), x.var(0, keepdim=True).rsqrt(), self.running_mean, self.running_var
                torch.batch_norm_gather_stats_with_counts(x, *own, 0.1, 1e-5, torch.full([1], 8.0))
                return self.running_mean * 2

        model = Gathering(4)
        try:
            for shift in (1, 1, -1):
                before = model.running_mean.tolist()
                model((torch.rand(8, 4) + shift).log())  # here
        finally:
            print(model.running_mean.tolist() == before)
    """
    done, answer = ask(source, mode)
    assert "running_mean" in answer.summary
    assert any("put back" in detail for detail in answer.details) and "nan" not in done.stdout


def test_a_replay_draws_the_dropout_of_cudnn_again_and_leaves_its_state_alone(ask):
    source = """
        state, model = torch.zeros(8, dtype=torch.uint8), nn.Linear(64, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            options = 2, 64, 0, 2, False, 0.5, True, False, [], state
            dropped = torch._cudnn_rnn(torch.ones(3, 2, 64), [], 4, None, torch.zeros(2, 2, 64), None, *options)[0]
            features = (dropped + (step != 1)).log()  # here
            model(features).sum().backward()
            optimizer.step()
        print(state.view(torch.int64).item())
    """
    assert ask(source, "guard", "--keep-going")[0].stdout == "3\n"


@IN_TRACE_FIRST
def test_to_record_a_stream_is_not_to_read_the_tensor(mode, ask):
    source = """
        simdevice.fill_fresh_memory(255)
        model = nn.Linear(4, 1)
        model(torch.ones(4)).sum().backward()
        arriving, before = torch.empty(1000), simdevice.counts().launches
        arriving.record_stream(simdevice.Stream())
        print(simdevice.counts().launches - before, arriving._version)
    """
    assert ask(source, mode, verdict="healthy")[0].stdout == "0 0\n"


@IN_GUARD_FIRST
@pytest.mark.parametrize(
    "use",
    [
        "nn.BCELoss()(torch.rand(4), bad)",
        pytest.param("nn.functional.binary_cross_entropy(bad.exp() / 0, torch.rand(4))", marks=thorough),
        pytest.param("torch.multinomial(bad, 1)", marks=thorough),
        pytest.param("torch.poisson(bad)", marks=thorough),
    ],
)
def test_the_stop_comes_before_an_assertion_on_the_device_so_the_model_can_be_saved(use, mode, ask):
    source = f"""
        model = nn.Linear(4, 4)
        try:
            bad = (model(torch.ones(4)).sigmoid() - 1).log()  # here
            {use}
        finally:
            print(model.weight.isfinite().all().item())
    """
    assert ask(source, mode)[0].stdout == "True\n"


@IN_GUARD_FIRST
def test_an_assertion_that_no_nan_caused_stays_the_programs_own_error(mode, run):
    source = START + "nn.functional.cross_entropy(nn.Linear(4, 4)(torch.ones(1, 4)), torch.tensor([7]))"
    done = run(source, "--mode", mode, framework="simdevice", env={"OPSCOPE_DEBUG": ""})
    assert (done.status, opscope.open(done.recording).why().verdict) == (1, "unknown")
    assert "RuntimeError: sim error: device-side assert triggered" in done.stderr


@IN_TRACE_FIRST
def test_the_graph_of_any_back_end_is_captured_undisturbed_and_is_a_gap(mode, ask):
    source = """
        model, graph = nn.Linear(4, 1), simdevice.SimGraph()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        graph.capture_begin()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        graph.capture_end()
    """
    assert "CUDA graph" in " ".join(ask(source, mode, verdict="unknown")[1].gaps)


def test_a_graph_that_is_captured_within_a_backward_pass_is_no_gap_in_guard_mode(ask):
    """As `torch.compile` captures one, on the device's thread."""
    source = """
        graph, loss = simdevice.SimGraph(), nn.Linear(4, 1)(torch.ones(4)).sum()
        loss.grad_fn.register_prehook(lambda _: graph.capture_begin() or graph.capture_end())
        loss.backward()
    """
    ask(source, "guard", verdict="healthy")


@IN_TRACE_FIRST
def test_a_kernel_that_only_passes_a_nan_on_is_not_blamed(mode, ask):
    source = """
        import ctypes
        given = (nn.Linear(4, 4)(torch.ones(4)).sigmoid() - 1).log()
        result = torch.empty_like(given)
        ctypes.memmove(result.data_ptr(), given.data_ptr(), given.nbytes)
        (result * torch.ones(4, requires_grad=True)).sum().backward()
    """
    assert "no op" in ask(source, mode, verdict="unknown")[1].summary


@IN_TRACE_FIRST
def test_a_stop_on_the_thread_of_the_device_ends_the_program_once(mode, ask):
    source = """
        model = nn.Linear(4, 4)

        def update(weight):
            weight.data -= weight.grad
            weight.sum().item()

        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(update)
        try:
            for step in range(4):
                (model(torch.ones(4)).abs() * (step != 2)).sqrt().sum().backward()  # here
        finally:
            print(step, all(weight.isfinite().all() for weight in model.parameters()))
    """
    done, _ = ask(source, mode)
    assert (done.status, done.stdout) == (3, "2 True\n")
