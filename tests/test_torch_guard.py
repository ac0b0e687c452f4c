"""Guard mode in PyTorch: the answer of trace mode, from a replay that the program cannot notice."""

import copy
import ctypes
import gc
import inspect
import itertools
import math
import struct
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import line_of, run_preloaded, write_script
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import opscope


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    (offset,) = [at for at, line in enumerate(lines) if line.rstrip().endswith("# born")]
    return first + offset


def gist(why):
    origin = why.origin and (why.origin.line, why.origin.step, why.origin.phase, why.origin.module, why.origin.op)
    return why.verdict, origin, why.mechanism, why.harm and why.harm.text


def train(model, loss_of, *, steps=5, optimizer=torch.optim.Adam, accumulate=1, **settings):
    updates = optimizer(model.parameters(), **{"lr": 0.01} | settings)
    for step in range(steps):
        loss_of(torch.randn(6, 4), step).backward()
        if step % accumulate == accumulate - 1:
            updates.step()
            updates.zero_grad()


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Linear(8, 4))


def dropout_decides():
    model = mlp()

    def loss_of(x, step):
        kept = F.dropout(model(x).exp(), 0.02 * step)
        return kept.log().mean()  # born

    train(model, loss_of, steps=30)


def own_generator():
    model, generator = mlp(), torch.Generator().manual_seed(3)

    def loss_of(x, step):
        return (model(x) / torch.randint(0, 40, (4,), generator=generator)).sum()  # born

    train(model, loss_of, steps=200)


def accumulated():
    model = mlp()

    def loss_of(x, step):
        return (model(x).abs() * (step != 5)).sqrt().sum()  # born

    train(model, loss_of, steps=9, accumulate=4)


def within_a_layer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.LayerNorm(4, eps=0.0)))
    nn.init.zeros_(model[1][1].weight), nn.init.zeros_(model[1][1].bias)
    train(model, lambda x, step: model(x).sum())  # born


def staging_buffer():
    model, staging = mlp(), torch.zeros(6, 4)

    def loss_of(x, step):
        staging.copy_(x.abs() - int(step == 3))
        loss = (model(x) * staging.log()).mean()  # born
        staging.fill_(1)
        return loss

    train(model, loss_of)


def left_from_an_earlier_step():
    model, history = mlp(), []

    def loss_of(x, step):
        history.append(x.sum() / (step - 1))  # born
        return model(x).sum() * history[max(step - 2, 0)]

    train(model, loss_of)


def checkpointed(use_reentrant):
    first, second = nn.Linear(4, 4), mlp()

    def block(x, keep):
        return (second(x).abs() * keep).sqrt()  # born

    train(
        nn.ModuleList([first, second]),
        lambda x, n: checkpoint(block, first(x), n != 2, use_reentrant=use_reentrant).sum(),
    )


def gradient_hook():
    model = mlp()

    def loss_of(x, step):
        y = model(x)
        y.register_hook(lambda gradient: gradient / (step - 2))  # born
        return y.sum()

    train(model, loss_of)


def gradient_penalty():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def loss_of(x, step):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum() * (step != 3), x, create_graph=True)
        return slope.square().sum().sqrt()  # born

    train(model, loss_of)


def functional_gradient():
    weights = torch.ones(3)

    def loss(weights, x):
        return (weights * x).abs().sqrt().sum()  # born

    for step in range(4):
        weights = weights - 0.1 * torch.func.grad(loss)(weights, torch.tensor([1.0, 2.0 - step, 3.0]))
    print(weights)


def update_without_epsilon():
    model = nn.Embedding(9, 4)
    updates = torch.optim.Adam(model.parameters(), eps=0.0)
    model(torch.tensor([1, 2])).sum().backward()
    updates.step()  # born


def huge_gradient():
    model = nn.Linear(4, 4)
    updates = torch.optim.Adam(model.parameters())
    for scale in (1.0, 1.0, 1e25):
        (model(torch.ones(4)) * scale).sum().backward()
        updates.step()  # born


def closure():
    model = nn.Linear(4, 1)
    updates = torch.optim.AdamW(model.parameters())
    for step in range(4):

        def evaluate(step=step):
            loss = (model(torch.ones(4)).abs() * (step != 2)).log()  # born
            loss.backward()
            return loss

        updates.step(evaluate)


def sampling():
    model = mlp().eval()
    with torch.inference_mode():
        for step in range(4):
            logits = model(torch.randn(1, 4)) / (2 - step)  # born
            torch.multinomial(logits.softmax(-1), 1)


def generator_updated_after_its_critic():
    generator, critic = mlp(), mlp()
    first, second = torch.optim.Adam(critic.parameters()), torch.optim.Adam(generator.parameters())
    for step in range(4):
        fake = (generator(torch.randn(6, 4)).abs() * (step != 2)).sqrt()  # born
        for updates, batch in ((first, fake.detach()), (second, fake)):
            updates.zero_grad()
            critic(batch).mean().backward()
            updates.step()


def losses_summed_with_their_graph():
    model, total = mlp(), torch.zeros(())

    def loss_of(x, step):
        loss = (model(x).abs() * (step != 2)).log().mean()  # born
        total.add_(loss)
        return loss

    train(model, loss_of)


def loop_left_on_a_test():
    model = mlp()
    for step in range(4):
        loss = (model(torch.randn(6, 4)).abs() * (step != 2)).log().mean()  # born
        if not loss.isfinite():
            break
        loss.backward()


def average_assigned_to_a_copy():
    model = nn.Linear(4, 4)
    average = copy.deepcopy(model)
    for step in range(4):
        model(torch.randn(6, 4)).sum().backward()
        average.weight.data = average.weight.data + model.weight.data / (2 - step)  # born


def scaler_with_two_optimizers():
    first, second, scaler = mlp(), mlp(), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizers = [torch.optim.SGD(model.parameters()) for model in (second, first)]
    for _ in range(5):
        scaler.scale(second((first(torch.randn(6, 4)) * 0).sqrt()).mean()).backward()  # born
        for updates in optimizers:
            scaler.step(updates)
            updates.zero_grad()
        scaler.update()


def statistic_hung_on_a_layer():
    model = mlp()
    model.variance = torch.ones(4)

    def loss_of(x, step):
        loss = model(x / model.variance).sum()
        model.variance = torch.full((4,), 1.5 - step).sqrt()  # born
        return loss

    train(model, loss_of)


def second_derivative_by_a_transform():
    def length(x):
        return torch.linalg.vector_norm(x).square()  # born

    print(torch.func.jacrev(torch.func.grad(length))(torch.zeros(2)))


def mask_made_some_steps_before_its_harm():
    model = mlp().eval()
    with torch.no_grad():
        for step in range(12):
            values = model(torch.randn(6, 4))
            if step % 4 == 0:
                scores = values.masked_fill(torch.arange(4) <= step // 2 - 1, -math.inf)
            elif step % 4 == 3:
                print((scores.softmax(-1) * values).sum().item())  # born


def beyond_a_higher_order_op():
    model = nn.Linear(4, 4)

    def loss_of(x, step):
        with torch.no_grad():
            attended = flex_attention(*[x.repeat(1, 1, 1, 4)] * 3).mean()
        return (model(x) * (attended.abs() * (step != 2)).log()).mean()  # born

    train(model, loss_of)


FAULTS = [dropout_decides, own_generator, accumulated, within_a_layer, staging_buffer, left_from_an_earlier_step]
FAULTS += [
    gradient_hook,
    gradient_penalty,
    functional_gradient,
    update_without_epsilon,
    huge_gradient,
    closure,
    sampling,
    generator_updated_after_its_critic,
    losses_summed_with_their_graph,
    loop_left_on_a_test,
    average_assigned_to_a_copy,
    scaler_with_two_optimizers,
    statistic_hung_on_a_layer,
    second_derivative_by_a_transform,
    mask_made_some_steps_before_its_harm,
    beyond_a_higher_order_op,
]


@pytest.mark.parametrize(
    ("program", "arguments"), [(fault, ()) for fault in FAULTS] + [(checkpointed, (True,)), (checkpointed, (False,))]
)
def test_the_answer_is_that_of_trace_mode(record, program, arguments):
    guarded, traced = (record(lambda: program(*arguments), mode=mode).why() for mode in ("guard", "trace"))
    assert guarded.verdict == "fault", guarded.summary
    assert guarded.origin.line == marked_line(program)
    assert gist(guarded) == gist(traced)


@pytest.mark.parametrize("interruption", ["a model's call", "a checkpoint", "another thread's update"])
def test_a_check_does_not_cut_a_custom_function_in_two(record, tmp_path, interruption):
    def program():
        model, table = nn.Linear(4, 4), torch.zeros(4)
        if interruption != "a model's call":
            model(table)  # which ends the setting up

        class Fill(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                for row in range(4):
                    if interruption == "a model's call":
                        model(x)
                    elif interruption == "a checkpoint":
                        torch.save(x * math.inf, tmp_path / "checkpoint")
                    else:
                        (thread := threading.Thread(target=torch.optim.SGD(model.parameters()).step)).start()
                        thread.join()
                    table[row] = 2
                return x * 1

        with torch.no_grad():
            Fill.apply(torch.ones(4))
        updates, roots = torch.optim.SGD(model.parameters()), (table - 1).sqrt()
        (model(roots).sum() + torch.zeros(()).log()).backward()  # born
        updates.step()

    assert record(program, mode="guard").why().origin.line == marked_line(program)


def test_ops_of_another_thread_may_come_between_the_start_and_the_end_of_an_entry(record):
    def program():
        class Slow(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                result = x * 0
                (thread := threading.Thread(target=lambda: torch.ones(2) + 1)).start()
                thread.join()
                return result

            @staticmethod
            def backward(context, gradient):
                return gradient

        model = mlp()
        train(model, lambda x, step: Slow.apply(model(x)).log().sum())  # born

    assert record(program, mode="guard").why().origin.line == marked_line(program)


def unseen_ones():
    """A replay takes them for zeros."""
    tensor = torch.zeros(4)
    tensor.numpy()[:] = 1
    return tensor


@pytest.mark.parametrize("keep_going", [False, True])
@pytest.mark.parametrize("evidence", ["a live tensor", "an older storage", "a tested value", "a choice", "a loss"])
def test_a_replay_that_differs_from_its_step_gives_no_line(record, evidence, keep_going):
    model, kept, total = nn.Linear(4, 4), [], torch.zeros(4)

    def loss_of(x, step):
        if step != 2:
            return model(x).sum()
        ones = unseen_ones()
        if evidence == "a live tensor":
            kept.append(ones * 2)
        elif evidence == "an older storage":
            total.add_(ones)
        elif evidence == "a tested value":
            ones.sum().isnan()
        elif evidence == "a choice":
            ones.argmax()
        else:
            (model.bias.exp() * ones).sum().backward()
        innocent = (ones - 0.5).sqrt()
        return (model(x) * innocent).sum() * torch.tensor(-1.0).log()

    why = record(lambda: train(model, loss_of), mode="guard", keep_going=keep_going).why()
    assert (why.verdict, why.origin) == ("unknown", None)
    assert "the replay gave other values than the step did" in why.summary
    assert why.remedy == 'To trace it: opscope.record(steps="2:3")'


def test_what_a_differing_replay_learnt_gives_no_line_later(record):
    model, kept = nn.Linear(4, 4), []

    def loss_of(x, step):
        if step == 1:
            ones = unseen_ones()
            kept.extend([ones, (ones - 0.5).sqrt() * torch.tensor(-1.0).log()])
        return (model(x) * (kept[1] if step == 3 else 1)).sum()

    why = record(lambda: train(model, loss_of), mode="guard").why()
    assert (why.verdict, why.origin) == ("unknown", None)
    assert "the replay gave other values than the step did" in why.summary
    assert why.remedy == 'To trace it: opscope.record(steps="1:4")'


@pytest.mark.parametrize("difference", ["rounding", "random numbers"])
def test_a_compiled_kernel_may_differ_as_compiled_kernels_do(record, difference):
    def backend(graph, inputs):
        def run(*args):
            torch.rand(1)
            return [result * 1.02 for result in graph(*args)]

        return run

    def program():
        model, rate = nn.Linear(4, 4), 0.5 if difference == "random numbers" else 0.0
        compiled = torch.compile(lambda x: F.dropout(model(x), rate), backend=backend)

        def loss_of(x, step):
            kept[:] = [compiled(x)]
            return (kept[0].abs().sum() * (step != 2)).log()  # born

        train(model, loss_of)

    kept = []
    assert record(program, mode="guard").why().origin.line == marked_line(program)


WRITES = {
    "foreach": lambda weight, change: torch._foreach_sub_([weight], [change]),
    "foreach op": lambda weight, change: torch.ops.aten._foreach_sub_.List([weight], [change]),
    "foreach on a view": lambda weight, change: torch._foreach_sub_([weight[:2]], [change[:2]]),
    "data": lambda weight, change: weight.data.sub_(change),
}


@pytest.mark.parametrize("write", WRITES)
def test_any_write_of_a_compiled_graph_is_checked_and_undone(record, write):
    model, update = nn.Linear(4, 4, bias=False), torch.compile(WRITES[write], backend="eager", fullgraph=True)

    def program():
        for step in range(3):
            model.zero_grad()
            (model(torch.ones(4)).abs() * (step != 1)).sqrt().sum().backward()  # born
            update(model.weight.data, model.weight.grad)

    origin = record(program, mode="guard").why().origin
    assert (origin.line, origin.step) == (marked_line(program), 1)
    assert model.weight.isfinite().all()


STAGES = {
    "tanh": torch.tanh,
    "layer": None,
    "dropout": lambda x: F.dropout(x, 0.2),
    "view": lambda x: x.t().contiguous().t(),
    "in place": lambda x: x.clone()[:, :].mul_(0.5),
    "slice write": lambda x: torch.cat([x[:1] * 0 + 1, x[1:]]),
    "mask": lambda x: x.masked_fill(torch.eye(6, 4, dtype=torch.bool), -math.inf).softmax(-1),
    "log": lambda x: x.relu().log(),
    "sqrt": lambda x: x.relu().sqrt(),
    "guarded": lambda x: torch.where(x > 0, x.sqrt(), x),
    "half": lambda x: (x * 3e4).half().float() / 3e4,
}


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(sorted(STAGES)), min_size=1, max_size=4), st.integers(0, 2), st.integers(1, 2))
def test_any_program_gets_the_answer_of_trace_mode(record, stages, begins, accumulate):
    def program():
        first, middle = nn.Linear(4, 4), mlp()

        def loss_of(x, step):
            x = first(x)
            for name in stages if step >= begins else ():
                x = (STAGES[name] or middle)(x)
            return x.square().mean()

        train(nn.ModuleList([first, middle]), loss_of, steps=4, accumulate=accumulate)

    assert gist(record(program, mode="guard").why()) == gist(record(program).why())


class Noisy(nn.Module):
    """Has every kind of side effect."""

    def __init__(self, log):
        super().__init__()
        self.layers, self.calls, self.log = mlp(), 0, log
        self.register_buffer("seen", torch.zeros(4))
        self.layers[0].register_forward_hook(lambda *_: log.append("hook"))

    def forward(self, x):
        log = self.log

        class Logged(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                log.append("function")
                return x * 2

            @staticmethod
            def backward(context, gradient):
                log.append("backward")
                return gradient * 2

        self.calls += 1
        self.seen += x.mean(0)
        print("forward", self.calls)
        return checkpoint(self.layers, Logged.apply(x.requires_grad_()), use_reentrant=True)


def test_a_replay_leaves_no_trace_in_the_program(record, capsys):
    def program():
        log = []
        model = Noisy(log)
        updates = torch.optim.AdamW(model.parameters())
        for step in range(5):
            loss = (model(torch.randn(6, 4)) / (step - 2)).sum()
            updates.zero_grad()
            loss.backward()
            if loss.isfinite():
                updates.step()
        gradients = [parameter.grad for parameter in model.parameters()]
        outcomes.append(
            (log, [*model.state_dict().values(), *gradients, torch.get_rng_state()], capsys.readouterr().out)
        )

    outcomes = []
    torch.manual_seed(0)
    program()
    recording = record(program, mode="guard")
    assert (recording.why().verdict, {tensor.step for tensor in recording.tensors()}) == ("healthy", {2})
    (plain_log, plain_state, plain_output), (log, state, output) = outcomes
    assert (log, output) == (plain_log, plain_output)
    assert all(itertools.starmap(torch.equal, zip(state, plain_state, strict=True)))


VIEWS = {
    "reshaped": lambda x: x.reshape(2, -1).t().reshape(4, 6),
    "sliced": lambda x: x.permute(1, 0)[1:, ::2].unsqueeze(0).expand(2, -1, -1),
    "written through": lambda x: x[2].mul_(3).expand(6, 4) + x,
    "of a state": lambda x: x[0] * x.new_ones(9).resize_(12).fill_(2)[4:8],
    "conjugate": lambda x: torch.complex(x, x).conj().t()[1:].imag,
}


@pytest.mark.parametrize("gradients_off", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", VIEWS)
def test_a_replay_can_do_without_the_views_of_a_model_that_only_predicts(record, view, gradients_off, tap):
    class Predictor(nn.Linear):
        def forward(self, x, shift):
            seen = VIEWS[view](super().forward(x).tanh() * 1)
            for _ in range(40):  # so that what it is a view of is long gone
                x = x + 1
            return (seen + shift).log()[..., -1]  # born

    def program():
        model = Predictor(4, 4)
        with gradients_off():
            for shift in (9, 9, -9):
                model(torch.randn(6, 4), shift).argmax()

    why = record(program, mode="guard").why()

    assert (why.origin.line, gist(why)) == (marked_line(Predictor), gist(record(program).why()))


def test_a_modules_hook_that_changes_gradients_is_replayed(record, tap):
    def program():
        model = mlp()
        model[-1].register_full_backward_hook(lambda _, given, __: (given[0] / given[0].norm(),))  # born
        train(model, lambda x, step: model(x).sum() * (step != 2))

    why = record(program, mode="guard").why()

    assert (why.origin.line, gist(why)) == (marked_line(program), gist(record(program).why()))


def test_weights_can_be_swapped_while_a_graph_of_theirs_is_alive(record, tap):
    def program():
        model = nn.Linear(4, 4)
        for _ in range(3):
            (loss := model(torch.ones(4)).sum()).backward()
            for _ in range(2):
                torch.utils.swap_tensors(model.weight, nn.Parameter(model.weight.detach().clone()))
        return loss

    assert record(program, mode="guard").why().verdict == "healthy"


def test_a_healthy_run_records_its_losses_and_no_op(record):
    model = mlp()
    recording = record(lambda: train(model, lambda x, step: model(x).sum() * 0 + step, steps=3), mode="guard")
    assert recording.why().summary == "Healthy: no NaN or Inf did harm in 3 steps (guard mode)."
    assert recording.run_info().ops == 0
    assert recording.sql("SELECT loss FROM steps ORDER BY step")["loss"].to_pylist() == [0, 1, 2]


def test_a_watch_in_a_healthy_run_says_why_it_kept_nothing(record, capsys):
    model = mlp()
    record(lambda: train(model, lambda x, step: model(x).sum(), steps=1), mode="guard", watch="0/addmm")
    assert "applies only to the steps that are replayed" in capsys.readouterr().err


def test_a_run_that_diverges_shows_the_growth_of_its_loss(record):
    model = nn.Linear(4, 4)
    settings = {"steps": 40, "optimizer": torch.optim.SGD, "lr": 3.0}
    why = record(lambda: train(model, lambda x, step: model(x).square().sum(), **settings), mode="guard").why()
    assert why.mechanism.startswith("growth over steps: the loss rose")


def test_a_value_older_than_the_replay_is_not_called_data(record):
    def program():
        model, target = mlp(), torch.ones(4) - 1
        train(model, lambda x, step: (model(x) * target.log()).sum() if step else model(x).sum())

    assert not [text for text in record(program, mode="guard").why().details if "data" in text]


def test_a_replay_is_not_compared_with_a_whole_run(record):
    answer = record(accumulated).diff(record(accumulated, mode="guard"))
    assert answer.verdict == "unknown"
    assert "B was recorded in guard mode" in answer.summary


def test_repeats_are_numbered_as_in_trace_mode(record):
    def program():
        model = mlp().eval()
        updates = torch.optim.SGD(model.parameters())
        with torch.no_grad():
            for batch in range(3):
                (model(torch.ones(1, 4)).abs() * (batch - 2) / (batch - 2)).argmax()
        updates.step()

    assert record(program, mode="guard").why().origin.name == record(program).why().origin.name


def test_a_step_waits_for_the_device_once(record, monkeypatch):
    from opscope.capture.torch import private

    monkeypatch.setenv("OPSCOPE_TAP", "python")  # the native one reads the CPU's memory where it lies
    fetches, fetch = [], private.fetch
    monkeypatch.setattr(private, "fetch", lambda tensor: fetches.append(tensor.numel()) or fetch(tensor))
    model = nn.TransformerEncoderLayer(4, 2, 8)
    record(lambda: train(model, lambda x, step: model(x).sum(), steps=10), mode="guard")
    norms = fetches.count(1)  # which only the CPU gives at once
    assert norms <= 10 <= len(fetches) - norms <= 13  # and at the start and the end


def test_a_mask_that_outlives_each_step_is_replayed_once(record):
    model, kept = mlp(), []

    def loss_of(x, step):
        kept[:] = [model(x).masked_fill(torch.eye(6, 4, dtype=torch.bool), -math.inf)]
        return kept[0].softmax(-1).square().sum()

    recording = record(lambda: train(model, loss_of, steps=6), mode="guard")
    assert recording.why().verdict == "healthy"
    assert recording.sql("SELECT DISTINCT step FROM events")["step"].to_pylist() == [0]


@pytest.mark.parametrize("temporaries", [0, 200], ids=["plain", "storage ids are reused"])
def test_the_tape_keeps_neither_activations_nor_old_batches(record, temporaries):
    model, references = mlp(), []

    def loss_of(x, step):
        batch = torch.from_numpy(x.numpy().copy())
        for _ in range(temporaries):
            batch.abs()
        hidden = model(batch).tanh() + 1
        references.extend(weakref.ref(tensor.untyped_storage()) for tensor in (batch, hidden))
        alive.append(sum(reference() is not None for reference in references))
        return hidden.sum()

    alive = []
    gc.disable()
    try:
        record(lambda: train(model, loss_of, steps=6), mode="guard")
    finally:
        gc.enable()
    assert alive == [2] * 6


def test_a_kernel_that_pytorch_does_not_see_is_replayed_from_its_result_while_that_is_finite(record):
    def why_with(written, factor):
        model = mlp()

        def loss_of(x, step):
            weights = torch.empty(4)
            # As a Triton kernel would. Replayed as zeros, the division would be blamed.
            ctypes.memmove(weights.data_ptr(), struct.pack("4f", *[written if step == 2 else 1] * 4), 16)
            return (model(x) / weights).sum() * (factor if step == 2 else 1)

        return record(lambda: train(model, loss_of), mode="guard").why()

    assert why_with(1, math.inf).origin.op == "mul"
    why = why_with(math.nan, 1)
    assert why.verdict == "unknown"
    assert "no op had written" in why.summary
    assert why.remedy == 'To trace it: opscope.record(steps="2:3")'


@pytest.mark.filterwarnings("ignore:Error detected")
def test_what_anomaly_mode_raises_on_is_explained(tmp_path, answer_unasked):
    def program():
        model = mlp()
        with torch.autograd.set_detect_anomaly(True):
            train(model, lambda x, step: (model(x).abs() * (step != 2)).sqrt().mean())  # born

    with pytest.raises(RuntimeError, match="returned nan"), opscope.record(tmp_path, mode="guard"):
        program()
    origin = opscope.open(tmp_path).why().origin
    assert (origin.line, origin.step, torch.is_anomaly_enabled()) == (marked_line(program), 2, False)


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_a_factorisation_that_refuses_a_nan_under_autograd_is_explained(tmp_path, answer_unasked, mode):
    def program():
        scale = torch.tensor(-1.0, requires_grad=True)
        torch.linalg.cholesky(torch.eye(3) * scale.sqrt())  # born

    with pytest.raises(torch.linalg.LinAlgError), opscope.record(tmp_path, mode=mode):
        program()
    origin = opscope.open(tmp_path).why().origin
    assert (origin.line, origin.op) == (marked_line(program), "sqrt")


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize("skips", [True, False])
def test_a_nan_that_the_program_tests_for_and_outlives_did_not_end_it(record, mode, skips):
    def program():
        model = mlp()
        for step in range(5):
            loss = model(torch.randn(6, 4)).mean()
            if not (loss * torch.zeros(step % 2 if skips else 4 - step).mean()).isnan() or not skips:
                loss.backward()

    assert record(program, mode=mode).why().verdict == "healthy"


@pytest.mark.parametrize("temporaries", [0, 2000], ids=["plain", "storage ids are reused"])
def test_a_gradient_through_a_graph_that_was_not_kept_gives_no_line(record, temporaries):
    def program():
        first, second = mlp(), mlp()
        updates = torch.optim.Adam([*first.parameters(), *second.parameters()])
        early = (first(torch.randn(6, 4)) * 0).sqrt().sum()
        for loss in (second(torch.randn(6, 4)).sum(), early):
            [torch.ones(1) for _ in range(temporaries)]
            loss.backward()
            updates.step()

    why = record(program, mode="guard").why()
    assert (why.verdict, why.origin) == ("unknown", None)
    assert why.summary.startswith("NaN reached the gradient") and "had not kept" in why.summary


def test_a_loss_that_is_logged_after_its_update_is_not_taken_for_a_lost_graph(record):
    model, shared, losses = mlp(), torch.ones(4).numpy(), [torch.zeros(())]

    def loss_of(x, step):
        losses[-1].item()
        (view := torch.from_numpy(shared)).sum()
        shared[:] = step != 2
        losses.append((model(x) + view.log()).sum())
        shared[:] = 1
        return losses[-1]

    assert "a write from outside PyTorch" in record(lambda: train(model, loss_of), mode="guard").why().summary


COMPILED = """
    import torch
    from torch import nn

    def backend(graph, inputs):
        def run(*args):
            runs.append(1)
            loss, *rest = graph(*args)
            return loss * (float("nan") if SPOILS and len(runs) == 3 else 1), *rest
        return run

    class Base(nn.Module):
        def forward(self, x):
            return x

    class Model(Base):
        def __init__(self):
            super().__init__()
            self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 1)

        def forward(self, x, scale):
            calls.append(1)
            x = super().forward(super().forward(x))  # for which the compiler adds bytecode
            return (self.head(self.norm(x)).abs() * scale).log().mean()  # born

    runs, calls, model = [], [], Model()
    compiled, updates = torch.compile(model, backend=backend, fullgraph=True), torch.optim.Adam(model.parameters())
    for step in range(4):
        compiled(torch.randn(8, 4), torch.tensor(float(SPOILS or step != 2))).backward()
        updates.step()
    print(len(runs), len(calls), int(model.norm.num_batches_tracked))
"""


def test_compiled_code_stays_compiled_and_is_replayed_from_its_graph(tmp_path):
    script = write_script(tmp_path, COMPILED.replace("SPOILS", "False"))
    run = run_preloaded(script, tmp_path / "recording", "--mode", "guard", "--keep-going")
    assert (run.status, run.stdout) == (3, "4 4 4\n")
    why = opscope.open(run.recording).why()
    origin = why.origin
    assert (origin.line, origin.step, origin.op, origin.module) == (line_of(script, "# born"), 2, "log", "Model")
    excerpt = why.source[0]
    assert excerpt.lines[0][excerpt.start : excerpt.end] == "(self.head(self.norm(x)).abs() * scale).log()"


COMPILED_UPDATE = """
    import torch

    model = torch.nn.Linear(4, 2, bias=False)
    updates = torch.optim.Adam(model.parameters(), foreach=FOREACH)
    update = torch.compile(lambda: updates.step(), backend="eager")
    for step in range(4):
        updates.zero_grad()
        (model(torch.ones(4)).abs() * (step != 2)).sqrt().sum().backward()  # born
        update()
    print(int(updates.state[model.weight]["step"]))
"""


@pytest.mark.parametrize("foreach", ["False", "True"])
def test_a_compiled_update_is_checked_and_is_replayed_on_copies(tmp_path, foreach):
    script = write_script(tmp_path, COMPILED_UPDATE.replace("FOREACH", foreach))
    run = run_preloaded(script, tmp_path / "recording", "--mode", "guard", "--keep-going")
    why = opscope.open(run.recording).why()
    assert (run.status, run.stdout, why.gaps) == (3, "4\n", [])
    assert (why.origin.line, why.origin.step) == (line_of(script, "# born"), 2)
    assert "Adam's exp_avg for Linear.weight" in why.summary


def test_a_fault_of_the_compiler_is_unknown_with_the_command_that_traces_it(tmp_path):
    script = write_script(tmp_path, COMPILED.replace("SPOILS", "True"), "my train.py")
    run = run_preloaded(script, tmp_path / "recording", "--mode", "guard")
    why = opscope.open(run.recording).why()
    assert (run.status, why.verdict, why.origin) == (4, "unknown", None)
    assert why.summary.startswith("NaN reached the loss at step 2.")
    assert "only when compiled" in why.summary
    assert why.remedy == f"To trace it: opscope run --steps 2:3 '{script}'"
