"""Completion in real shells, and progress in a real terminal."""

import re
import shutil
import subprocess

import pexpect
import pytest
from harness import ENVIRONMENT, OPSCOPE, cli, execute
from reading.test_terminal import in_terminal

COMPLETED = {
    "opscope repo": "opscope report",
    "opscope report my_r": "opscope report my_run/",
    "opscope report my_run --no-v": "opscope report my_run --no-values",
    "opscope list_tensors my_run --phase ba": "opscope list_tensors my_run --phase backward",
    "opscope run --keep-going tr": "opscope run --keep-going train.py",
}
SHELLS = {"bash": (["--norc", "--noprofile"], ""), "zsh": (["-f"], "autoload -Uz compinit; compinit -u -D; ")}


@pytest.fixture
def script_for(tmp_path):
    (tmp_path / "my_run").mkdir()
    (tmp_path / "train.py").touch()

    def write(shell):
        if not shutil.which(shell):
            pytest.skip(f"there is no {shell}")
        (tmp_path / "script").write_text(cli("completion", shell).stdout)

    return write


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes(shell, script_for, tmp_path):
    script_for(shell)
    flags, setup = SHELLS[shell]
    with pexpect.spawn(
        shell, flags, cwd=tmp_path, env=ENVIRONMENT | {"HOME": str(tmp_path)}, encoding="utf-8"
    ) as child:
        child.delaybeforesend = None
        child.sendline(f"""{setup}eval "$(cat script)"; opscope() {{ echo "<opscope $*>"; }}; echo ready$?""")
        child.expect("ready0")
        for typed, whole in COMPLETED.items():
            child.sendline(f"{typed}\t")
            child.expect(r"<(opscope [^$>]*)>")
            assert child.match[1].rstrip("/") == whole.rstrip("/")
        child.sendline("exit")
        child.expect(pexpect.EOF)


def test_fish_completes(script_for, tmp_path):
    script_for("fish")
    program = "source script; " + "; ".join(f"complete -C '{typed}'" for typed in COMPLETED)
    done = execute("fish", "--no-config", "-c", program, cwd=tmp_path, env={"HOME": str(tmp_path)})
    assert [line.split()[0] for line in done.stdout.splitlines()] == [whole.split()[-1] for whole in COMPLETED.values()]


def test_a_long_read_shows_progress_only_to_someone_who_is_watching(runs):
    slow = ["ev", runs / "fault", "__import__('time').sleep(1.5) or 6 * 7"]
    piped = subprocess.Popen([OPSCOPE, *slow], stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=ENVIRONMENT)
    watched, as_json, quick = in_terminal(*slow), in_terminal(*slow, "--json"), in_terminal("version")

    _, progress, rest = watched.read().rpartition("opscope ev: reading")
    assert progress and re.search(r"\x1b\[2K.*42", rest, re.DOTALL)
    assert "reading" not in as_json.read() + quick.read()
    assert piped.communicate()[1] == b""
