"""No credential reaches a recording's description, or anything that is made from a recording."""

import json
import re
import shutil
from pathlib import Path

import pytest
from harness import cli, fork, run_preloaded, write_script

import opscope
from opscope.formats.debug_info import DebugInfo

GIVEN, WRITTEN, INHERITED = (f"FAKE_{place}_{6 * 7}" for place in ("GIVEN", "WRITTEN", "INHERITED"))
PROGRAM = f"""
    import sys, torch
    API_KEY = "{WRITTEN}"
    print(sys.argv[2])
    def loss(x, password):
        return dict(secret="é{WRITTEN}", value=(x * float(sys.argv[3])).log())["value"].sum()
    loss(torch.ones(2, requires_grad=True), password="{WRITTEN}").backward()
"""


def is_clean(text):
    return "FAKE_" not in text


def output(*arguments):
    _, stdout, stderr = fork("torch", ["opscope", *arguments], ".")
    return stdout + stderr


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    script = write_script(folder, PROGRAM)
    script.chmod(0o600)
    return run_preloaded(script, folder / "rec", arguments=["--hf_token", GIVEN, "0"])


def test_the_program_gets_its_arguments_and_the_recording_does_not(faulty):
    facts = json.loads((faulty.recording / "attempt-0.rank-0/process.json").read_text())

    assert (faulty.status, faulty.stdout) == (3, f"{GIVEN}\n")
    assert (facts["command"][1:], facts["command_masked"]) == (["--hf_token", "***", "0"], True)
    assert faulty.json("ri")["command_masked"]


def test_a_private_script_gives_a_private_recording(faulty):
    paths = [faulty.recording, *faulty.recording.rglob("*")]
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o700, 0o600}


def test_the_answer_is_masked_and_underlines_the_right_columns(faulty):
    lines = faulty.stderr.splitlines()
    (at,) = [at for at, line in enumerate(lines) if "dict(secret=" in line]

    assert is_clean(faulty.stderr)
    assert "".join(a for a, b in zip(lines[at], lines[at + 1], strict=False) if b == "^") == (
        "(x * float(sys.argv[3])).log()"
    )


@pytest.mark.parametrize("options", [[], ["--no-values"]])
def test_a_report_is_masked(faulty, tmp_path, options):
    output("report", faulty.recording, "-o", tmp_path / "r.html", *options)
    page = (tmp_path / "r.html").read_text()

    assert is_clean(page)
    assert "API_KEY" in page and "--hf_token" in page
    assert "(x * float(sys.argv[3])).log()" in [
        re.sub("<.*?>", "", mark) for mark in re.findall("<mark>.*?</mark>", page)
    ]
    assert (tmp_path / "r.html").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize("command", [["why"], ["ri"], ["ps", "train.py"], ["ni", "loss@5/log:0", "-t"]])
def test_commands_are_masked(faulty, command, form):
    text = output(command[0], faulty.recording, *command[1:], *form)
    assert is_clean(text)
    assert "***" in text


def test_a_notebook_is_masked(faulty):
    recording = opscope.open(faulty.recording)
    for shown in (recording._repr_html_(), recording.why()._repr_html_(), repr(recording.why())):
        assert is_clean(shown) and "secret" in shown


def test_exports_are_masked(faulty, tmp_path):
    recording = opscope.open(faulty.recording)
    recording.export(tmp_path / "dump")
    written = b"".join(path.read_bytes() for path in (tmp_path / "dump").iterdir()).decode(errors="replace")
    info = DebugInfo({"node": [("train.py", 1, "f", f'f(password="{WRITTEN}")')]}).to_bytes().decode(errors="replace")

    assert is_clean(written) and 'API_KEY = "***' in written
    assert is_clean(info) and 'password="***' in info
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "dump", *tmp_path.glob("dump/*"))} == {0o700, 0o600}


def test_a_diff_is_masked(faulty, tmp_path):
    other = run_preloaded(faulty.script, tmp_path / "other", arguments=["--hf_token", GIVEN + "B", "1"])

    text = output("diff", faulty.recording, other.recording, "-o", tmp_path / "d.html")
    text += output("diff", faulty.recording, other.recording, "--json")

    assert is_clean(text + (tmp_path / "d.html").read_text())
    assert 'secret="***' in text


def test_the_attributes_of_an_op_are_masked(record):
    import torch

    recording = record(lambda: torch._assert_async(torch.ones(1), f"see host/?token={WRITTEN}&page=1"))
    (name,) = [name for name in recording.names() if "assert" in name]

    assert "see host/?token=***&page=1" in recording.op(name).attributes.values()


def test_sql_gives_the_source_as_it_is(faulty):
    assert WRITTEN in str(opscope.open(faulty.recording).table("files")["text"].to_pylist())


def test_an_error_that_repeats_a_credential_is_masked(run):
    source = f"""
        import os, sys
        password = "{WRITTEN}"
        raise ValueError(f"refused {{sys.argv[2]}}, {{password}}, {{os.environ['X_TOKEN']}} at step 3")
    """
    done = run(source, arguments=["--api-key", GIVEN], env={"X_TOKEN": INHERITED})
    facts = json.loads((done.recording / "attempt-0.rank-0/process.json").read_text())

    assert facts["error"] == "ValueError: refused ***, ***, *** at step 3"


def test_the_command_of_an_alarm_is_masked(run):
    source = """
        from opscope.capture.alarms import raise_alarm
        from opscope.capture.session import Session
        raise_alarm(Session.active, "NaN reached the loss", "nothing was replayed", stops=True)
    """
    done = run(source, "--mode", "guard", arguments=["--password", f"it's {GIVEN}"])

    assert is_clean(done.stderr + (done.recording / "attempt-0.rank-0/process.json").read_text())
    assert done.json("why")["remedy"].endswith("train.py --password '***'")


def test_record_masks_the_arguments_of_its_process(tmp_path):
    script = write_script(tmp_path, "import opscope, sys\nwith opscope.record('rec'): print(sys.argv[1])")

    _, stdout, _ = fork("torch", [script, f"wandb.api_key={GIVEN}"], tmp_path)

    assert GIVEN in stdout
    assert json.loads((tmp_path / "rec/attempt-0.rank-0/process.json").read_text())["command"][1] == "wandb.api_key=***"


def test_spawned_ranks_get_the_real_arguments(run):
    source = """
        import sys, torch
        def work(rank):
            print(sys.argv[2], torch.ones(1).item(), flush=True)
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    done = run(source, arguments=["--token", GIVEN])
    descriptions = [path.read_text() for path in done.recording.glob("*/process.json")]

    assert (done.stdout.count(GIVEN), len(descriptions)) == (2, 3)
    assert all(is_clean(text) and json.loads(text)["command_masked"] for text in descriptions)


def test_what_travels_from_an_earlier_recording_is_masked(tmp_path):
    recording = shutil.copytree(Path(__file__).parents[1] / "format_1/torch", tmp_path / "old")
    description = recording / "attempt-0.rank-0/process.json"
    facts = {"command": ["train.py", "--token", GIVEN], "ending": "exception", "error": f"KeyError: {GIVEN}"}
    description.write_text(json.dumps(json.loads(description.read_text()) | facts))

    cli("report", recording, "-o", tmp_path / "r.html")
    info = opscope.open(recording).run_info()

    assert is_clean((tmp_path / "r.html").read_text())
    assert (info.command, info.command_masked, info.error) == (["train.py", "--token", "***"], True, "KeyError: ***")
