import functools
import json
from types import SimpleNamespace

import pytest
from harness import once

import opscope

MODES = ["torch-eager", "tensorflow-eager", "tensorflow-graph", "tensorflow-xla", "jax-eager", "jax-jit"]


@pytest.fixture(scope="module", params=MODES)
def ran(request, tmp_path_factory):
    """The recordings and notes of the test module's `PROGRAMS`."""
    framework, mode = request.param.split("-")
    folder = once(tmp_path_factory, framework, request.module.PROGRAMS, framework, mode)
    notes = json.loads((folder / "notes.json").read_text())
    ways = ["", "guard-", "batched-"] if mode == "eager" else ["", "guard-"]
    ran = SimpleNamespace(framework=framework, mode=mode, notes=notes, ways=ways)
    ran.open, ran.why = lambda name: opscope.open(folder / name), functools.cache(lambda name: ran.open(name).why())
    return ran
