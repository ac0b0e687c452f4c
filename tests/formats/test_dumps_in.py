"""tfdbg2 dumps that TensorFlow wrote, against its own reader."""

import asyncio
import sys

import pytest
from harness import cli, execute, strict_json
from reading.test_ui import User

import opscope
from formats.written import PROGRAMS, assert_same_value, marked, users_frame
from opscope.views.ui.app import Inspector

HEALTH_MODES = ("CURT_HEALTH", "CONCISE_HEALTH", "FULL_HEALTH", "FULL_TENSOR")
DTYPES = {1: "float32", 2: "float64", 3: "int32", 9: "int64", 10: "bool", 14: "bfloat16", 19: "float16"}


def assert_same_summary(event, mode, vector):
    if not vector:
        assert event.finite is None
    elif mode == "CURT_HEALTH":
        assert event.finite == (not vector[1])
    elif mode == "CONCISE_HEALTH":
        assert [event.neg_inf, event.pos_inf, event.nan] == vector[2:]
    elif mode == "FULL_HEALTH":
        assert [event.neg_inf, event.pos_inf, event.nan, event.zeros] == [*vector[5:8], vector[9]]
        assert event.dtype == DTYPES[vector[2]] and event.shape == (
            [vector[4]] * int(vector[3]) if vector[3] < 2 else None
        )
    else:
        rank = int(vector[2])
        assert (event.dtype, event.finite, len(event.shape)) == (DTYPES[vector[1]], None, rank)
        assert event.shape[-6:] == vector[4 : 4 + rank]


@pytest.mark.parametrize("mode", [*HEALTH_MODES, "NO_TENSOR", "SHAPE"])
def test_every_record_agrees_with_tensorflow(written, mode):
    recording, theirs = written.open(mode), written.expected[mode]
    events = list(recording.events())
    traces = [event for event in events if event.call is not None]
    assert len(traces) > 100
    for event, trace in zip(traces, theirs["traces"], strict=True):
        assert (event.name, event.op, event.file, event.line) == (
            trace["name"],
            trace["op"],
            *users_frame(trace["stack"]),
        )
        if mode == "FULL_TENSOR":
            assert_same_value(recording.value(event), trace["value"])
        else:
            assert_same_summary(event, mode, trace["vector"])
    firsts = [event for event in events if event.call is None and not event.slot]
    for event, ran in zip(firsts, theirs["executions"], strict=True):
        assert (event.op, event.file, event.line) == (ran["op"], *users_frame(ran["stack"]))
        assert [event.device] * bool(ran["devices"]) == ran["devices"][:1]
        for slot, value in enumerate(ran.get("values", ())):
            assert_same_value(recording.value(events[event.seq + slot]), value)
        for slot, vector in enumerate(ran["vectors"] or ()):
            assert_same_summary(events[event.seq + slot], mode, vector)
    stack = [[frame.file, frame.line, frame.function] for frame in recording.stack(traces[-1])]
    assert stack == theirs["traces"][-1]["stack"]
    host, path, lines = theirs["sources"][0]
    assert recording.source_lines(host, path) == lines[:-1]
    info = recording.run_info()
    assert (info.complete, info.steps, info.settings["tfdbg_run_id"]) == (True, 3, theirs["run_id"])


@pytest.mark.parametrize("mode", HEALTH_MODES)
def test_why_walks_back_from_what_leaves_a_function(written, mode):
    answer = written.open(mode).why()
    assert (answer.verdict, answer.origin.op, answer.origin.step) == ("fault", "Log", 2)
    assert (answer.origin.file, answer.origin.line) == marked("branch_after_loop")
    assert "left the function step" in answer.summary and "log of a negative number" in answer.mechanism
    assert [(site.op[:11], site.inferred) for site in answer.path] == [
        ("Log", False),
        ("Sum", True),
        ("__inference", True),
    ]
    assert ["RealDiv" in harm.text for harm in answer.other_harms] == [True]
    assert [element.inputs for element in answer.elements] == [{"input": -1.0}] * (mode == "FULL_TENSOR")


@pytest.mark.parametrize("mode", ["NO_TENSOR", "SHAPE"])
def test_a_mode_without_health_cannot_tell(written, mode):
    answer = written.open(mode).why()
    assert answer.verdict == "unknown" and f"{mode} mode" in answer.summary


def test_verdicts_and_lines(written):
    cases = {name: case for name, case in written.expected.items() if "verdict" in case}
    assert len(cases) > 15
    found, wanted = {}, {}
    for name, case in cases.items():
        answer = written.open(name).why()
        origin = answer.origin
        found[name] = answer.verdict, origin and (origin.file, origin.line, case["step"] is None or origin.step)
        is_fault = case["verdict"] == "fault"
        wanted[name] = case["verdict"], (*marked(name), case["step"] is None or case["step"]) if is_fault else None
        assert bool(answer.gaps) or answer.verdict != "unknown"
    assert found == wanted


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("small_buffer", "circular buffer dropped"),
        ("eager_buffer", "among the dropped records"),
        ("filtered_out", "did not measure the input Sqrt"),
        ("unrecorded_data", "came in with the input x"),
        ("either_branch", "two non-finite values"),
        ("poisoned_state", "does not hold the input gain"),
        ("in_iteration_two", "in iteration 2"),
        ("gradient_of_sqrt", "derivative of Sqrt"),
        ("loss_and_gradient", "log of zero"),
        ("masked_row_values", "fully masked softmax"),
    ],
)
def test_the_answer_gives_its_reason(written, name, words):
    assert words in written.prompt(name).text("why")


def test_a_session_under_tfdbg2_has_a_step_for_each_run(written):
    origin = written.open("session_under_tfdbg2").why().origin
    assert (origin.file, origin.line, origin.step) == (*marked("session_under_tfdbg2", "write_files.py"), 2)


def test_inferred_edges_are_labelled(written):
    prompt = written.prompt("FULL_HEALTH")
    rows = [(row["name"], row["inferred"]) for row in prompt.json("li Sum_1 -d 3")["branches"]]
    assert rows == [("cond/Log:0", True), ("cond/Log/while:0", False), ("while/sub:0", True), ("Const_1:0", False)]
    assert "(inferred) Sum_1:0" in prompt.text("lo cond/Log") and "cond/Identity:0" in prompt.text("lo cond/Log")
    (argument, _) = prompt.json("li mul")["branches"]
    assert (argument["event"]["op"], argument["event"]["step"], argument["inferred"]) == ("Mul", 2, True)


def test_an_op_without_a_trace_can_be_inspected(written):
    prompt = written.prompt("FULL_HEALTH")
    loop = prompt.json("ni while")
    assert (loop["op"], loop["graph"], loop["finite"], len(loop["outputs"])) == ("While", "step", None, 6)
    assert "mul:0" in [row["name"] for row in loop["producers"]["branches"]]
    assert "no run is recorded" in prompt.text("ni while -a -d -t")
    assert "while:0" not in [row["name"] for row in prompt.json("lt")]


def test_every_command_reads_a_dump(written):
    prompt = written.prompt("FULL_TENSOR")
    line = marked("branch_after_loop")[1]
    assert prompt.json("pt cond/Log/while:0[:2]")["values"]["array"] == [-1, 1]
    assert prompt.json("ev `cond/Log/while:0`.sum()")["result"] == 3
    assert prompt.json("ps faults.py")["lines"][line - 1]["non_finite"] == {"cond/Log:0": "nan"}
    assert str(PROGRAMS / "faults.py") in [entry["file"] for entry in prompt.json("ls") if entry["owner"] == "user"]
    assert prompt.json("lt -f has_inf_or_nan")[0]["name"] == "cond/Log:0"
    assert prompt.json("sql SELECT count(*) AS n FROM events WHERE NOT finite") == [{"n": 4}]
    assert prompt.json("locate cond/Log")[0]["line"] == line
    assert (prompt.json("lp"), prompt.json("pf"), prompt.json("ri")["framework"]) == ([], [], "tensorflow")
    (joined,) = prompt.json("lt -t StringJoin")
    assert r"'\x1b[2Jtext'" in prompt.text(f"pt {joined['name']} -s")
    assert "FULL_TENSOR" in written.prompt("FULL_HEALTH").text("pt cond/Log:0")


def test_the_inspector_opens_on_the_fault(written):
    async def look():
        app = Inspector(written.open("FULL_HEALTH"))
        async with app.run_test(size=(160, 40)) as pilot:
            await User(pilot).wait()
            return app.export_screenshot().replace("&#160;", " ")

    screen = asyncio.run(look())
    assert "FAULT" in screen and "NaN left the function step" in screen


def test_reading_needs_no_tensorflow_and_writes_nothing(written):
    def state():
        return {path: path.stat().st_mtime_ns for path in (dump, *dump.iterdir())}

    dump = written.folder / "FULL_HEALTH"
    before = state()
    without = "import sys; sys.modules.update(tensorflow=None, keras=None); from opscope.cli import main; exit(main())"
    done = execute(sys.executable, "-c", without, "why", dump, "--json")
    assert (done.returncode, strict_json(done.stdout)["origin"]["name"]) == (3, "cond/Log:0")
    assert state() == before
    assert written.expected["models"]["origin_beside_tensorflow"] == "cond/Log:0"


def test_a_folder_of_dumps_gives_the_newest(written, tmp_path):
    written.copy("masks", tmp_path)
    done = cli("why", tmp_path)
    assert (done.returncode, done.stderr) == (0, f"opscope: reading the newest recording, {tmp_path / 'masks'}\n")
    assert opscope.open(tmp_path).path == tmp_path / "masks"
