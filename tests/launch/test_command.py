"""`opscope run -- COMMAND`, and the start-up hook by which its processes are recorded."""

import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pexpect
import pytest
from harness import ENVIRONMENT, OPSCOPE, cli, execute, line_of, write_script
from launched import FAULTY_LINE, PROGRAMS, PYTHON, TRAIN, answer_in, born, parts

import opscope

PORTRAIT = """
    import sys
    print(sys.path, sys.argv, sys.stdin.read(), getattr(sys, "customized", None), "sitecustomize" in sys.modules)
    print({"multiprocessing", "numpy", "threading", "wrapt", "json"} & set(sys.modules))
    sys.exit(7)
"""


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """One in which nothing is installed."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    return folder / "bin" / "python"


def without_opscope(folder):
    """The installed packages, less opscope and what only it needs."""
    (own := folder / "packages").mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(("opscope", "wrapt", "pyarrow", "google", "duckdb", "rich")):
            (own / package.name).symlink_to(package)
    return own


def run_command(folder, *command, options=(), **process_options):
    return cli("run", "-o", folder / "recording", *options, "--", *command, cwd=folder, **process_options)


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize("has_sitecustomize", [True, False])
def test_a_process_that_runs_no_model_cannot_tell_and_leaves_nothing(
    tmp_path, bare_python, is_installed, has_sitecustomize
):
    (tmp_path / "site").mkdir()
    if has_sitecustomize:
        write_script(tmp_path / "site", "import sys; sys.customized = True", "sitecustomize.py")
    command = [sys.executable if is_installed else bare_python, write_script(tmp_path, PORTRAIT), "--", "-o"]
    search_path = os.pathsep.join([str(tmp_path / "site"), *filter(None, [ENVIRONMENT.get("PYTHONPATH")])])
    given = {"input": "typed in", "env": {"PYTHONPATH": search_path}}

    plain, ours = execute(*command, **given), run_command(tmp_path, *command, **given)

    assert (ours.stdout, ours.returncode) == (plain.stdout, 7)
    assert (ours.stderr.count("\n"), "no process under the command was seen" in ours.stderr) == (1, True)
    assert (parts(tmp_path / "recording"), answer_in(tmp_path / "recording")["verdict"]) == ([], "unknown")


@pytest.mark.torch
def test_a_shell_script_that_sets_its_own_path_and_goes_on_after_a_fault(tmp_path):
    prepare = write_script(tmp_path, "import torch; print(torch.ones(2).log().sum().item())", "prepare.py")
    source = f"""
        export PYTHONPATH={Path(opscope.__file__).parent.parent}
        {PYTHON} {prepare}
        {PYTHON} {TRAIN} 0.5 9; echo status $?
        {PYTHON} {TRAIN} 2
    """
    done = run_command(tmp_path, "sh", write_script(tmp_path, source, "sweep.sh"))
    recording = tmp_path / "recording"

    assert (done.returncode, done.stdout) == (3, "0.0\nstatus 3\ntrained 2.0\n"), done.stderr
    assert (born(recording), len(parts(recording))) == (("train.py", FAULTY_LINE, 2), 2)
    assert (done.stderr.count("It was born"), "Traceback" in done.stderr) == (1, False)
    assert f"Attempt 0 ran: {TRAIN} 0.5 9" in (recording / "answer.txt").read_text()
    assert (recording / "answer.txt").read_text() in done.stderr
    assert f"Attempt 1  {TRAIN} 2 (the program finished)" in cli("ri", recording).stdout
    assert cli("lt", recording).stdout.split()[:2] == ["Attempt", "Step"]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("mode", "ranks"),
    [("trace", 1), pytest.param("guard", 1, marks=pytest.mark.thorough), pytest.param("guard", 2, id="torchrun")],
)
def test_a_launcher_leaves_nothing_and_its_job_is_answered_once(tmp_path, mode, ranks):
    script, tools = PROGRAMS / "accelerated.py", Path(sys.executable).parent
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    torchrun = [tools / "torchrun", "--nproc-per-node", 2, *rendezvous]
    launcher = [tools / "accelerate", "launch", "--cpu"] if ranks == 1 else torchrun
    variables = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "HF_HOME": str(tmp_path)}
    done = run_command(tmp_path, *launcher, script, options=["--mode", mode], env=variables)

    assert (done.returncode, done.stderr.count("It was born")) == (3, 1), done.stderr
    assert born(tmp_path / "recording") == (script.name, line_of(script, "# the fault"), 2)
    assert answer_in(tmp_path / "recording")["origin"]["rank"] == ranks - 1
    assert parts(tmp_path / "recording") == [f"attempt-0.rank-{rank}" for rank in range(ranks)]


@pytest.mark.torch
def test_a_job_that_outlives_its_command_answers_for_itself_though_its_python_lacks_opscope(tmp_path, bare_python):
    """As after sbatch, in a project's own environment."""
    os.mkfifo(tmp_path / "go")
    job = (
        f"(cat go; PYTHONPATH=$PYTHONPATH:{without_opscope(tmp_path)} {bare_python} {TRAIN} 0.5; echo >go) >log 2>&1 &"
    )

    done = run_command(tmp_path, "sh", "-c", job)
    execute("sh", "-c", "echo >go; cat go", cwd=tmp_path)

    assert (done.returncode, (tmp_path / "log").read_text().count("It was born")) == (0, 1)
    assert born(tmp_path / "recording") == ("train.py", FAULTY_LINE, 2)


@pytest.mark.torch
def test_in_a_notebook_a_stop_ends_only_its_cell(tmp_path):
    cells = [f"import sys; sys.path.insert(0, {str(PROGRAMS)!r}); from train import train", "train(0.5)", "train(1.0)"]
    source = f"""
        from IPython.core.interactiveshell import InteractiveShell
        for cell in {[*cells, "print(train(2.0))"]}:
            InteractiveShell.instance().run_cell(cell, store_history=True)
    """
    done = run_command(tmp_path, sys.executable, write_script(tmp_path, source, "kernel.py"), env={"IPYTHONDIR": "."})

    assert (done.returncode, done.stdout.splitlines()[-1], len(parts(tmp_path / "recording"))) == (3, "2.0", 3)
    # Each in its cell, and the first again as the command ends.
    assert [done.stderr.count(f"log of {what}") for what in ("a negative number", "zero")] == [2, 1]
    assert "There was harm in attempt 1 too" in done.stderr
    assert born(tmp_path / "recording") == ("train.py", FAULTY_LINE, 2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_is_passed_on_and_so_is_a_death_by_it(tmp_path, number):
    source = "import signal, time; signal.signal(2, signal.SIG_DFL); print(flush=True); time.sleep(600)"
    command = [OPSCOPE, "run", "--", sys.executable, "-c", source]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(number)

    assert process.returncode == -number


COUNTS_SIGNALS = """
    import signal, time
    heard = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: heard.append(1))
    print("up", flush=True)
    while not heard:
        time.sleep(0.01)
    time.sleep(0.5)
    print("heard", len(heard))
"""


@pytest.mark.parametrize(
    "send",
    [pexpect.spawn.sendintr, lambda it: os.killpg(it.pid, signal.SIGTERM), lambda it: os.kill(it.pid, signal.SIGINT)],
    ids=["keyboard", "group", "opscope alone"],
)
def test_a_signal_reaches_the_command_once(tmp_path, send):
    command = ["run", "--", sys.executable, str(write_script(tmp_path, COUNTS_SIGNALS))]
    terminal = pexpect.spawn(OPSCOPE, command, cwd=tmp_path, env=ENVIRONMENT, encoding="utf-8", timeout=120)
    terminal.expect("up")
    send(terminal)

    assert "heard 1" in terminal.read()


@pytest.mark.torch
@pytest.mark.parametrize("loses", ["PYTHONPATH", pytest.param("variable", marks=pytest.mark.thorough)])
def test_a_process_that_is_out_of_reach_does_not_pass_in_silence(tmp_path, bare_python, loses):
    words, advice = {
        "PYTHONPATH": ([f"PYTHONPATH={without_opscope(tmp_path)}", bare_python], "with PYTHONPATH replaced"),
        "variable": (["-i", sys.executable], "without the variable"),
    }[loses]
    done = run_command(tmp_path, "env", *words, "-c", "import time, torch; time.sleep(1)")

    assert (done.returncode, advice in done.stderr) == (4, True), done.stderr


@pytest.mark.torch
def test_a_script_that_becomes_another_program(tmp_path):
    source = f"import os, sys; os.execlp(sys.executable, sys.executable, {str(TRAIN)!r}, '0.5')"
    done = cli("run", "-o", tmp_path / "recording", write_script(tmp_path, source))

    assert (done.returncode, done.stderr.count("It was born"), answer_in(tmp_path / "recording")["gaps"]) == (3, 1, [])


def test_a_folder_is_shared_only_with_a_command_that_is_still_running(tmp_path):
    again = f"{OPSCOPE} run -o recording -- echo second host"
    first, later = run_command(tmp_path, "sh", "-c", again), run_command(tmp_path, "true")

    assert (first.returncode, first.stdout) == (0, "second host\n")
    assert (later.returncode, "already holds a recording" in later.stderr) == (2, True)


@pytest.mark.parametrize("words", [["--local_rank=1", "run"], ["--local-rank=1", "run"], ["run", "--"]])
def test_a_script_gets_the_flag_that_its_launcher_put_first(tmp_path, words):
    write_script(tmp_path, "import sys; print(sys.argv[1:])")
    flags = [word for word in words if "local" in word]

    assert cli(*words, "train.py", "-x", cwd=tmp_path).stdout == f"{[*flags, '-x']}\n"
