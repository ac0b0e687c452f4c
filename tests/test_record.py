"""`opscope.record()` in a script and in a notebook."""

import gc
import multiprocessing
import sys
import threading

import pytest
import torch
from harness import execute, write_script

import opscope


def patched_names():
    owners = (torch, torch.Tensor, torch.nn.Module, torch.autograd, torch.optim.Optimizer, threading.Thread)
    return [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]


def test_a_fault_leaves_the_block_with_the_answer_and_every_hook_is_removed(tmp_path):
    weight, reached = torch.zeros(1, requires_grad=True), []
    optimizer = torch.optim.SGD([weight])  # imports more of PyTorch, which changes these classes by itself
    before = patched_names()

    with pytest.raises(opscope.Fault, match="log of zero") as raised, opscope.record(tmp_path) as recording:
        weight.log().backward()
        optimizer.step()
        reached.append("after")

    assert (reached, raised.value.path) == ([], recording.path)
    assert patched_names() == before
    assert torch._C._len_torch_dispatch_stack() == 0
    assert opscope.open(tmp_path).run_info().complete


def test_with_keep_going_the_answer_is_printed_at_the_end(tmp_path, capsys):
    with opscope.record(tmp_path, keep_going=True):
        torch.zeros(1, requires_grad=True).log().backward()
    assert "log of zero" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("status", "message"), [(0, "the program was stopped. See: opscope why"), (1, r"gave no answer \(exit status 1")]
)
def test_a_stop_is_a_fault_even_if_why_has_nothing_to_say(tmp_path, monkeypatch, status, message):
    monkeypatch.setattr("opscope.runner.answer.python_running", lambda _: ["-c", f"raise SystemExit({status})"])
    with pytest.raises(opscope.Fault, match=message), opscope.record(tmp_path):
        torch.zeros(1, requires_grad=True).log().backward()


def test_bad_options_are_refused_before_anything_is_made(tmp_path):
    with pytest.raises(opscope.OpscopeError, match="A:B"):
        opscope.record(tmp_path / "recording", steps="ten")
    assert list(tmp_path.iterdir()) == []


def test_a_thread_older_than_the_recording_is_a_gap(record):
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and torch.nn.Linear(1, 1)(torch.ones(1)))
    thread.start()
    answer = record(lambda: (torch.ones(1), go.set(), thread.join())).why()
    assert (answer.verdict, "thread" in answer.summary) == ("unknown", True)


def test_markers_do_nothing_without_a_recording_and_record_joins_a_run(run):
    done = run("""
        import opscope, torch
        with opscope.record("inner") as recording, opscope.allow():
            print(torch.zeros(1).log().item(), recording.path.name)
    """)
    assert (done.status, done.stdout) == (0, "-inf recording0\n")
    with opscope.allow():
        assert opscope.step() is None


def test_notebook_cells_are_snapshotted(tmp_path):
    script = write_script(
        tmp_path,
        r"""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import opscope, torch\ndef entropy(p):\n    return -(p * p.log()).sum()")
        shell.run_cell("with opscope.record('recording'):\n    entropy(torch.zeros(2, requires_grad=True)).backward()")
        """,
    )
    shown = execute(sys.executable, script, cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)}).stdout

    answer = opscope.open(tmp_path / "recording").why()
    assert "log of zero" in shown
    assert (answer.origin.line, answer.source[0].lines) == (3, ["    return -(p * p.log()).sum()"])


def test_callbacks_hear_of_each_op_watched_value_and_step(record):
    heard = []
    model = torch.nn.Linear(1, 1)

    def program():
        for step in range(2):
            loss = model(torch.full((1, 1), float(step)).neg()).sum()
            loss.backward()
            loss.item()

    def on_step(step):
        model(torch.ones(1)).cos()
        heard.append(("step", step))

    ops = []
    recording = record(
        program,
        watch=".*/neg",
        on_op=ops.append,
        on_value=lambda info, value: heard.append((info.step, value.tolist())),
        on_step=on_step,
    )

    assert heard == [(0, [[0]]), ("step", 0), (1, [[-1]]), ("step", 1)]
    assert [(op.step, op.outputs) for op in ops if op.op == "item"] == [(0, []), (1, [])]
    assert [(op.name, op.outputs[0].shape) for op in ops if op.op == "addmm"] == [("Linear/addmm", [1, 1])] * 2
    assert "cos" not in {op.op for op in ops}
    assert recording.run_info().steps == 2


def test_what_a_callback_raises_reaches_the_program(tmp_path):
    with pytest.raises(ZeroDivisionError), opscope.record(tmp_path, on_op=lambda op: 1 / 0):
        torch.ones(1)


def test_a_forked_worker_survives_a_recording_that_its_parent_has_read(record):
    cycle = [record(lambda: torch.ones(1))]
    cycle[0].why()
    cycle.append(cycle)
    worker = multiprocessing.get_context("fork").Process(target=gc.collect)
    del cycle
    worker.start()
    worker.join()
    assert worker.exitcode == 0
