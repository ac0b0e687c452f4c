"""A program cannot tell a patched function from the original."""

import copy
import json
import pickle
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path

import pytest
from harness import fork, write_script

from opscope.capture.patches import StandIn, patch

both_modes = pytest.mark.parametrize("mode", ["trace", "guard"])
# One of each kind, to show that the search finds them.
AMONG_THE_PATCHES = {
    ("torch", "trace"): {"Tensor.numpy", "Module._call_impl", "torch.multiprocessing.start_processes"},
    ("torch", "guard"): {"Function.apply", "torch.utils.swap_tensors", "Popen.__init__"},
    ("tensorflow", "trace"): {"Layer.__call__", "_MirroredReplicaThread.start"},
    ("jax", "trace"): {"ArrayImpl._value", "Traced.lower", "jax._src.distributed.initialize"},
}


@pytest.mark.parametrize(("framework", "mode"), AMONG_THE_PATCHES)
def test_every_patch_passes_for_its_original(tmp_path, framework, mode):
    status, stdout, stderr = fork(
        framework, [Path(__file__).with_name("patched_program.py"), framework, mode], tmp_path
    )
    assert status == 0, stderr
    flaws = json.loads(stdout)
    assert AMONG_THE_PATCHES[framework, mode] <= set(flaws)
    assert {name: found for name, found in flaws.items() if found} == {}


def test_patches_that_end_out_of_order_leave_nothing_behind():
    original, first, second = Path.touch, ExitStack(), ExitStack()
    for undo in (first, second):
        patch(undo, Path, "touch", lambda touch, *args: touch(*args))
    first.close()
    second.close()
    assert Path.touch is original


def test_a_class_method_that_is_written_in_c_still_gets_the_class_that_it_is_called_on():
    class Base(dict):
        fromkeys = vars(dict)["fromkeys"]

    class Derived(Base):
        pass

    with ExitStack() as undo:
        patch(undo, Base, "fromkeys", lambda make, kind, keys: make(kind, keys, 1))
        assert (type(made := Derived.fromkeys("a")), made) == (Derived, {"a": 1})
    assert Derived.fromkeys("a") == {"a": None}


def test_cloudpickle_copies_no_part_of_a_patched_class_method():
    cloudpickle = pytest.importorskip("cloudpickle")
    with ExitStack() as undo:
        patch(undo, Fraction, "from_float", lambda *_: None)
        data = cloudpickle.dumps(Fraction.from_float)
    assert pickle.loads(data)(0.5) == Fraction(1, 2)


def test_what_is_patched_on_a_later_import_is_restored_too(tmp_path):
    source = """
        import opscope, torch
        with opscope.record("recording"):
            from torch.distributed.pipelining.schedules import PipelineScheduleSingle
            print(hasattr(PipelineScheduleSingle.step, "__wrapped__"))
        print(hasattr(PipelineScheduleSingle.step, "__wrapped__"))
        """
    assert fork("torch", [write_script(tmp_path, source)], tmp_path)[1] == "True\nFalse\n"


def test_a_copy_of_a_wrapped_hook_is_the_programs_own():
    hook = StandIn(json.dumps, lambda call, _, args, kwargs: call(*args, **kwargs))
    data = pickle.dumps(hook)
    assert b"opscope" not in data and b"wrapt" not in data
    assert pickle.loads(data) is copy.copy(hook) is copy.deepcopy(hook) is json.dumps


@both_modes
def test_patched_functions_travel_to_other_processes(run, tmp_path, mode):
    done = run(
        """
        import concurrent.futures, multiprocessing, pathlib, pickle, torch
        x = torch.ones(2)
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(torch.save, x, "x.pt").result()
            print(pool.submit(torch.Tensor.tolist, torch.load("x.pt")).result())
        pathlib.Path("functions").write_bytes(pickle.dumps([torch.save, torch.Tensor.numpy]))
        """,
        f"--mode={mode}",
    )
    assert done.stdout == "[1.0, 1.0]\n", done.stderr
    reader = "import pickle, torch; print(pickle.load(open('functions', 'rb')) == [torch.save, torch.Tensor.numpy])"
    assert fork("torch", [write_script(tmp_path, reader)], tmp_path)[1] == "True\n"


@both_modes
def test_patched_functions_can_be_scripted_and_compiled(run, mode):
    done = run(
        """
        import copy, io, torch
        @torch.jit.script
        def scripted(x):
            torch.save(x, "x.pt")
            return x + 1

        @torch.compile(backend="eager", fullgraph=True)
        def whole(x):
            return x * torch.Tensor.tolist(x)[0]

        @torch.compile(backend="eager")
        def broken(x, layer):
            torch.save(x + 1, io.BytesIO())
            return copy.deepcopy(layer)(x) + 1

        x = torch.tensor([2])
        print(scripted(x).item(), whole(x).item(), broken(x, torch.nn.Identity()).item())
        """,
        f"--mode={mode}",
    )
    assert done.stdout == "3 4 3\n", done.stderr


@both_modes
def test_a_model_that_fits_the_recursion_limit_still_fits(run, mode):
    done = run(
        """
        import sys, torch
        class Deep(torch.nn.Module):
            def forward(self, x, depth):
                return self(x, depth - 1) if depth else x + 1

        sys.setrecursionlimit(500)
        print(Deep()(torch.ones(1), 110).item(), sys.getrecursionlimit())
        try:
            Deep()(torch.ones(1), -1)
        except RecursionError:
            print("endless")
        """,
        f"--mode={mode}",
    )
    assert done.stdout == "2.0 500\nendless\n", done.stderr


@both_modes
def test_a_view_made_in_inference_mode_shares_its_version(run, mode):
    done = run(
        """
        import torch
        x = torch.ones(4, requires_grad=True)
        loss = x.square().sum()
        with torch.inference_mode():
            x.reshape(2, 2).add_(1)
        loss.backward()
        """,
        f"--mode={mode}",
    )
    assert "modified by an inplace operation" in done.stderr


@both_modes
def test_jit_trace_keeps_convolutions_and_arithmetic_on_sizes(run, mode):
    done = run(
        """
        import warnings, torch
        warnings.simplefilter("error", torch.jit.TracerWarning)
        class Fold(torch.nn.Module):
            def forward(self, x):
                return x.reshape(x.size(0) * 2, -1) + x.size(1) * 2

        model, x = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 1), Fold(), Fold()), torch.ones(2, 4, 3)
        model.requires_grad_(False)
        for traced in (torch.jit.trace(model, x), torch.jit.trace(lambda x: model(x), x)):
            print(torch.allclose(traced(x + 1), model(x + 1)))
        """,
        f"--mode={mode}",
    )
    assert done.stdout == "True\nTrue\n", done.stderr


@both_modes
def test_a_modules_own_equality_is_never_asked(run, mode):
    done = run(
        """
        import torch
        class Metric(torch.nn.Identity):
            __hash__ = torch.nn.Module.__hash__
            def __eq__(self, other):
                print("compared")

        print(torch.nn.Sequential(Metric())(torch.ones(1)).item())
        """,
        f"--mode={mode}",
    )
    assert done.stdout == "1.0\n", done.stderr


ARRAYS = {
    "torch": "import torch; x = torch.ones(2) * 2; state = [x, torch.nn.Linear(2, 2)]; state[1](x)",
    "tensorflow": "import tensorflow as tf; x = tf.ones(2) * 2; state = [x, tf.Variable(x)]; state[1].assign_add(x)",
    "jax": "import jax; x = jax.numpy.ones(2) * 2; state = [x, jax.random.key(0)]",
}


@pytest.mark.parametrize("framework", ARRAYS)
def test_our_notes_on_the_programs_objects_stay_out_of_pickles(run, framework):
    check = "import copy, pickle; print(b'opscope' in pickle.dumps([state, copy.deepcopy(state)]))"
    done = run(f"{ARRAYS[framework]}\n{check}", framework=framework)
    assert done.stdout == "False\n", done.stderr
