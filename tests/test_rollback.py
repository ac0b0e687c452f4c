"""After a stop, PyTorch's weights, buffers and optimizer state are those from before the failing update."""

import copy

import pytest
import torch
from torch import nn, optim


@pytest.fixture(params=["trace", "guard", "device"])
def stopped(request, record, monkeypatch):
    """Runs `step(n)` until it is stopped, and returns the answer and the tensors of `state()` before and after."""
    if request.param == "device":
        monkeypatch.setenv("OPSCOPE_CPU_AS_ACCELERATOR", "1")

    def run(make, bad=2):
        seen = {}

        def program():
            step, state = make()
            try:
                for number in range(bad + 3):
                    if number == bad:
                        seen["before"] = copy.deepcopy([tensor.detach() for tensor in state()])
                    step(number == bad)
            finally:
                seen["after"] = copy.deepcopy([tensor.detach() for tensor in state()])

        answer = record(program, mode="guard" if request.param == "guard" else "trace").why()
        assert answer.verdict == "fault", answer.summary
        assert all(tensor.isfinite().all() for tensor in seen["after"])
        return answer, seen["before"], seen["after"]

    return run


def are_equal(before, after):
    return len(before) == len(after) and all(map(torch.equal, before, after))


def state_of(model, optimizer=None):
    moments = [value for state in optimizer.state.values() for value in state.values()] if optimizer else []
    return [*model.state_dict().values(), *moments]


def two_layers():
    return nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])


def differentiate(model, is_bad):
    """The loss is finite, and only the second layer's gradient is not."""
    model.zero_grad()
    first, second = (layer(torch.randn(3, 4)).square() for layer in model)
    (first.mean() + (second * (not is_bad)).sqrt().mean()).backward()


class Lion(optim.Optimizer):
    def __init__(self, parameters, replaces):
        super().__init__(parameters, {})
        self.replaces = replaces

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            moment = self.state[weight].setdefault("moment", torch.zeros_like(weight))
            if self.replaces:
                moment = self.state[weight]["moment"] = 0.9 * moment + weight.grad
                weight.data = weight - 0.01 * moment
            else:
                weight.sub_(moment.lerp_(weight.grad, 0.1), alpha=0.01)


OPTIMIZERS = {
    "plain": lambda weights: optim.AdamW(weights),
    "foreach": lambda weights: optim.Adam(weights, foreach=True),
    "fused": lambda weights: optim.AdamW(weights, fused=True),
    "momentum": lambda weights: optim.SGD(weights, 0.01, momentum=0.9),
    "unbounded": lambda weights: optim.NAdam(weights),
    "own": lambda weights: Lion(weights, replaces=False),
    "own_replacing": lambda weights: Lion(weights, replaces=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_bad_gradient_changes_nothing(name, stopped):
    def make():
        model = two_layers()
        optimizer = OPTIMIZERS[name](model.parameters())
        return lambda is_bad: (differentiate(model, is_bad), optimizer.step()), lambda: state_of(model, optimizer)

    answer, before, after = stopped(make)
    assert are_equal(before, after)
    assert (answer.mechanism_id, answer.origin.step) == ("singular_gradient", 2)
    assert answer.harm.kind == ("state" if name.startswith("own") else "gradient")


def in_place(weight, _):
    with torch.no_grad():
        weight -= 0.01 * weight.grad


def through_data(weight, _):
    weight.data -= 0.01 * weight.grad.data


def by_assignment(weight, _):
    weight.data = weight.data - 0.01 * weight.grad


def by_copy(weight, _):
    weight.data.copy_(weight - 0.01 * weight.grad)


def with_momentum(weight, velocity):
    weight.data.sub_(velocity.mul_(0.9).add_(weight.grad), alpha=0.01)


@pytest.mark.parametrize("update", [in_place, through_data, by_assignment, by_copy, with_momentum])
@pytest.mark.parametrize("has_module", [True, False])
def test_an_update_by_hand_is_undone_whole(update, has_module, stopped):
    def make():
        model = two_layers()
        weights = list(model.parameters()) if has_module else [torch.ones(4, requires_grad=True) for _ in "ab"]
        velocities = [torch.zeros_like(weight) for weight in weights]

        def step(is_bad):
            (weights[0].square().sum() + (weights[-1].square() * (not is_bad)).sqrt().sum()).backward()
            for weight, velocity in zip(weights, velocities, strict=True):
                if weight.grad is not None:
                    update(weight, velocity)
                    weight.grad = None

        return step, lambda: weights + velocities + [*model.buffers()]

    answer, before, after = stopped(make)
    assert are_equal(before, after)
    assert any("put back" in detail for detail in answer.details)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_update_that_itself_makes_the_nan_is_undone(foreach, stopped):
    def make():
        model = nn.Linear(4, 4).half()
        optimizer = optim.Adam(model.parameters(), foreach=foreach)

        def step(_):
            (model(torch.ones(4).half()) * 0).sum().backward()
            optimizer.step()

        return step, lambda: list(model.parameters()) + [state["exp_avg"] for state in optimizer.state.values()]

    answer, before, after = stopped(make, bad=0)
    assert (are_equal(before, after[:2]), answer.origin.phase) == (True, "optimizer")


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x


@pytest.mark.parametrize("layer", [lambda: nn.BatchNorm1d(4), Averaging], ids=["in_place", "assigned"])
def test_running_statistics_keep_what_a_checkpoint_gave_them_in_the_same_step(layer, stopped):
    def make():
        model = nn.Sequential(nn.Linear(4, 4), layer())
        optimizer = optim.SGD(model.parameters(), 0.01)

        def step(is_bad):
            model(torch.randn(3, 4))
            for buffer in model.buffers():
                buffer.copy_(torch.full_like(buffer, 7))
            model(torch.randn(3, 4) / (not is_bad)).sum().backward()
            optimizer.step()

        return step, lambda: [buffer for buffer in model.buffers() if buffer.is_floating_point()]

    _, _, after = stopped(make)
    assert {value for buffer in after for value in buffer.tolist()} == {7}


def test_a_compiled_update_is_undone(record):
    seen = []

    def program():
        model = two_layers()
        seen.append(model)

        @torch.compile(backend="eager")
        def update(weights, gradients):
            torch._foreach_sub_(weights, gradients)

        for number in range(3):
            differentiate(model, number == 1)
            update([weight.data for weight in model.parameters()], [weight.grad for weight in model.parameters()])

    assert record(program, mode="guard").why().verdict == "fault"
    assert all(weight.isfinite().all() for weight in seen[0].parameters())


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_what_cannot_be_put_back_is_named(mode, record):
    kept = []

    def program():
        model = nn.Linear(4, 4)
        kept.append(model)
        for number in range(3):
            model(torch.ones(4)).sum().backward()
            if number == 1:
                model.bias.detach().numpy()[0] = float("nan")

    details = record(program, mode=mode).why().details
    assert "Do not save the model as it is: the step has spoilt the parameter Linear.bias." in details


def test_a_program_that_is_told_to_go_on_keeps_its_own_results(record):
    kept = []

    def program():
        kept.append(model := two_layers())
        differentiate(model, True)
        optim.SGD(model.parameters(), 0.1).step()

    assert record(program, keep_going=True).why().verdict == "fault"
    assert kept[0][1].weight.isnan().all()
