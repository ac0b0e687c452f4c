"""Each command, on a real recording."""

import re
import shlex

import numpy as np
import pytest

import opscope
from reading.programs import Recorded

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 4


@pytest.fixture
def grid(detector):
    return detector.name("grid =", "sub:0")


@pytest.fixture
def log(detector):
    return detector.name("torch.log", "log", "encode")


def names(rows):
    return [row["name"] for row in rows]


def test_lt_finds_non_finite_tensors_in_order(detector, log):
    first, *rest = detector.json("lt -f has_inf_or_nan")
    expected = {"name": f"{log}:0", "op": "log", "step": 3, "rank": 0, "phase": "forward", "module": None}
    expected |= {"file": str(detector.script), "line": detector.line("torch.log"), "library_frame": None}
    expected |= {"dtype": "float32", "shape": [2, 2], "nan": 0, "pos_inf": 0, "neg_inf": 1}
    assert first.items() >= expected.items()
    assert (first["min"], first["max"]) == pytest.approx((np.log(0.5), np.log(2)))
    assert rest and {row["step"] for row in rest} == {3}
    assert f"{log}:0" not in names(detector.json("lt -f has_inf_or_nan -fenn encode"))


def test_lt_narrows_by_name_op_and_scope(detector):
    assert names(detector.json("lt -t addmm --step 1")) == ["body/addmm:0", "head/addmm:0"]
    assert detector.json("lt -n addmm") == [], "a regex matches from the start"
    assert {(row["module"], row["phase"]) for row in detector.json("lt --module head --phase backward")} == {
        ("head", "backward")
    }
    assert detector.text("lt -n nothing") == "No tensors match."


@pytest.mark.parametrize(("order", "key"), [("dump_size", "size"), ("op_type", "op"), ("tensor_name", "name")])
def test_lt_sorts(detector, order, key):
    keys = [row[key] for row in detector.json(f"lt -s {order} -r")]
    assert keys == sorted(keys, reverse=True) and len(set(keys)) > 3


def test_lt_is_limited_and_says_how_to_get_the_rest(detector):
    total = len(detector.json("lt"))
    assert detector.text("lt").endswith(f"… {total - 100} more of {total} tensors; --limit N or --all shows more.")
    assert len(detector.text("lt --all").splitlines()) == total + 1
    assert len(detector.json("lt --limit 7")) == 7


def test_lt_takes_filters_from_a_file(detector, grid, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import opscope\n"
        "opscope.add_tensor_filter('has_19', lambda info, value: value is not None and (value == 19).any())\n"
        "opscope.add_tensor_filter('careless', lambda info, value: value.any())\n"
    )
    assert names(detector.json(f"lt --filters {tmp_path}/mine.py -f has_19")) == [grid]
    with pytest.raises(opscope.OpscopeError, match="None as it was not kept"):
        detector.text("lt -f careless")


@pytest.mark.parametrize("slicing", ["[1]", "[-1, 1:, ::-2]", "[..., -1]", "[0, 0, 0]", "[:0]"])
def test_pt_slices_as_numpy_does(detector, grid, slicing, tmp_path):
    detector.text(f"pt {grid}{slicing} -s -w {tmp_path}/part.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "part.npy"), eval(f"GRID{slicing}"), strict=True)


def test_pt_highlights_and_summarises(detector, grid):
    text = detector.text(f"pt {grid} -r [[-inf, -3], [19, 19]] -s")
    assert re.findall(r"\*(-?[\d.]+)", text) == ["-4.0", "-3.0", "19.0"]
    assert "Highlighted 3 of 24 elements" in text and "Histogram" in text
    statistics = detector.json(f"pt {grid}")["values"]["statistics"]
    assert [statistics[key] for key in ("negative", "zero", "positive", "mean")] == [4, 1, 19, 7.5]
    assert [each["count"] for each in statistics["histogram"]] == np.histogram(GRID, 10)[0].tolist()


def test_pt_shortens_a_large_tensor(detector):
    wide = detector.name("wide =", "add:0")
    short = detector.text(f"pt {wide}")
    assert "5999.5" in short and "3000.5" not in short and "-a prints all" in short
    assert "3000.5" in detector.text(f"pt {wide} -a")


def test_pt_prints_the_evidence_of_a_birth_without_a_watch(detector, log):
    assert detector.json(f"pt {log}")["values"]["array"][1][1] == "-Infinity"
    assert "Not finite at [1, 1]" in detector.text(f"pt {log}")


def test_pt_names_the_watch_that_would_keep_a_value(detector):
    text = detector.text("pt head/addmm:0[0]")
    watch = shlex.split(text.partition("--watch")[2])[0]
    assert "min " in text
    assert [name for name in opscope.open(detector.path).names() if re.match(watch, name)] == ["head/addmm:0"]


def test_a_name_means_the_step_asked_for_else_the_faults_else_the_last(detector):
    asked = ["body/addmm:0 --step 1", "body/addmm:0", "SGD/add:0"]
    assert [detector.json(f"pt {words}")["step"] for words in asked] == [1, 3, 4]


def test_pf_lists_and_prints_a_steps_inputs(detector):
    assert [(row["feed"], row["op"]) for row in detector.json("pf --step 2")] == [
        ("input0", "mul"),
        (None, "lift_fresh"),
    ]
    assert detector.json("pf input0[0] --step 2")["values"]["array"] == [2, 2, 2, 2]
    assert "input0" in detector.text("pf")


def test_ev(detector, grid, tmp_path):
    assert detector.text(f"ev np.sum(`{grid}`[0] > 0) * 2") == "14"
    assert detector.json(f"ev `{grid}`[0, 0] > -3")["result"] == [False, False, True, True]
    assert detector.text(f"ev `{grid}`.shape") == "(2, 3, 4)"
    detector.text(f'ev "-`{grid}`" -w {tmp_path}/out > {tmp_path}/said')
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), -GRID)
    assert "-19.0" in (tmp_path / "said").read_text()


def test_statistics_survive_extreme_values(detector):
    statistics = detector.json("ev np.array([1.7e308, -1.7e308, np.nan, 5e-324])")["values"]["statistics"]
    assert (statistics["nan"], statistics["mean"], sum(each["count"] for each in statistics["histogram"])) == (1, 0, 3)
    assert "Histogram" in detector.text("ev np.array([1, np.nextafter(1, 2)]) -s")


def test_ni(detector, grid):
    info = detector.json(f"ni {detector.name('top, where', 'max')}")
    assert [output["dtype"] for output in info["outputs"]] == ["float32", "int64"]
    assert (info["attributes"], names(info["producers"]["branches"])) == ({"dim": 2}, [grid])

    brief, full = detector.text("ni body/addmm"), detector.text("ni body/addmm -a -d -t")
    assert "Net/tanh:0" in brief and "Traceback" not in brief
    assert "Dumps (5)" in full and "steps 0-4" in full


def test_ni_and_ps_show_the_frameworks_source(fresh_detector):
    full = fresh_detector.text("ni body/addmm -a -d -t")
    assert full.index("loss = (model(") < full.index("return self.head(") < full.index("F.linear(")
    assert "-b 401 goes on" in fresh_detector.text("ps modules/module.py")


def test_ni_of_a_gradient_shows_both_stacks(detector):
    info = detector.json("ni body/addmm/grad/mm")
    assert info["forward"] == "body/addmm"
    assert info["traceback"][0]["line"] == detector.line("loss = (")
    assert info["run_traceback"][0]["line"] == detector.line("loss.backward")


def test_li_and_lo(detector, log):
    div, magnitude = detector.name("ratio =", "div:0", "encode"), detector.name("width =", "abs:0")
    assert names(detector.json(f"li {log}")["branches"]) == [div]
    tree = detector.json(f"li {log} -r")["branches"]
    assert [(row["depth"], row["event"]["op"]) for row in tree] == [(1, "div"), (2, "abs"), (3, "lift_fresh")]
    assert names(detector.json(f"lo {magnitude} -r -d 2")["branches"]) == [div, f"{log}:0"]
    assert f"  └─ [abs] {magnitude}" in detector.text(f"li {log} -r -t")


def test_a_tree_expands_each_op_once_and_says_where_it_stops(detector):
    rows = detector.json("li head/addmm -r -d 1000")["branches"]
    expanded = [row["seq"] for row in rows if not row["repeated"]]
    assert len(expanded) == len(set(expanded)) < len(rows)
    assert "only the nearest 5 rows" in detector.text("li head/addmm -r --limit 5")
    detector.text("config set graph_recursion_depth 2")
    assert "stopped at depth 2" in detector.text("li head/addmm -r")


def test_ps_credits_every_frame_of_the_snapshot(detector, log):
    source = detector.json("ps train.py")
    lines = {line["line"]: line for line in source["lines"]}
    inner, caller = lines[detector.line("torch.log")], lines[detector.line("loss = (")]
    assert source["file"] == str(detector.script) and "edited" not in lines[max(lines)]["text"]
    assert (inner["ops"], inner["health"]) == ([f"{log}:0"], "inf") and inner["max"] == pytest.approx(np.log(2))
    assert {f"{log}:0", "body/addmm:0", "body/addmm/grad/mm:0"} < set(caller["ops"])
    assert lines[detector.line("model = Net")]["health"] == "finite"
    assert lines[1] | {"ops": [], "health": None} == lines[1]
    assert "body/addmm:0" in {name for line in detector.json("ps modules/linear.py")["lines"] for name in line["ops"]}


def test_ps_flags(detector, log):
    at = detector.line("torch.log")
    first = detector.json(f"ps train.py -t -b {at} --step 1")["lines"][0]
    assert (first["line"], first["ops"], first["health"]) == (at, [f"{log}:0"], "finite")

    at = detector.line("loss = (")
    whole, capped = (detector.json(f"ps train.py -b {at} {cap}")["lines"][0] for cap in ("", "-m 1"))
    assert (capped["ops"], capped["omitted"]) == ([f"{log}:0"], len(whole["ops"]) - 1)
    assert f"… {capped['omitted']} more ops" in detector.text(f"ps train.py -b {at} -m 1")


def test_ls_puts_the_users_files_first(detector):
    first, *rest = detector.json("ls")
    assert first["file"] == str(detector.script) and {file["owner"] for file in rest} == {"framework"}
    assert first["tensors"] == len(set(names(detector.json("lt"))))
    assert [file["ops"] for file in detector.json("ls -n encode")] == [2]
    assert "linear.py" in (text := detector.text("ls -p .*linear")) and "train.py" not in text


def test_time_by_op_and_by_line_agree_with_the_events(detector, log):
    at = detector.line("torch.log")
    total = sum(row["duration"] for row in detector.json(f"lt -n {log}"))
    (cost,) = detector.json(f"lp -f .*train --min_lineno {at} --max_lineno {at + 1}")
    assert (cost["name"], cost["runs"], cost["time"]) == (log, 5, total)
    assert f"{total / 1000:.1f} us" in detector.text(
        f"ps train.py --cost_type op_time --time_unit us -b {at} --limit 1"
    )
    times = [cost["time"] for cost in detector.json("lp -s op_time -r -e >0.001us")]
    assert times == sorted(times, reverse=True) and len(times) > 20
    assert detector.text("lp -o [100s, 200s]") == "No timed ops match."


def test_sql(detector):
    query = "SELECT step, loss, sum(step) OVER () AS total FROM steps WHERE step > 2 AND step < 4"
    assert detector.json(f"sql {query}") == [{"step": 3, "loss": "Infinity", "total": 3}]
    assert "more than 100 rows" in detector.text("sql FROM events")
    assert "events" in detector.text("sql SHOW TABLES")


@pytest.mark.parametrize(
    "query",
    [
        "COPY (SELECT 1) TO '{}/opscope.json'",
        "SELECT 1; COPY (SELECT 1) TO '{}/new.csv'",
        "EXPLAIN ANALYZE COPY (SELECT 1) TO '{}/new.csv'",
        "FROM enable_logging(storage = 'file', storage_path = '{}/log')",
        "DROP VIEW events",
    ],
)
def test_sql_cannot_write(detector, query):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in detector.path.rglob("*")}

    before = contents()
    with pytest.raises(opscope.OpscopeError):
        opscope.open(detector.path).sql(query.format(str(detector.path).replace("'", "''")))
    assert contents() == before


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("pt body/admm:0", "did you mean body/addmm:0"),
        ("ni tanh", "did you mean Net/tanh:0"),
        ("ni body/addmm --step 9", "it is in steps 0 to 4"),
        ("pt body/addmm:0 -n 1", "from 0 to 0"),
        ("pt body/addmm:0[1:2:3:4]", "is not a slice"),
        ("pt body/addmm:0[exit()]", "is not a slice"),
        ("pt body/addmm:0[1", "does not end in ]"),
        ("pt head/addmm:0[2]", "does not fit the shape [2, 2]"),
        ("pt head/addmm:0 -w out.npy", "--watch"),
        ("pt body/addmm:0 -r [2,1]", "is not [low,high]"),
        ("pf input", "did you mean input0"),
        ("ev `head/addmm:0` + 1", "--watch"),
        ("ev 1 / 0", "ZeroDivisionError"),
        ("lt -n (", "is not a regular expression"),
        ("lt -n 'a b", "is not closed"),
        ("lt -f has_nan", "did you mean has_inf_or_nan"),
        ("lt --rank 2", "its ranks are 0"),
        ("lt > /no/such/folder/file", "cannot write"),
        ("lp -e soon", "is not a span of time"),
        ("ps trian.py", "did you mean train.py"),
        ("ps rain.py", "no source file"),
        ("ps train.py -b 999", "the file ends at"),
        ("sql SELECT nope FROM events", "nope"),
        ("config set mouse_mode maybe", "true or false"),
        ("list_tensor", "did you mean list_tensors"),
    ],
)
def test_bad_input_is_one_clear_line(detector, line, said):
    with pytest.raises(opscope.OpscopeError, match=re.escape(said)) as caught:
        detector.text(line)
    assert "\n" not in str(caught.value)


def test_a_name_that_ran_twice_in_a_step(record):
    import torch

    def program():
        for count in range(1026):
            torch.full((1,), float(count))

    recording = record(program, watch=".*full_1023")
    shared, name = Recorded(None, recording.path), recording.names()[-1]
    assert [shared.json(f"pt {name} -n {number}")["values"]["array"] for number in (0, 2)] == [[1023], [1025]]
    assert "-n 2 of 3 runs" in shared.text(f"pt {name}")
    assert shared.text(f"ev (`{name}[1]` - `{name}[0]`).item()") == "1.0"
