"""`--break`, with commands from a pipe and in a real terminal."""

import pexpect
from harness import ENVIRONMENT, OPSCOPE, write_script

TRAINING = """
    import opscope, torch
    opscope.add_tensor_filter("sevens", lambda info, value: value is not None and value.size and (value == 7).all())
    weight = torch.ones(1, requires_grad=True)
    for step in range(10):
        x = torch.full((1,), float(step))
        (weight / (x - 8)).sum().backward()
        torch.optim.SGD([weight], 0).step()
        print("done", step, flush=True)
"""


def pauses(stderr):
    return [
        word for line in stderr.splitlines() if "Paused" in line for word in line.rstrip(".").split() if word.isdigit()
    ]


def test_run_goes_on_by_steps_or_to_a_filter_and_exit_ends_the_program(run):
    done = run(TRAINING, "--break", "step=1", input="run\nrun -t 3\nrun -f sevens\nexit\n")

    assert pauses(done.stderr) == ["1", "2", "5", "7"]
    assert done.stdout.split()[1::2] == list("0123456")
    assert (done.status, done.json("why")["verdict"]) == (1, "unknown")


def test_a_break_on_the_fault_shows_the_answer_and_the_frame_and_does_not_stop(run):
    done = run(TRAINING, "--break", "fault", input="why\npdb\np ('local', step, x * 2)\nc\nrun -t 99\n")

    assert done.stderr.count("division by zero") == 2
    assert "('local', 8, tensor([16.]))" in done.stderr
    assert (done.status, done.stdout.split()[-1]) == (3, "9")


def test_at_the_end_of_input_the_program_goes_on_as_without_breakpoints(run):
    done = run(TRAINING, "--break", "has_inf_or_nan", "--break", "sevns", input="")

    assert pauses(done.stderr) == ["8"]
    assert "did you mean sevens" in done.stderr
    assert (done.status, done.stdout.split()[-1]) == (3, "7")


def test_on_a_terminal_the_pause_opens_the_inspector(tmp_path):
    command = ["run", "--break", "step=3", str(write_script(tmp_path, TRAINING))]
    env = ENVIRONMENT | {"TERM": "xterm-256color"}
    program = pexpect.spawn(OPSCOPE, command, cwd=tmp_path, env=env, dimensions=(24, 80), encoding="utf-8", timeout=120)

    program.expect("step 3 began")
    assert "done 3" not in program.before
    program.send("run -t 99\r")
    program.expect("done 7")
    program.expect("division by zero")
    program.read()
    assert program.wait() == 3
