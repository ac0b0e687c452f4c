"""`opscope check` as a command, and the other ways to its findings."""

import pytest
from harness import cli, fork, line_of, write_script

import opscope
from checks.manual import START, example

pytestmark = pytest.mark.torch
CUT = example("gradient_cut")
TRAINING = "for xb, yb in batches:\n    update(F.cross_entropy(head(body(xb)), yb))\n"


def test_a_finding_is_in_the_answer_the_api_and_the_inspector_and_changes_no_verdict(check):
    done, answer = check(CUT)
    (finding,) = opscope.open(done.recording).findings()

    assert (done.status, answer["verdict"]) == (3, "healthy")
    assert (finding.id, finding.certainty, finding.line) == ("gradient_cut", "certain", line_of(done.script, "detach"))
    assert "0.weight and 0.bias got no gradient" in finding.text and finding.text in done.stderr
    assert done.json("why")["findings"] == answer["findings"]
    status, shown, _ = fork("torch", ["opscope", "inspect", done.recording], ".", input="why\n")
    assert status == 0 and finding.text in shown


def test_a_plain_run_has_no_findings_and_records_no_fact_for_them(run):
    done = run(CUT)
    recording = opscope.open(done.recording)

    assert (done.status, recording.findings(), recording.why().checks) == (0, [], [])
    assert [len(recording.table(name)) for name in ("weights", "readings", "modes")] == [0, 0, 0]


def test_a_suspected_finding_leaves_the_status_alone(check):
    done, answer = check(example("wrong_mode"))

    assert (done.status, [own["certainty"] for own in answer["findings"]]) == (0, ["suspected"])


@pytest.mark.parametrize(
    ("comment", "is_silent"),
    [
        ("# opscope: ignore[gradient_cut]", True),
        ("#OpScope:ignore[ Dead_Units, GRADIENT-CUT ] né", True),
        ("# opscope: ignore[dead_units]", False),
    ],
)
def test_a_comment_silences_the_kinds_that_it_names(comment, is_silent, check, tmp_path):
    script = tmp_path / "my train.py"
    script.write_bytes(f"{CUT.rstrip()}  {comment}\n".replace("\n", "\r\n").encode())
    done, answer = check(script)

    assert (done.status, len(answer["findings"])) == ((0, 0) if is_silent else (3, 1))
    assert ("Comments silence 1 finding: gradient_cut." in done.stderr) == is_silent


def test_stop_after_ends_the_program_as_an_exit_does(check):
    loop = (
        "try:\n    for step in range(10**9):\n        update(F.cross_entropy(head(body(x)), y))\n        last = step\n"
    )
    done, answer = check(START + loop + "finally:\n    print(last)\n", "--stop-after", "12")

    assert (done.status, done.stdout, answer["verdict"], done.json("ri")["steps"]) == (0, "11\n", "healthy", 12)
    assert all(own["looked"] for own in answer["checks"]) and "No findings. Checked: gradient_cut, " in done.stderr


def test_a_run_too_short_to_judge_says_what_it_did_not_check(check):
    done, answer = check(CUT, "--stop-after", "2")
    unchecked = {own["id"] for own in answer["checks"] if not own["looked"]}

    assert answer["findings"] == [] and {"gradient_cut", "dead_units", "loss_spike"} <= unchecked
    assert "Not checked: gradient_cut" in done.stderr


def test_a_fault_still_stops_the_program_and_the_findings_come_with_it(check):
    done, answer = check(CUT + "update(head(body(x).detach()).mul(0).log().sum())  # born\nprint('went on')\n")

    assert (done.status, done.stdout, answer["origin"]["line"]) == (3, "", line_of(done.script, "born"))
    assert [own["id"] for own in answer["findings"]] == ["gradient_cut"]


def test_a_long_run_is_read_in_part_and_still_shows_its_last_evaluation(check, monkeypatch):
    done, answer = check(example("wrong_mode").replace("in batches:", "in batches * 4:"))
    monkeypatch.setattr("opscope.analysis.training.loading._MOST_EVENTS", 1500)
    again = opscope.open(done.recording).why()

    assert [own.line for own in again.findings] == [own["line"] for own in answer["findings"]] != []
    assert all(own.looked for own in again.checks)


def test_the_results_are_those_of_the_plain_run(check, tmp_path, tap):
    source = START + "body.append(nn.Dropout(0.3))\n" + TRAINING + "print(head.weight.tolist(), torch.rand(1).item())\n"
    done, _ = check(source)

    assert done.stdout == fork("torch", [str(done.script)], tmp_path)[1] != ""


@pytest.mark.parametrize(
    ("options", "message"), [(["--mode", "guard"], "guard mode"), (["--stop-after", "0"], "above zero")]
)
def test_bad_options_get_one_line(options, message, tmp_path):
    done = cli("check", *options, write_script(tmp_path, "print('ran')"), cwd=tmp_path)

    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr


def test_pytest_fails_a_test_on_a_certain_finding_and_lists_a_suspected_one(tmp_path):
    programs = {"cut": CUT, "sound": START + TRAINING, "mode": example("wrong_mode")}
    for name, source in programs.items():
        write_script(tmp_path, source, f"{name}.py")
    write_script(tmp_path, "".join(f"def test_{name}(): import {name}\n" for name in programs), "test_model.py")
    runner = write_script(tmp_path, "import sys, pytest; sys.exit(int(pytest.main()))", "run_tests.py")
    status, stdout, _ = fork(
        "torch", [str(runner), "--opscope=check", "test_model.py", "-p", "no:cacheprovider"], tmp_path
    )

    assert status == 1 and "1 failed, 2 passed" in stdout and "gradient_cut (certain) at cut.py" in stdout
    assert "opscope suspects in test_model.py::test_mode, wrong_mode at mode.py" in stdout


def test_a_bad_gradient_gets_the_answer_that_run_gives(check, run):
    source = START + "update((head(body(x)) * 0).sqrt().sum())\n"
    _, answer = check(source)

    assert (answer["verdict"], answer["summary"]) == ("fault", opscope.open(run(source).recording).why().summary)
