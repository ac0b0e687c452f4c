"""`diff` on models of Hugging Face's, whose ops all run inside a library."""

from pathlib import Path

import pytest
from harness import line_of, once

import opscope
from opscope.views.diff import draw_diff

PROGRAMS = Path(__file__).with_name("programs")
TWICE, SMOLLM = PROGRAMS / "pretrained_twice.py", PROGRAMS / "smollm_precisions.py"

pytestmark = [pytest.mark.slow, pytest.mark.torch]


@pytest.fixture
def loaded(tmp_path_factory):
    pytest.importorskip("transformers")
    return once(tmp_path_factory, "trainers", TWICE)


def test_two_runs_that_load_one_checkpoint_are_the_same(loaded):
    answer = opscope.open(loaded / "first").diff(loaded / "second")
    assert (answer.verdict, answer.notes, answer.counts.differing) == ("same", [], 0)


def test_a_weight_that_differs_in_the_checkpoint_is_named(loaded):
    answer = opscope.open(loaded / "first").diff(loaded / "changed")
    assert (answer.first.cause, answer.others) == ("weight", [])
    assert answer.first.details == ["It is used in module model.layers.1.self_attn.k_proj."]


def test_the_librarys_line_is_shown_beside_the_users_call(loaded):
    answer = opscope.open(loaded / "first").diff(loaded / "epsilon")
    start = answer.path[0]
    assert (start.a.file, Path(start.library_a.file).name) == (str(TWICE), "modeling_llama.py")
    rows = [line.plain for line in draw_diff(answer) if "█" in line.plain]
    assert f"pretrained_twice.py:{line_of(TWICE, '# call')} → modeling_llama.py:{start.library_a.line}" in rows[0]
    assert len(rows) > 5 and all(row.count("→ ") == 2 for row in rows[:-1])


@pytest.mark.network
@pytest.mark.thorough
def test_smollm_is_sound_in_bfloat16_and_its_first_overflow_in_float16_is_named(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = once(tmp_path_factory, "trainers", SMOLLM)
    original = opscope.open(folder / "float32")
    assert original.diff(folder / "bfloat16", rtol=5e-2).verdict == "same"
    first = original.diff(folder / "float16", rtol=1e-2).first
    assert (first.cause, first.a.name) == ("dtype", "model.layers.3.input_layernorm/pow:0")
