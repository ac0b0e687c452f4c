"""The processes that a recorded program starts."""

import socket
import subprocess
import sys

import pytest
from harness import ENVIRONMENT, OPSCOPE, QUICK_COMPILING, execute, fork, line_of, write_script
from launched import FAULTY_LINE, PROGRAMS, TRAIN, answer_in, born, parts

both_modes = pytest.mark.parametrize("mode", ["trace", "guard"])
IMPORTS = f"""
        import multiprocessing, os, subprocess, sys, torch
        sys.path.insert(0, {str(PROGRAMS)!r})
        from train import train"""


@both_modes
@pytest.mark.parametrize("offsets", [[2.0, 3.0, 4.0], [2.0, 0.5, 4.0]], ids=["healthy", "faulty"])
def test_a_pool_gives_all_its_results_and_its_fault(run, mode, offsets):
    source = f"""{IMPORTS}
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=2) as pool:
            print(pool.map(train, {offsets}, chunksize=1))
    """
    done = run(source, "--mode", mode)
    answer = answer_in(done.recording)

    assert (done.stdout, answer["gaps"]) == (f"{offsets}\n", []), done.stderr
    assert (done.status, answer["verdict"]) == ((3, "fault") if 0.5 in offsets else (0, "healthy"))
    assert not answer["origin"] or answer["origin"]["line"] == FAULTY_LINE


@both_modes
def test_a_worker_that_is_terminated_while_it_waits_has_finished(run, mode):
    source = f"""{IMPORTS}
        context = multiprocessing.get_context("fork")
        trained = context.Event()
        worker = context.Process(target=lambda: (train(2.0), trained.set(), context.Event().wait()))
        worker.start()
        trained.wait()
        worker.terminate()
        worker.join()
        print(worker.exitcode)
    """
    done = run(source, "--mode", mode)

    assert (done.stdout, answer_in(done.recording)["verdict"]) == ("-15\n", "healthy"), done.stderr


@both_modes
def test_workers_that_prepare_data_leave_nothing(run, mode):
    source = f"""{IMPORTS}
        def prepare(value):
            return torch.full((2,), value).log().nan_to_num().tolist()
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return torch.nn.Linear(1, 1)(torch.zeros(1).log()).detach().nan_to_num()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(prepare, [-1.0]))
        print(len(list(torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="fork"))))
        train(2.0)
    """
    done = run(source, "--mode", mode)

    assert (done.status, done.stdout, done.stderr.count("\n")) == (0, "[[0.0, 0.0]]\n2\n", 2), done.stderr
    assert (parts(done.recording), answer_in(done.recording)["verdict"]) == (["attempt-0.rank-0"], "healthy")


def test_a_worker_that_calls_no_module_is_held_to_the_same_rules(run):
    source = f"""{IMPORTS}
        def score(shift):
            return (torch.ones(2, 2) @ torch.ones(2) + shift).log().mean().item()
        train(2.0)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(score, [-9.0])
    """
    done = run(source)

    assert (done.status, born(done.recording)[1]) == (3, line_of(done.script, ".log()"))


def test_a_subprocess_with_an_environment_of_its_own_is_stopped(run):
    source = f"""{IMPORTS}
        print([name for name in os.environ if "OPSCOPE_LAUNCH" in name])
        own = {{name: os.environ[name] for name in ["PYTHONPATH"] if name in os.environ}}
        subprocess.run([sys.executable, {str(TRAIN)!r}, "0.5"], env=own, check=True, capture_output=True)
    """
    done = run(source)

    assert (done.status, done.stdout, "returned non-zero exit status 3" in done.stderr) == (3, "[]\n", True)
    assert born(done.recording) == ("train.py", FAULTY_LINE, 2)


def test_a_spawned_worker_that_imports_its_framework_late_and_fails(run):
    source = f"""
        import multiprocessing, sys
        def trial():
            sys.path.insert(0, {str(PROGRAMS)!r})
            from train import train
            train(2.0)
            raise KeyError("its own")
        if __name__ == "__main__":
            (worker := multiprocessing.get_context("spawn").Process(target=trial)).start()
            worker.join()
            print(worker.exitcode)
    """
    done = run(source)

    assert (done.status, done.stdout, "opscope/" in done.stderr.partition("opscope: ")[0]) == (0, "1\n", False)
    assert "ended in an exception (KeyError: 'its own')" in answer_in(done.recording)["summary"]


def test_a_blocks_children_are_recorded_unless_they_record_themselves_or_come_after_it(tmp_path):
    source = f"""{IMPORTS}
        import opscope
        def in_child(function):
            (child := multiprocessing.get_context("fork").Process(target=function)).start()
            child.join()
        def by_itself():
            with opscope.record("own"):
                train(2.0)
        with opscope.record("block"):
            in_child(by_itself)
            in_child(lambda: train(0.5))
        in_child(lambda: train(1.0))
    """
    status, _, stderr = fork("torch", [write_script(tmp_path, source, "parent.py")], tmp_path)

    assert (status, stderr.count("It was born"), born(tmp_path / "block")) == (0, 1, ("train.py", FAULTY_LINE, 2))
    assert (len(parts(tmp_path / "block")), len(parts(tmp_path / "own"))) == (2, 1)


@pytest.mark.thorough
@pytest.mark.torch
def test_a_fork_server_from_before_the_block(tmp_path):
    source = f"""{IMPORTS}
        import opscope
        def in_child(offset):
            (child := multiprocessing.get_context("forkserver").Process(target=train, args=[offset])).start()
            child.join()
        if __name__ == "__main__":
            in_child(1.0)
            with opscope.record("block"):
                in_child(0.5)
    """
    done = execute(sys.executable, write_script(tmp_path, source, "parent.py"), cwd=tmp_path)

    assert (done.stderr.count("log of a negative"), born(tmp_path / "block")) == (1, ("train.py", FAULTY_LINE, 2))


@pytest.mark.jax
@pytest.mark.parametrize(
    ("program", "scale"),
    [([], 0.0), *(pytest.param(*rest, marks=pytest.mark.thorough) for rest in [([], 2), (["--", sys.executable], 0)])],
)
def test_a_jax_process_takes_its_rank_from_initialize(tmp_path, program, scale):
    script = PROGRAMS / "jax_process.py"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    commands = [[OPSCOPE, "run", "-o", tmp_path / "job", *program, script, port, number, scale] for number in (1, 0)]
    options = {"stderr": subprocess.PIPE, "text": True, "env": ENVIRONMENT | QUICK_COMPILING}
    processes = [subprocess.Popen(list(map(str, command)), **options) for command in commands]
    printed = "".join(process.communicate(timeout=300)[1] for process in processes)
    answer = answer_in(tmp_path / "job")

    assert [process.returncode for process in processes] == [0 if scale else 3] * 2, printed
    if scale:
        assert ("on 2 ranks" in answer["summary"], printed.count("Healthy")) == (True, 1)
    else:
        assert [answer["origin"][key] for key in ("rank", "line", "step")] == [1, line_of(script, "# the fault"), 2]
        assert [gap for gap in answer["gaps"] if "cannot be retried" not in gap] == []
