"""The commands as processes: one-shot, from standard input, at a pause, and in a real terminal."""

import json
import re
import subprocess
import sys

import pexpect
import pytest
from harness import ENVIRONMENT, OPSCOPE, cli, execute, strict_json


@pytest.fixture
def pause(tmp_path):
    file = tmp_path / "pause.json"
    file.write_text(json.dumps({"reason": "big passed", "tensor": "body/addmm:0", "step": 1, "filters": ["big"]}))
    return file


def in_terminal(*words, **variables):
    environment = {name: value for name, value in ENVIRONMENT.items() if "COLOR" not in name}
    environment |= {"TERM": "xterm-256color", **variables}
    return pexpect.spawn(
        OPSCOPE, list(map(str, words)), env=environment, dimensions=(24, 80), encoding="utf-8", timeout=120
    )


def test_one_shot_is_the_same_as_the_prompt(detector):
    done = cli("print_feed", detector.path, "--step", "2", "input0[0]", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    assert strict_json(done.stdout) == detector.json("pf input0[0] --step 2")


@pytest.mark.parametrize("words", [("lt", "-n", "("), ("pt",), ("lt", "--ste", "1"), ("lx",), ("pdb",)])
def test_bad_usage_is_one_line_and_status_2(detector, words):
    done = cli(words[0], detector.path, *words[1:])
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_help_imports_nothing_heavy():
    done = execute(sys.executable, "-X", "importtime", "-m", "opscope", "--help")
    assert "list_tensors" in done.stdout and "inspect" in done.stdout
    assert not re.search(r"\| +(numpy|pyarrow|duckdb|rich|textual|torch)\b", done.stderr)
    assert "--tensor_filter" in cli("help", "lt").stdout
    assert cli("version").stdout == cli("--version").stdout


def test_a_closed_pipe_is_quiet(detector):
    with subprocess.Popen(
        [OPSCOPE, "lt", detector.path, "--all"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


def test_recorded_text_does_not_act_on_a_terminal(detector):
    coloured = in_terminal("ps", detector.path, "train.py").read()
    assert re.findall(r"\x1b\[[\d;]*m", coloured) and not re.search(r"\x07|\x1b(?!\[[\d;]*m)", coloured)
    bare = in_terminal("ps", detector.path, "train.py", NO_COLOR="1").read()
    assert "\x1b" not in bare and r"[bold red]Not markup[/] \x1b]0;title\x07" in bare


def test_standard_input(detector, tmp_path):
    lines = f"lt -t tanh > {tmp_path}/out.txt\n\nnonsense\nrun\nver\nquit\nri\n"
    done = cli("inspect", detector.path, input=lines)
    assert done.returncode == 0
    assert done.stdout.startswith((tmp_path / "out.txt").read_text() + "opscope ") and "Net/tanh:0" in done.stdout
    assert "Framework" not in done.stdout
    unknown, not_live = done.stderr.splitlines()
    assert "nonsense" in unknown and "needs a live program" in not_live


@pytest.mark.slow
def test_pauses_share_standard_input_and_read_only_their_own_lines(detector, pause, tmp_path):
    (tmp_path / "typed").write_text("run -f small\nr -t 3 -f big\npdb\nexit\n")
    reason, answers = pause.read_text(), []
    with open(tmp_path / "typed") as typed:
        for _ in range(4):
            pause.write_text(reason)
            done = cli("inspect", detector.path, "--paused", pause, stdin=typed)
            assert done.returncode == 0 and "big passed" in done.stdout
            answers.append(json.loads(pause.read_text()))
    assert answers[0] == {"action": "run", "times": 3, "filter": "big"}
    assert [answer["action"] for answer in answers[1:]] == ["pdb", "exit", "detach"]


@pytest.mark.slow
def test_the_ui_in_a_real_terminal(detector, pause):
    child = in_terminal("inspect", detector.path, "--paused", pause)
    awaited = ["big passed", "tensors of step 3"]  # two panes, which may be painted in either order
    while awaited:
        del awaited[child.expect(awaited)]
    child.send("ri\r")
    child.expect("Framework")
    child.send("run -f step=7\r")
    child.expect(pexpect.EOF)
    child.close()
    assert child.exitstatus == 0
    assert json.loads(pause.read_text()) == {"action": "run", "times": 1, "filter": "step=7"}
