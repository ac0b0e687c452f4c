"""Single functions and training steps, ported from PyTorch to JAX faithfully and with a slip."""

from pathlib import Path

import pytest
from harness import line_of, once

import opscope

PAIRS = Path(__file__).with_name("ports") / "record_functions.py"
SLIPS = {
    "gelu": "GELU is exact in A, and approximated with tanh in B.",
    "quick_gelu": "GELU is approximated with tanh in A, and approximated with a sigmoid in B.",
    "leaky_relu": "The slope below zero is 0.01 in A and 0.2 in B.",
    "std": "The variance is unbiased in A, and biased in B.",
    "rms_norm": "The mean is not subtracted in A, and subtracted in B.",
    "epsilon_outside": "The epsilon is added to the variance in A, and added to the standard deviation in B.",
    "padding": "The padding before and after each axis is [[1, 1], [1, 1]] in A and [[0, 1], [0, 1]] in B.",
    "flatten": "Both runs give the same elements the shape [2, 96], but in another order.",
    "rotary_base": "The mean cosine of the rotary angles is ",
    "rotary_pairs": "Both runs give the same values to the rotary embedding",
    "gate": "It is given different tensors",
    "weight": "It is given a weight that differs",
    "last_token": "The runs pick or join different elements here",
    "last_layout": "Both runs give the same elements the shape [2, 96], but in another order.",
    "loss": "From the same predictions, the loss comes to ",
    "smoothing": "From the same predictions, the loss comes to ",
    "labels": "From the same predictions, the loss comes to ",
    "sign": "From the same predictions, the loss comes to ",
    "targets": "From the same predictions, the loss comes to ",
    "pooling": "A runs mul where B runs mean.",
    "triangle": "The mask is over the later keys in A, and over the earlier keys in B.",
    "gain": "It is given a weight that differs",
    "narrow": "The dtype is float32 in A and bfloat16 in B",
    "outlier": "Attention is masked at 15 of every 36 scores in A, and not masked in B.",
    "eager_step": "The runs update a weight differently.",
    "detach": "The forward pass agrees, and the gradients part here.",
    "learning_rate": "The runs update a weight differently.",
}

pytestmark = [pytest.mark.slow, pytest.mark.torch, pytest.mark.jax]


@pytest.fixture
def diff(tmp_path_factory):
    def compare(original, port, *groups):
        a, b = (once(tmp_path_factory, framework, PAIRS, framework, *groups) for framework in ("torch", "jax"))
        return opscope.open(a / original).diff(b / port)

    return compare


def test_the_gelu_that_each_framework_has_by_default_is_told_apart(diff):
    first = diff("gelu", "gelu-slip", "gelu").first
    assert (first.cause, first.a.op, first.b.op, first.explanation) == ("attribute", "gelu", "gelu", SLIPS["gelu"])
    assert [(change.name, change.a) for change in first.changes] == [("form", "exact")]


@pytest.mark.thorough
@pytest.mark.parametrize("name", SLIPS)
def test_the_port_is_the_same_and_its_slip_is_named(diff, name):
    assert diff(name, name).verdict == "same"
    answer = diff(name, f"{name}-slip")
    assert answer.verdict == "diverged"
    assert answer.first.explanation.startswith(SLIPS[name])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["triangle", "gain"])
def test_a_slip_in_a_function_that_is_spelt_out_is_shown_at_its_own_line(diff, name):
    site = diff(name, f"{name}-slip").first.b
    assert site.line == line_of(site.file, f"# {name}")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "detail"),
    [
        ("labels", "Look at the targets"),
        ("sign", "They differ only in their sign."),
        ("loss", "One is 12 times the other"),
        ("learning_rate", "The learning rate of this step is 0.01 in A and 0.02 in B."),
    ],
)
def test_a_loss_or_an_update_that_differs_is_given_its_likely_reason(diff, name, detail):
    assert diff(name, f"{name}-slip").first.details[0].startswith(detail)


@pytest.mark.thorough
def test_an_error_is_given_only_between_results_that_stand_for_each_other(diff):
    in_loss = diff("labels", "labels-slip").first
    assert (in_loss.error, in_loss.figures) == (None, [])
    assert diff("flatten", "flatten-slip").first.error > 0.3


@pytest.mark.thorough
def test_a_statistic_that_only_one_run_logs_is_noted(diff):
    answer = diff("logged", "logged-slip")
    assert answer.verdict == "same"
    assert [note.partition(",")[0] for note in answer.notes] == [
        "only A has the number from sum",
        "only B has the number from max",
    ]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("original", "port", "reason"),
    [
        ("unported_end", "unported_end", "only A has the result of sigmoid"),
        ("self_check", "self_check", "only A has the result of log_softmax"),
        ("padding", "std", "no value in common"),
        ("learning_rate", "learning_rate-short", "in step 1, and what follows"),
        ("gelu", "gelu-health", "need --detail stats"),
    ],
)
def test_a_port_is_never_the_same_where_something_could_not_be_compared(diff, original, port, reason):
    answer = diff(original, port)
    assert (answer.verdict, reason in answer.summary) == ("unknown", True), answer.summary
