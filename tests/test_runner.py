"""`opscope run` against `python` itself, and how it ends a program."""

import signal
import subprocess
import sys
import zipapp

import pexpect
import pytest
from harness import CASES, ENVIRONMENT, OPSCOPE, cli, execute, fork, line_of, run_preloaded, run_script, write_script

SELF_PORTRAIT = """
    import os, sys
    print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__))
    print(sorted(globals()), sys.modules["__main__"].__dict__ is globals(), sys.stdin.read())
"""
ARGUMENTS = ["-o", "--help", "--", "two words", "-m", "--steps=1"]
FAULTY = """
    import torch
    weight = torch.zeros(2, requires_grad=True)
    def train():
        weight.log().sum().backward()
        torch.optim.SGD([weight], lr=0.1).step()
"""


def assert_runs_like_python(folder, *command, **options):
    plain = execute(sys.executable, *command, cwd=folder, **options)
    ours = cli("run", *command, cwd=folder, **options)
    assert (ours.stdout, ours.returncode) == (plain.stdout, plain.returncode)
    assert ours.stderr.partition("opscope: ")[0] == plain.stderr
    return plain


@pytest.mark.parametrize(
    "target", [["app/tool.py"], ["link.py"], ["-m", "app.tool"], ["-m", "app"], ["app"], ["app.pyz"]]
)
def test_the_program_sees_what_python_shows_it(target, tmp_path):
    folder = tmp_path / "my prøject"
    (folder / "app").mkdir(parents=True)
    write_script(folder / "app", SELF_PORTRAIT, "__main__.py")
    (folder / "link.py").symlink_to(write_script(folder / "app", SELF_PORTRAIT, "tool.py"))
    zipapp.create_archive(folder / "app", folder / "app.pyz")

    assert "typed in" in assert_runs_like_python(folder, *target, *ARGUMENTS, input="typed in").stdout


@pytest.mark.parametrize(
    "source",
    [
        "import sys; sys.exit(7)",
        "import sys; sys.exit('no data')",
        "def broken(:",
        "try:\n    1 / 0\nexcept Exception as error:\n    raise KeyError('x') from error",
        "import sys\nsys.excepthook = lambda *info: print(info[1])\nraise ValueError('hooked')",
        "raise KeyboardInterrupt",
        "import atexit, threading, time\natexit.register(print, 'last')\n"
        "threading.Thread(target=lambda: (time.sleep(0.2), print('late'))).start()",
        "import os, sys\nif os.fork():\n    os.wait()\nprint('both')",
        "import os, sys\nos.chdir('/')\nsys.stderr.close()",
        "import sys\nprint([name for name in ('numpy', 'pyarrow', 'torch') if name in sys.modules])",
    ],
)
def test_it_ends_as_under_python(source, tmp_path):
    assert_runs_like_python(tmp_path, write_script(tmp_path, source))


def test_a_traceback_through_the_framework_has_none_of_our_frames_and_no_reader_or_thread_shows(tmp_path):
    source = """
        import sys, threading, torch
        x = torch.ones(1, requires_grad=True)
        print({"duckdb", "rich", "textual"} & set(sys.modules), threading.active_count())
        thread = threading.Thread(target=lambda: torch.ones(2) @ torch.ones(3))
        thread.start()
        thread.join()
        try:
            torch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(3))
        finally:
            x.exp().add_(1).backward()
    """
    plain = assert_runs_like_python(tmp_path, write_script(tmp_path, source))
    assert (plain.stdout, plain.stderr.count("RuntimeError")) == ("set() 1\n", 3)


def test_spawned_workers_can_import_the_script(run):
    done = run("""
        import torch
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return torch.full((2,), float(index))
        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn")
            print([batch.sum().item() for batch in loader])
    """)
    assert (done.stdout, done.json("why")["verdict"]) == ("[0.0, 2.0]\n", "healthy")


def test_ctrl_c_interrupts_the_program_and_closes_the_recording(tmp_path):
    script = write_script(tmp_path, "import torch\nprint('up', flush=True)\nwhile True: torch.ones(2).exp()")
    command = [OPSCOPE, "run", "-o", tmp_path / "recording", script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        stderr = process.communicate()[1]

    assert process.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in stderr
    assert "opscope/" not in stderr.partition("opscope: ")[0]
    assert cli("why", tmp_path / "recording").returncode == 4


def test_the_stop_passes_handlers_but_lets_the_program_clean_up(tmp_path):
    ending = """
    log = open("log.txt", "w")
    log.write("unflushed")
    try:
        train()
    except Exception:
        print("caught")
    finally:
        print("cleaned", torch.ones(2).sum().item())
    print("went on")
    """
    done = run_script(write_script(tmp_path, FAULTY + ending), tmp_path / "recording", cwd=tmp_path)
    assert (done.status, done.stdout) == (3, "cleaned 2.0\n")
    assert (done.script.parent / "log.txt").read_text() == "unflushed"


def test_the_snapshot_is_the_source_that_ran_though_it_is_edited_before_its_first_op(run, tmp_path):
    write_script(tmp_path, "def score(x):\n    return x.log().item()", "metrics.py")
    done = run("""
        import pathlib, torch, metrics
        torch.nn.Linear(1, 1)(torch.ones(1))
        pathlib.Path("metrics.py").write_text("# rewritten\\n" * 9)
        metrics.score(torch.zeros(1))
    """)
    assert "return x.log().item()" in done.stderr


def test_harm_in_a_thread_stops_the_program_quietly(run):
    done = run(
        FAULTY
        + """
    import threading
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    torch.ones(1)
    print("went on")
    """
    )
    assert (done.status, done.stdout) == (3, "")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("waiting", ["main", "feeder"])
def test_a_stop_does_not_leave_the_other_end_of_a_queue_waiting(waiting, run):
    done = run(
        FAULTY
        + f"""
    import queue, threading
    batches = queue.Queue()
    ours, theirs = (batches.get, train) if {waiting == "main"} else (train, batches.get)
    threading.Thread(target=theirs).start()
    ours()
    """
    )
    assert (done.status, "Traceback" in done.stderr) == (3, False)


def test_keep_going_runs_to_the_end_and_reports_the_first_fault(tmp_path):
    script = CASES / "torch" / "torch_box_log.py"
    run = run_preloaded(script, tmp_path / "recording", "--keep-going")

    assert run.stdout == fork("torch", [script], tmp_path)[1]
    origin = run.json("why")["origin"]
    assert (run.status, origin["line"], origin["step"]) == (3, 15, 6)


def test_a_read_out_is_reported_without_stopping(run):
    done = run("import torch\nprint((torch.zeros(1) / 0).item())\nprint('went on')")
    assert (done.status, done.stdout, done.json("why")["origin"]["line"]) == (3, "nan\nwent on\n", 2)


def test_harm_that_cannot_be_explained_exits_4(run):
    done = run("""
        import ctypes, torch
        weight = torch.ones(2, requires_grad=True)
        ctypes.c_float.from_address(weight.data_ptr()).value = float("nan")
        (weight * 2).sum().backward()
    """)
    answer = done.json("why")
    assert (done.status, answer["verdict"], answer["origin"]) == (4, "unknown", None)
    assert "no recorded op wrote it" in done.stderr


@pytest.mark.parametrize(("newline", "encoding"), [("\r\n", "utf-8-sig"), ("\n", "latin-1"), ("\r", "utf-8")])
def test_the_answer_needs_neither_the_source_nor_the_framework(newline, encoding, tmp_path):
    lines = [f"# coding: {encoding.removesuffix('-sig')}", "import torch", "\f", "if True:"]
    lines += ["\tgröße = 'ééé'; print(torch.log(torch.zeros(1)).item())  # \x1b[31m[bold]"]
    script = tmp_path / "it's [a] tráin.py"
    script.write_bytes(newline.join(lines).encode(encoding))
    run = run_preloaded(script, tmp_path / "rec [1] * 'x'=y")
    script.unlink()
    write_script(tmp_path, "raise ImportError('no framework here')", "torch.py")

    why = cli("why", run.recording, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})

    assert why.returncode == 3
    assert why.stdout in run.stderr
    source, carets = why.stdout.splitlines()[3:5]
    assert source[carets.index("^") : carets.rindex("^") + 1] == "torch.log(torch.zeros(1))"
    assert source.endswith("# \\x1b[31m[bold]")


@pytest.mark.parametrize(("environment", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_the_answer_is_in_colour_and_wrapped_on_a_terminal(environment, is_coloured, tmp_path):
    source = """
        import torch
        x = torch.full((), 99.0, requires_grad=True)
        torch.where(x > 0, x, x.exp()).backward()
        x.grad.item()
    """
    command = ["run", str(write_script(tmp_path, source))]
    env = ENVIRONMENT | {"TERM": "xterm-256color"} | environment
    screen = pexpect.spawn(
        OPSCOPE, command, cwd=tmp_path, env=env, dimensions=(24, 70), encoding="utf-8", timeout=120
    ).read()

    assert ("\x1b[1;31m" in screen) == is_coloured
    (first,) = [line for line in screen.splitlines() if "overflow in exp" in line]
    assert "unselected" in screen
    assert "unselected" not in first


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "needs a SCRIPT"),
        (["missing.py"], "missing.py does not exist"),
        (["-m", "no_such_module"], "no module named"),
        (["--keep", "train.py"], "--keep"),
        (["--steps", "5", "train.py"], "A:B"),
        (["--steps", "5:5", "train.py"], "empty"),
        (["--watch", "(", "train.py"], "regular expression"),
        (["--max-disk", "lots", "train.py"], "such as 500MB"),
        (["--detail", "all", "train.py"], "--detail"),
        (["--mode", "fast", "train.py"], "invalid choice"),
        (["--"], "needs a SCRIPT"),
        (["--", "no-such-command", "train.py"], "no-such-command was not found"),
        (["--", "missing.py"], "missing.py does not exist"),
        (["sh", "train.py"], "opscope run -- sh"),
        (["-o", "s3://bucket/run", "train.py"], "cannot record into the URL s3://bucket/run"),
        (["-o", "gs://bucket/run", "--", "sh"], "cannot record into the URL"),
        (["-o", ".", "train.py"], "not empty"),
        (["-o", "train.py/inside", "train.py"], "cannot record into"),
    ],
)
def test_bad_usage_gets_one_line_and_runs_nothing(arguments, cause, tmp_path):
    write_script(tmp_path, "print('ran')")
    done = cli("run", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_a_recording_is_never_overwritten_and_the_newest_is_taken(tmp_path):
    for name in ("first.py", "second.py"):
        cli("run", write_script(tmp_path, "pass", name), cwd=tmp_path)
    first = next((tmp_path / "opscope-runs").glob("*first"))

    again = cli("run", "-o", first, "second.py", cwd=tmp_path)
    newest = cli("ri", "opscope-runs", cwd=tmp_path)

    assert (again.returncode, "already holds a recording" in again.stderr) == (2, True)
    assert "first.py" in cli("ri", first).stdout
    assert "second.py" in newest.stdout
    assert "second" in newest.stderr


def test_ranks_join_one_folder(tmp_path):
    script = write_script(tmp_path, "import os, torch\nprint((torch.ones(1) * int(os.environ['RANK'])).log().item())")
    runs = [run_preloaded(script, tmp_path / "job", env={"RANK": rank, "WORLD_SIZE": "2"}) for rank in "10"]

    assert [run.status for run in runs] == [0, 3]
    assert runs[0].json("ri")["ranks"] == [0, 1]
    assert (runs[0].json("why")["origin"]["rank"], line_of(script, ".log()")) == (0, 2)
