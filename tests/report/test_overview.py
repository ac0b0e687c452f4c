"""What a report says, and what it leaves out."""

import dataclasses
import html
import json
import pickle
import re
import shutil

import numpy as np
import pytest
from harness import line_of
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from reading.programs import Recorded
from spoilt.spoilers import edit, edit_facts

import opscope
from opscope.analysis import wording
from opscope.analysis.overview.heat import heat_map
from opscope.recording.layout import claim_part
from opscope.recording.summary import Summary
from opscope.recording.writer import Writer
from opscope.views.report import highlight
from opscope.views.report.pages import diff_page, report_page
from report.conftest import PROGRAMS

SECRETS = re.compile(r"731|6\.59")  # the secret, and its logarithm


def without_source(page):
    """The program itself spells the secret out, and a digest or an id may hold any digits."""
    noise = r'sha256-[^&]*|(id|href|data-(ops|stack))="[^"]*"|#\w+|<div><dt>(Started|Command|Settings|Options).*'
    return re.sub(f'SECRET = <i class="n">731.25|{noise}', "", page)


def test_masks_and_zeros_are_not_near_a_limit(runs):
    overview = opscope.open(runs / "masks").overview()
    over, under = overview.overflow[0], overview.underflow[0]
    assert (over.frame.line, over.magnitude, over.step) == (line_of(PROGRAMS, "to overflow"), 30000, 2)
    assert over.room == 65504 / 30000 and overview.overflow[1].magnitude < 100
    assert (under.frame.line, under.step) == (line_of(PROGRAMS, "to underflow"), 0) and 0 < under.room < 1
    assert [point.value for point in overview.whole.curves[0].points] == pytest.approx([25000, 27500, 30000], 1e-3)
    assert overview.whole.bad_steps == [] and overview.whole.dtype == "float16"
    (listing,) = (listing for listing in overview.listings if listing.file == str(PROGRAMS))
    masks = [line.magnitude for line in listing.lines if listing.text[line.number - 1].endswith("# mask")]
    assert len(masks) == 3 and max(masks) <= 12


def test_a_counter_is_no_magnitude_and_what_was_measured_once_is_no_chart(runs):
    recording = opscope.open(runs / "counted")
    overview = recording.overview()
    counter = next(iter(recording.tensors(name="Adam/add:0", step=4)))
    assert counter.min == counter.max == 5
    assert max(row.magnitude for row in overview.overflow) == pytest.approx(2.5, 0.01)
    assert overview.underflow and all(row.magnitude <= 1 for row in overview.underflow)
    assert {chart.title: chart.steps for chart in overview.modules}["Tanh"] == [2]
    page = report_page(recording).text
    assert "<th><code>Tanh</code></th>" in page and "<b><code>(optimizer)</code></b>" in page


def test_the_origin_has_its_history_and_its_elements(fault):
    overview = fault.overview()
    result, inputs = overview.origin.curves
    assert [point.bad for point in result.points] == [False, False, False, True]
    assert [point.value for point in inputs.points] == [731.25] * 4
    made, read = overview.heat_maps
    assert np.argwhere(made.neg_inf).tolist() == np.argwhere(read.blamed).tolist() == [[1, 2]]
    assert read.cells.tolist() == [[731.25] * 3, [731.25, 731.25, 0]]


def test_without_values_no_value_is_anywhere(runs, fault, fault_page, tmp_path):
    done = Recorded(PROGRAMS, fault.path, fault).json(f"report -o {tmp_path / 'page.html'} --no-values")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert done["bytes"] == len(page.encode()) and not done["values"]
    assert SECRETS.search(without_source(fault_page.read_text("utf-8")))
    assert "input[1, 2] = … gave -inf (1 of 6 elements)" in page and "Tensor values are left out" in page

    sound, failed = opscope.open(runs / "sound"), opscope.open(runs / "exception")
    assert "731.25" in failed.why().summary
    others = [report_page(failed, values=False), diff_page(sound, fault, values=False)]
    for text in (page, *(other.text for other in others)):
        assert "<image" not in text and not SECRETS.search(re.sub("<svg.*?</svg>", "", without_source(text)))


@given(st.floats(-1e308, 1e308), st.integers(0, 10**6))
def test_a_value_is_blanked_only_while_that_is_asked_for(value, count):
    with wording.values_blanked():
        assert {wording.number(value), wording.number(count, ".0f"), wording.attribute("index", [count])} == {"…"}
        assert [wording.number(-np.inf), wording.attribute("shape", [count])] == ["-inf", f"[{count}]"]
    assert float(wording.number(value)) == pytest.approx(value, rel=1e-4)


def test_without_values_no_quoted_exception_keeps_its_message(runs, tmp_path):
    folder = shutil.copytree(runs / "fault", tmp_path / "quoting")
    failure = "(IndexError: index 731 is out of bounds)"
    edit(folder, "flows", doubt=lambda _: f"its replay failed {failure}")
    alarm = {"step": 3, "seen": "NaN reached the loss", "reason": f"it broke {failure}", "stops": True, "command": ""}
    edit_facts(folder, gaps=[{"text": f"could not record an op {failure}", "hides_harm": True}], alarms=[alarm])
    for lead in ("its replay failed", "it broke"):
        recording = opscope.open(folder)
        assert f"{lead} {failure}" in recording.why().summary
        for page in (report_page(recording, values=False), diff_page(recording, recording, values=False)):
            assert f"{lead} (IndexError)" in page.text and "index 731" not in page.text
        shutil.rmtree(folder / "attempt-0.rank-0/harms", ignore_errors=True)


@given(arrays.arrays(arrays.floating_dtypes(endianness="="), arrays.array_shapes(max_dims=3, max_side=45)))
def test_a_heat_map_loses_no_bad_element_and_no_extreme(array):
    grid = heat_map("watched", "x", 0, None, array)
    assert grid.nan.shape[0] <= 32 and grid.nan.shape[1] <= 40
    width = next((length for length in array.shape[::-1] if length > 1), 1)
    for cells, test in ((grid.nan, np.isnan), (grid.pos_inf, np.isposinf), (grid.neg_inf, np.isneginf)):
        expected = np.unique(np.argwhere(test(array).reshape(-1, width)) // grid.block, axis=0)
        assert np.argwhere(cells).tolist() == expected.tolist()
    if (finite := array[np.isfinite(array)]).size:
        assert (grid.min, grid.max, np.nanmax(np.abs(grid.cells))) == (finite.min(), finite.max(), np.abs(finite).max())


@given(st.lists(st.text("ab1 \t'\"#\\<&>é\x0c\r(", max_size=12), min_size=1, max_size=5))
def test_highlighting_changes_no_text(lines):
    drawn = highlight.highlighted(lines, range(1, len(lines) + 1)).values()
    expected = [line.replace("\x0c", "\\x0c").replace("\r", "\\r") for line in lines]
    assert [html.unescape(re.sub("<[^>]*>", "", str(line))) for line in drawn] == expected


def test_a_line_shown_alone_is_known_to_be_in_a_string():
    text = ["x = 1"] * 300 + ["def f():", '    """', "    if 2", '    """', "    if 2: pass"]
    drawn = highlight.highlighted(text, [1, 303, 305])
    assert drawn[303] == '<i class="s">    if 2</i>' and drawn[305].startswith('    <i class="k">if</i>')


def test_a_job_with_a_killed_rank_and_a_lost_segment(runs, tmp_path):
    job = shutil.copytree(runs / "sound", tmp_path / "job")
    shutil.copytree(runs / "fault/attempt-0.rank-0", job / "attempt-0.rank-1")
    facts = job / "attempt-0.rank-0/process.json"
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"ending": "cut_off"}))
    page = report_page(opscope.open(job)).text
    assert "<td>the program was ended from outside</td>" in page and "Source, on rank 1" in page
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"ending": None}))
    ranks = opscope.open(job).overview().ranks
    assert [(rank.is_origin, rank.is_shown, rank.harm_step) for rank in ranks] == [
        (False, False, None),
        (True, True, 3),
    ]
    other = opscope.open(job).overview(rank=0)
    assert other.listings[0].health == "finite" and other.heat_maps[-1].title == "watched"

    for table in ("frames", "sites"):
        shutil.rmtree(job / "attempt-0.rank-1" / table)
        page = report_page(opscope.open(job), rank=1, brief=table == "frames").text
        assert "Cannot tell" in page and "it was killed" in page and f"rank-1/{table} are missing" in page


def test_a_page_stays_small_and_says_what_it_left_out(tmp_path):
    """Long lines, long names and many files, all of characters that grow when they are escaped."""
    files, lines = 45, 30
    facts = {"ops": files * lines, "steps": 1, "ending": "finished", "gaps": []}
    writer = Writer(claim_part(tmp_path / "wide", 0, joins=False), 10**9, lambda: facts, lambda: (set(), set()), print)
    writer.start()
    with writer.lock:
        for file in range(files):
            writer.add("files", id=file, path=f"/work/{file}.py", owner="user", text=f"#{'&' * 300}\n" * 5 * lines)
        for at in range(files * lines):
            writer.add("frames", id=at, file=at // lines, function="f", line=at % lines * 5 + 3)
            writer.add("stacks", id=at, frames=[at], user_frame=at)
            writer.add("sites", id=at, name="<" * 500, op="add", slot=0, dtype="float32", phase="forward", stack=at)
            writer.add_event(at, 0, at, 1, (), (1,), Summary(0, 0, 0, 0.0, 1.0 + at), None)
        writer.close()
    done = opscope.open(tmp_path / "wide").report(tmp_path / "wide.html")
    assert 1_000_000 < done.bytes < 5_000_000
    assert done.left_out[0] == "25 of 45 source files" and done.left_out[0] in (tmp_path / "wide.html").read_text(
        "utf-8"
    )


def test_a_result_that_can_show_itself_is_still_plain_data(fault):
    answer = fault.why()
    assert pickle.loads(pickle.dumps(answer)) == answer == fault.why()
    assert list(vars(answer)) == [field.name for field in dataclasses.fields(answer)]
    assert dataclasses.replace(answer, summary="changed")._repr_html_() is None


def test_a_file_that_cannot_be_written_is_one_line(runs, tmp_path):
    with pytest.raises(opscope.OpscopeError, match=r"cannot write .*missing/page\.html: No such file"):
        opscope.open(runs / "exception").report(tmp_path / "missing/page.html")
