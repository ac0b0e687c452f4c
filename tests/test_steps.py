"""Steps are the passes of the user's loop. `mark(n)` is an op that must fall in step n."""

import pytest
import torch
from torch import nn

import opscope
from opscope.recording.reader import Reader

LOOPS = []


def loop(steps):
    return lambda function: LOOPS.append(pytest.param(function, steps, id=function.__name__))


def mark(step):
    torch.full((1,), step + 0.25)


def setting_up():
    model = nn.Linear(2, 2)
    return model, torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(2)


@loop(3)
def data_before_the_model_and_logging_after_the_update():
    model, optimizer, x = setting_up()
    for step in range(3):
        mark(step)
        model(x).sum().backward()
        optimizer.step()
        with torch.no_grad():
            for _ in range(2):
                model(x)
        mark(step)


@loop(4)
def accumulation_in_a_function():
    model, optimizer, x = setting_up()

    def train(step):
        mark(step)
        model(x).sum().backward()
        if step % 2:
            optimizer.step()

    step = 0
    while step < 4:
        train(step)
        step += 1


@loop(3)
def two_models_and_two_updates():
    (first, one, x), (second, other, _) = setting_up(), setting_up()
    for step in range(3):
        second(first(x).detach()).sum().backward()
        other.step()
        mark(step)
        second(first(x)).sum().backward()
        one.step()
        mark(step)


@loop(2)
def a_teacher_an_unrolled_cell_and_a_gradient_penalty():
    model, optimizer, x = setting_up()
    for step in range(2):
        with torch.no_grad():
            state = model(x)
        for _ in range(3):
            state = model(state)
        (slope,) = torch.autograd.grad(state.sum(), model.weight, create_graph=True)
        mark(step)
        slope.square().sum().backward()
        optimizer.step()


@loop(2)
def a_trial_call_before_training():
    model, optimizer, x = setting_up()
    with torch.no_grad():
        model(x)
    for step in range(2):
        model(x).sum().backward()
        mark(step)
        optimizer.step()


@loop(5)
def evaluation_after_training():
    model, optimizer, x = setting_up()
    for _ in range(3):
        model(x).sum().backward()
        optimizer.step()
    with torch.no_grad():
        for step in (3, 4):
            model(x)
            mark(step)


@loop(4)
def validation_before_and_between_epochs():
    model, optimizer, x = setting_up()

    @torch.no_grad()
    def validate():
        for _ in range(3):
            model(x)

    validate()
    for epoch in range(2):
        for batch in range(2):
            model(x).sum().backward()
            mark(2 * epoch + batch)
            optimizer.step()
        validate()


@loop(4)
def passes_that_skip_their_backward():
    model, optimizer, x = setting_up()
    for step in range(4):
        loss = model(x).sum()
        mark(step)
        if step in (0, 2):
            continue
        loss.backward()
        optimizer.step()


@loop(7)
def handlers_of_exceptions_and_a_later_loop():
    model, optimizer, x = setting_up()
    for step in range(4):
        try:
            batch = {0: x, 1: x}[step]
        except KeyError:
            mark(step)
            batch = x
        try:
            model(batch).sum().backward()
            x[step]
        except IndexError:
            mark(step)
            continue
        optimizer.step()
    with torch.no_grad():
        for step in range(4, 7):
            model(x)
            mark(step)


@loop(3)
def inference():
    model = nn.Linear(2, 2)
    for step in range(3):
        mark(step)
        model(torch.ones(2))
        mark(step)


@loop(2)
def two_calls_in_a_row():
    model = nn.Linear(2, 2)
    model(torch.ones(2))
    model(torch.ones(2))
    mark(1)


@loop(3)
def a_closure_called_many_times():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
    for step in range(3):

        def closure(step=step):
            optimizer.zero_grad()
            loss = model(torch.ones(2)).square().sum()
            mark(step)
            loss.backward()
            return loss

        optimizer.step(closure)
        mark(step)


@loop(3)
def no_module_and_no_optimizer():
    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    for step in range(3):
        mark(step)
        (weights[0] * weights[1]).sum().backward()
        for weight in weights:
            weight.data -= weight.grad
            mark(step)


@loop(3)
def gradients_handed_to_the_optimizer():
    model, optimizer, x = setting_up()
    for step in range(3):
        mark(step)
        (model.weight.grad,) = torch.autograd.grad(model(x).sum(), model.weight)
        optimizer.step()
        mark(step)


@loop(3)
def a_compiled_function():
    inner = torch.compile(lambda x: x.cos(), backend="aot_eager")
    function = torch.compile(lambda x: inner(inner(x)), backend="aot_eager")
    for step in range(3):
        function(torch.ones(2))
        mark(step)


@loop(2)
def by_hand():
    model, _, x = setting_up()
    opscope.step()
    for _ in range(3):
        model(x).sum().backward()
        mark(1)


@pytest.mark.parametrize(("program", "steps"), LOOPS)
def test_steps(program, steps, record):
    recording = record(program)

    query = "SELECT step, min FROM events JOIN sites ON id = site WHERE op = 'full' AND min % 1 = 0.25"
    marks = Reader(recording.path).query(query)
    assert [row["step"] for row in marks] == [int(row["min"]) for row in marks] != []
    assert recording.run_info().steps == steps


def windowed():
    model, optimizer, x = setting_up()
    mask = torch.tensor([0, -torch.inf])
    for step in range(6):
        if step == 2:
            late = x.neg().log()
        scores = model(x) + mask + (late if step == 4 else 0)
        scores.softmax(0).sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("steps", "verdict", "reason"),
    [("2:", "fault", "born at step 2"), ((3, 5), "unknown", "older than the first"), (range(1, 3), "unknown", "1:3")],
)
def test_a_window_of_steps_says_what_it_cannot_know(steps, verdict, reason, record):
    answer = record(windowed, steps=steps).why()
    assert answer.verdict == verdict
    assert reason in answer.summary
