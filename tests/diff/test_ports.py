"""`diff` calls a faithful port of a small transformer the same, and names each planted slip at its line."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
from harness import once

import opscope
from opscope.views.diff import draw_diff

PORTS = Path(__file__).with_name("ports")
SLIPS = {
    "gelu": ("attribute", "GELU is exact in A, and approximated with tanh in B."),
    "epsilon": ("attribute", "The epsilon of the normalisation is 1e-05 in A and "),
    "transposed": ("layout", "The weight has the same elements in both runs, but is transposed in one."),
    "mask": ("attribute", "Attention is masked at 15 of every 36 scores in A, and "),
    "swapped": ("operands", "It is given "),
    "variance": ("attribute", "The variance is biased in A, and unbiased in B."),
    "scale": ("attribute", "The scale of the attention scores is 0.3535534 in A and 0.25 in B."),
    "axis": ("attribute", "The axis of the softmax is -1 in A and -2 in B."),
    "heads": ("layout", "Both runs give the same elements the shape [3, 2, 6, 8], but in another order."),
    "bias": ("operands", "Only A adds a bias here."),
    "activation": ("op", "A runs gelu where B runs silu."),
    "residual": ("extra_op", "Only A runs add here."),
}
PLANTED = {"jax": list(SLIPS), "flax": list(SLIPS)[:5], "tensorflow": list(SLIPS)[:4]}
FRAMEWORKS = {"torch": "torch", "jax": "jax", "flax": "jax", "tensorflow": "tensorflow"}

pytestmark = [pytest.mark.slow, pytest.mark.torch, pytest.mark.jax]


def port(model, mode, *rest):
    marks = [] if (model, mode) == ("jax", "eager") else [pytest.mark.thorough]
    return pytest.param(model, mode, *rest, marks=[*marks, getattr(pytest.mark, FRAMEWORKS[model])])


KINDS = [(model, mode) for model in PLANTED for mode in ("eager", "compiled")]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @functools.cache
    def open_one(model, mode, variant):
        variants = ["fused", "spelt"] if model == "torch" else ["faithful", *PLANTED[model]]
        folder = once(tmp_path_factory, FRAMEWORKS[model], PORTS / "record_ports.py", model, mode, *variants)
        return opscope.open(folder / variant)

    return open_one


def result_of(recording):
    return np.load(f"{recording.path}.npy")


def marks_at(site):
    """The words of the comment on its line."""
    line = Path(site.file).read_text().split("\n")[site.line - 1]
    return re.findall(r"\w+", line.partition("#")[2])


@pytest.mark.parametrize(("model", "mode"), [port(*kind) for kind in KINDS])
@pytest.mark.parametrize("attention", ["fused", "spelt"])
def test_a_faithful_port_is_the_same(recorded, model, mode, attention):
    original, faithful = recorded("torch", "eager", attention), recorded(model, mode, "faithful")
    np.testing.assert_allclose(result_of(faithful), result_of(original), atol=1e-4)
    for answer in (original.diff(faithful), faithful.diff(original)):
        assert (answer.verdict, answer.gaps, answer.rtol) == ("same", [], 1e-4)
        assert answer.counts.compared > 50


@pytest.mark.parametrize(
    ("model", "mode", "slip"), [port(model, mode, slip) for model, mode in KINDS for slip in PLANTED[model]]
)
def test_each_slip_is_named_at_its_line(recorded, model, mode, slip):
    for attention in ("fused", "spelt") if slip in ("scale", "mask", "axis") else ("fused",):
        answer = recorded("torch", "eager", attention).diff(recorded(model, mode, slip), rtol=1e-4)
        first, (cause, sentence) = answer.first, SLIPS[slip]
        assert (answer.verdict, first.cause, answer.others) == ("diverged", cause, [])
        assert first.explanation.startswith(sentence)
        assert first.a.module.startswith("blocks.0")
        assert slip in marks_at(first.a) or (model, slip) == ("flax", "swapped")  # which shows only in the attention
        assert slip == "residual" or slip in marks_at(first.b)


@pytest.mark.parametrize("slip", ["gelu", "mask", "transposed"])
def test_the_order_of_the_runs_plays_no_part(recorded, slip):
    original, planted = recorded("torch", "eager", "fused"), recorded("jax", "eager", slip)
    forth, back = original.diff(planted).first, planted.diff(original).first
    assert (back.cause, back.a.line, back.b.line) == (forth.cause, forth.b.line, forth.a.line)


def test_an_option_that_stays_within_the_tolerance_is_noted(recorded):
    answer = recorded("torch", "eager", "fused").diff(recorded("jax", "eager", "gelu"), rtol=1e-2)
    assert answer.verdict == "same"
    assert any("GELU is exact in A, and approximated with tanh in B" in note for note in answer.notes)


def test_an_answer_without_values_has_no_number_of_an_option(recorded):
    original, planted = recorded("torch", "eager", "fused"), recorded("jax", "eager", "scale")
    drawn = "\n".join(line.plain for line in draw_diff(original.diff(planted, values=False)))
    assert "The scale of the attention scores is … in A and … in B." in drawn
    assert "0.25" not in drawn


def test_within_one_framework_a_function_is_named_by_its_option(recorded):
    first = recorded("jax", "eager", "faithful").diff(recorded("jax", "eager", "gelu")).first
    assert (first.cause, first.explanation) == SLIPS["gelu"]


@pytest.mark.thorough
@pytest.mark.parametrize("original", [("flax", "eager"), ("jax", "compiled")], ids="-".join)
@pytest.mark.parametrize("slip", ["faithful", "gelu", "transposed", "axis", "variance", "residual"])
def test_a_rewrite_within_one_framework_is_a_port_too(recorded, original, slip):
    answer = recorded(*original, "faithful").diff(recorded("jax", "eager", slip), rtol=1e-4)
    if slip == "faithful":
        assert answer.verdict == "same"
    else:
        assert (answer.first.cause, answer.first.explanation) == SLIPS[slip]
