"""How tests get their marks, and what keeps frameworks out of the quick tier."""

import json
import shutil
import sys

import pytest
from harness import execute, write_script
from needs import TESTS

pytestmark = pytest.mark.no_framework

SAMPLES = """
import importlib, sys
import pytest
from harness import execute, fork, run_preloaded

PROGRAM = "import os, jax"

def helper():
    import keras

@pytest.fixture
def started():
    fork("tensorflow", [], ".")

def test_helper(): helper()
def test_fixture(started): pass
def test_program(): print(PROGRAM)
def test_default(): run_preloaded("a.py", "out")
def test_unknown(): fork(sys.argv[1], [], ".")
@pytest.mark.network
def test_network(): pass
@pytest.mark.parametrize("mode", ["jax-jit", {"framework": "torch"}], ids=["text", "case"])
def test_chosen(mode): fork(mode, [], ".")
@pytest.mark.parametrize("name", ["jax"])
def test_stored(name): pass
def test_hidden_here():
    with pytest.raises(ImportError):
        importlib.import_module("jax")
def test_hidden_in_a_child(): execute(sys.executable, "-m", "torch")
"""
CONFTEST = """
import json
pytest_plugins = ["tiers"]

def pytest_deselected(items):
    marks = {item.name: sorted({mark.name for mark in item.iter_markers()} - {"parametrize"}) for item in items}
    print("\\nleft out:", json.dumps(marks))
"""


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiers")
    for name in ("harness.py", "needs.py", "tiers.py"):
        shutil.copy(TESTS / name, folder)
    write_script(folder, CONFTEST, "conftest.py")
    write_script(folder, SAMPLES, "test_samples.py")
    write_script(folder, "import torch", "shared.py")
    write_script(folder, "import shared", "test_never_collected.py")
    plain = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    return execute(sys.executable, "-m", "pytest", "--quick", "-rA", cwd=folder, env=plain).stdout


def test_marks_are_derived(printed):
    assert json.loads(printed.partition("left out:")[2].partition("\n")[0]) == {
        "test_helper": ["tensorflow"],
        "test_fixture": ["tensorflow"],
        "test_program": ["jax"],
        "test_default": ["torch"],
        "test_unknown": ["jax", "tensorflow", "torch"],
        "test_network": ["network", "slow"],
        "test_chosen[text]": ["jax"],
        "test_chosen[case]": ["torch"],
    }


def test_a_quick_test_that_reaches_for_a_framework_fails(printed):
    assert "PASSED test_samples.py::test_stored[jax]" in printed
    assert [line for line in printed.splitlines() if line.startswith(("ERROR", "FAILED"))] == [
        f"ERROR test_samples.py::{test} - Failed: a quick test tried to import {name}; give it @pytest.mark.{name}"
        for test, name in [("test_hidden_here", "jax"), ("test_hidden_in_a_child", "torch")]
    ]
