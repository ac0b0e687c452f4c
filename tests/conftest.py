import contextlib
import gc
import itertools
import os
import signal
import sys

import pytest
from harness import TAP, execute, run_preloaded, write_script
from hypothesis import settings

import opscope
from opscope.capture.stop import FAULT
from opscope.runner.answer import Answer, python_running

pytest_plugins = ["tiers"]

os.environ["OPSCOPE_DEBUG"] = "1"  # so that a failure of ours is raised, and not noted as a gap
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a job in the background
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk three frameworks


@pytest.fixture(scope="session")
def native_tap():
    """Its library. It is built once, so that no test sees the notice of that, or runs on the Python tap unawares."""
    done = execute(sys.executable, *python_running("opscope.runner.torch_tap"), env={TAP: "native"})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.rpartition(", at ")[2].strip()


@pytest.fixture(params=["native", "python"])
def tap(request, monkeypatch):
    monkeypatch.setenv(TAP, request.param)
    return request.param


@pytest.fixture
def run(tmp_path):
    """Runs source text under `opscope run`, in a process of its own."""
    numbers = itertools.count()

    def run_source(source, *options, **process_options):
        script = write_script(tmp_path, source)
        return run_preloaded(script, tmp_path / f"recording{next(numbers)}", *options, **process_options)

    return run_source


@pytest.fixture
def answer_unasked(monkeypatch):
    """Spares a fault the process that words its message, for a test that opens the recording itself."""
    monkeypatch.setattr("opscope.runner.block.ask_why", lambda *_, **__: Answer(FAULT, "a fault"))


@pytest.fixture
def record(tmp_path, answer_unasked):
    """Records a function in this process, which saves importing PyTorch again, and opens the recording."""
    import torch

    numbers = itertools.count()

    def record_function(program, **options):
        folder = tmp_path / f"recorded{next(numbers)}"
        torch.manual_seed(0)
        with contextlib.suppress(opscope.Fault), opscope.record(folder, **options):
            program()
        return opscope.open(folder)

    return record_function
