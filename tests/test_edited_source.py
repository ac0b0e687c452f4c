"""An answer shows the line that ran or none, whenever a module is edited."""

import pytest
from harness import fork, write_script

import opscope

LIBRARY = """
import {module} as xp
{decorator}
def score(x):
    return xp.log(x)
"""
PROGRAM = """
import contextlib, importlib, pathlib, opscope, {framework}
def edit(old, new):
    file = pathlib.Path("scores.py")
    file.write_text(file.read_text().replace(old, new))
def shift():
    edit("    return", "    innocent = x + 1\\n    return")
{before}
with contextlib.suppress(opscope.Fault), opscope.record("rec", mode="{mode}"):
    {start}
    {during}
    {harm}
"""
TORCH = {
    "module": "torch",
    "decorator": "",
    "start": "x = torch.zeros(2, requires_grad=True); (x * 2).sum().backward()",
    "harm": "scores.score(x).sum().backward()",
}
JAX = {
    "module": "jax.numpy",
    "decorator": "import jax\n@jax.jit",
    "start": "x = jax.numpy.zeros(2) * 2",
    "harm": "scores.score(x).argmax().item(); float(scores.score(x - 1).sum())",
}
TENSORFLOW = {
    "module": "tensorflow.math",
    "decorator": "import tensorflow\n@tensorflow.function(autograph=False)",
    "start": "x = tensorflow.zeros(2) - 1",
    "harm": "float(tensorflow.reduce_sum(scores.score(x)))",
}
DIALECTS = {"torch": TORCH, "jax": JAX, "tensorflow": TENSORFLOW}


def answer(framework, folder, during, mode="trace", before=""):
    words = DIALECTS[framework] | {"framework": framework, "mode": mode, "before": before, "during": during}
    write_script(folder, LIBRARY.format(**words), "scores.py")
    status, _, stderr = fork(framework, [write_script(folder, PROGRAM.format(**words))], folder)
    assert status == 0, stderr
    why = opscope.open(folder / "rec").why()
    assert why.origin.file == str(folder / "scores.py"), why
    return why.source[0].lines, [gap for gap in why.gaps if "scores.py" in gap]


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_a_module_that_is_edited_before_its_first_op_shows_no_line(framework, mode, tmp_path):
    lines, gaps = answer(framework, tmp_path, "import scores; shift()", mode)
    assert lines == [] and len(gaps) == 1


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_a_module_that_is_edited_before_its_import_shows_its_line(framework, tmp_path):
    assert answer(framework, tmp_path, "shift(); import scores") == (["    return xp.log(x)"], [])


@pytest.mark.torch
@pytest.mark.parametrize(
    ("before", "during", "line"),
    [
        ("", "import scores; edit('log', 'exp')", None),
        ("import scores, time; time.sleep(0.05); shift()", "", None),  # a process's start is known to 10 ms
        ("", "import scores; edit('log(x)', 'log(x)  # noted')", "xp.log(x)  # noted"),
        (
            "",
            "import scores; scores.score(x + 1); edit('(x)\\n', '(x * x)\\n'); importlib.reload(scores)",
            "xp.log(x * x)",
        ),
    ],
    ids=["in place", "before the recording", "only a comment", "and reloaded"],
)
def test_a_line_is_shown_only_if_it_is_what_ran(before, during, line, tmp_path):
    lines, gaps = answer("torch", tmp_path, during, before=before)
    assert (lines, len(gaps)) == (([f"    return {line}"], 0) if line else ([], 1))
