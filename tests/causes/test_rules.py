"""One small program for each rule. A line that ends in `# cause` must be among the causes, and no other line may."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")
PROGRAMS = []


def says(*words, never=()):
    return lambda program: PROGRAMS.append(pytest.param(program, words, never, id=program.__name__))


def harm(values):
    (values * torch.ones((), requires_grad=True)).sum().backward()


@says("exp underflows to 0 in float32", "from -120 to -1.0", "log space")
def an_exponential_underflows():
    scores = torch.tensor([-1.0, -120.0])  # cause
    odds = scores.exp()  # cause
    copied = odds.clone().view(2, 1)
    harm(copied.log())


@says("cast from float32 to float16 makes the zero", "Keep these values in float32")
def a_cast_rounds_to_zero():
    rates = torch.tensor([1e-9, 0.5])
    stored = rates.half()  # cause
    harm(1 / stored.float())


@says("mul underflows to 0", never=["0 / 0"])
def a_product_underflows():
    small = torch.full((2,), 1e-30)  # cause
    product = small * small  # cause
    harm(product.log())


@says("!= -100 is false", "whose labels are all -100", never=["epsilon"])
def every_label_is_ignored():
    labels = torch.tensor([-100, -100])  # cause
    counted = labels != -100  # cause
    harm(torch.zeros(()) / counted.sum())


@says("sigmoid rounds to exactly 1.0")
def a_sigmoid_saturates():
    chance = torch.tensor([0.0, 20.0]).sigmoid()  # cause
    rest = 1 - chance
    harm(rest.log())


@says("empty segment")
def a_segment_is_empty():
    groups = torch.tensor([0, 0, 2])
    counts = torch.zeros(3).index_add(0, groups, torch.ones(3))  # cause
    harm(torch.ones(3) / counts)


@says("selects nothing", "comparison > 5 is false")
def a_selection_is_empty():
    errors = torch.rand(4)
    is_large = errors > 5  # cause
    large = errors[is_large]  # cause
    harm(large.mean())


@says("masked_fill masks with -Inf", "comparison == 0 is true", "zero was already in the data")
def a_mask_covers_a_row():
    tokens = torch.tensor([[3, 0], [0, 0]])  # cause
    padding = tokens == 0  # cause
    scores = torch.rand(2, 2).masked_fill(padding, -math.inf)  # cause
    harm(scores.softmax(-1))


@says("relu turns each of the elements that were then reduced into exactly 0")
def every_unit_is_dead():
    hidden = torch.tensor([[1.0, 2.0], [-1.0, -2.0]]).relu()  # cause
    harm(hidden / hidden.norm(dim=1, keepdim=True))


@says("cancels", "rounding in float32")
def a_variance_cancels():
    x = torch.tensor([10000.1, 10000.2, 10000.4])
    variance = (x * x).mean() - x.mean() ** 2  # cause
    harm(variance.sqrt())


@says("plain output", "softplus")
def a_layer_gives_a_negative_scale():
    scale = nn.Linear(3, 8)(torch.randn(4, 3))  # cause
    harm(scale.log())


@says("divisor is a Python number, and was 0.0")
def a_python_number_reaches_zero():
    def sharpen(scores, divisor):
        return scores / divisor

    for step in range(4):
        temperature = max(0.0, 1 - step / 3)  # cause
        harm(sharpen(torch.rand(3), temperature))


@says("the parameter Linear.weight", "all 0.0")
def a_weight_starts_at_zero():
    layer = nn.Linear(3, 2, bias=False)
    layer.weight = nn.Parameter(torch.zeros(2, 3))  # cause
    out = layer(torch.randn(4, 3))
    harm(out / out.norm(dim=1, keepdim=True))
    torch.optim.SGD(layer.parameters(), 0.1).step()


@says("builds up here", "times")
def a_recurrence_grows():
    state = torch.ones(3)
    for _ in range(130):
        state = state * 1.9  # cause
    harm(state * state)


@says("does not show which", never=["underflow", "equal"])
def two_factors_may_each_be_zero():
    first, second = torch.tensor([0.0, 1.0, 1.0]), torch.tensor([1.0, 0.0, 1.0])  # cause
    product = first * second  # cause
    harm(product.log())


@says("two elements of one tensor are equal", never=["meets itself"])
def two_columns_are_equal():
    boxes = torch.tensor([[1.0, 1.0], [1.0, 2.0]])  # cause
    width = boxes[:, 1] - boxes[:, 0]  # cause
    harm(width.log())


@says("every target is ignored, as each is -1", "-1 was already in the data")
def every_target_is_ignored():
    targets = torch.tensor([-1, -1])  # cause
    F.cross_entropy(torch.randn(2, 3, requires_grad=True), targets, ignore_index=-1).backward()


@pytest.mark.parametrize(("program", "words", "never"), PROGRAMS)
@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_the_causes_are_the_marked_lines(program, words, never, mode, record):
    def after_a_call_of_the_model():  # at which guard mode is done with the setting up
        nn.Identity()(torch.ones(1))
        program()

    answer = record(after_a_call_of_the_model, mode=mode).why()

    lines, first = inspect.getsourcelines(program)
    marked = {first + at for at, line in enumerate(lines) if line.rstrip().endswith("# cause")}
    said = " ".join([answer.mechanism, *(cause.text for cause in answer.causes), answer.remedy or ""])
    assert {cause.line for cause in answer.causes} == marked, said
    assert all(word in said for word in words), said
    assert not any(word in said for word in never), said


def stepped_below_zero():
    model = nn.Module()
    model.noise = nn.Parameter(torch.full((2,), 0.25))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(9):
        optimizer.zero_grad()
        (model.noise + 0 * model.noise.sqrt()).sum().backward()
        optimizer.step()


def test_an_update_that_crosses_zero_is_given_with_its_step_and_values(record):
    update, definition = record(stepped_below_zero).why().causes
    assert (update.phase, update.step, definition.line) == ("optimizer", 2, update.line - 5)
    assert "took the parameter Module.noise below zero: its least element went from 0.05 to -0.05" in update.text


@pytest.mark.parametrize(("scale", "is_singular"), [(1.0, True), (1e-30, False)])
def test_a_matrix_is_called_singular_only_if_it_is(scale, is_singular, record):
    matrix = torch.tensor([[1.0, 2.0], [2.0, 4.0 if is_singular else 1.0]]) * scale
    answer = record(lambda: harm(torch.linalg.solve_ex(matrix, torch.tensor([1e30, 1.0])).result)).why()
    assert (answer.verdict, "is singular" in answer.mechanism) == ("fault", is_singular)


@pytest.mark.parametrize(("power", "words"), [(0.5, "the result of pow is finite"), (-0.5, "pow itself gave Inf")])
def test_a_forward_result_is_called_finite_only_if_it_is(power, words, record):
    def program():
        weight = torch.tensor([0.0, 1.0], requires_grad=True)
        (weight**power)[1].backward()
        torch.optim.SGD([weight], 0.1).step()

    assert words in record(program).why().mechanism
