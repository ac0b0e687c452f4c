"""What the report finds in the programs of stories.py, short of how a browser shows it."""

import pytest
from harness import line_of
from reading.programs import Recorded

import opscope
from opscope.views.report.pages import report_page
from report.conftest import STORIES

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(
    ("story", "block", "steps"), [("growth", 3, [60]), ("slow_growth", 1, range(20, 32)), ("jump", 4, [39])]
)
def test_the_first_module_to_grow_leads(story, block, steps, stories):
    chart = opscope.open(stories / story).overview().first_to_grow
    assert chart.title == f"encoder_layers_with_a_long_name.{block}" and chart.notable
    assert chart.rise.step in steps and chart.rise.frame.line == line_of(STORIES, "# grows")


def test_nothing_grows_in_a_steady_run_and_a_peak_has_its_own_step(stories):
    recording = opscope.open(stories / "steady")
    assert not any(chart.rise for chart in recording.overview().modules)
    recording = opscope.open(stories / "slow_growth")
    (chart,) = (chart for chart in recording.overview().modules if chart.title.endswith("0.norm"))
    query = f"""
        SELECT arg_max(step, greatest(abs(min), abs(max))) AS step FROM events JOIN sites ON site = id
        WHERE module = '{chart.title}' AND kind != 'view'"""
    assert [chart.peak_step] == recording.sql(query)["step"].to_pylist()


def test_what_jumps_only_after_the_harm_is_no_growth(stories):
    overview = opscope.open(stories / "no_labels").overview()
    assert overview.overflow[0].magnitude == pytest.approx(1e6) and overview.first_to_grow is None


def test_an_origin_that_was_measured_in_one_step_has_no_chart(stories):
    traced, guarded = (opscope.open(stories / f"mixed_elements{mode}").overview() for mode in ("", "_guarded"))
    assert traced.origin.steps == [0, 1, 2, 3] and guarded.why.origin and guarded.origin is None


def test_a_long_path_keeps_its_ends_and_says_where_it_is_cut(stories):
    page = report_page(opscope.open(stories / "long_path"))
    assert page.left_out == ["39 of 63 ops in the middle of the path"] and page.text.count(">more ops<") == 1


def test_a_large_constant_is_a_mask_only_if_it_is_used_as_one(stories):
    overflow = opscope.open(stories / "large_value_or_mask").overview().overflow
    too_large = {row.frame.line for row in overflow if row.room_in_float16 < 1}
    assert too_large >= {line_of(STORIES, marker) for marker in ("# big", "# unused", "# penalty")}
    assert too_large.isdisjoint(line_of(STORIES, marker) for marker in ("# a mask", "# a drawn mask"))


def test_lines_of_a_wider_dtype_are_not_crowded_out(stories):
    overview = opscope.open(stories / "mixed_precision").overview()
    assert overview.overflow[0].frame.line == line_of(STORIES, "# energy")
    assert line_of(STORIES, "# faint") in [row.frame.line for row in overview.underflow]
    assert "float16" in [row.dtype for row in overview.overflow]


def test_why_has_elements_of_each_kind(stories):
    recorded = Recorded(STORIES, stories / "mixed_elements")
    assert [own["index"] for own in recorded.json("why")["elements"]] == [[2, 20, 3], [1, 7, 55], [3, 29, 98]]
    assert "Also -inf at [1, 7, 55] from input = 0.0; -inf at [3, 29, 98]" in " ".join(recorded.text("why").split())


def test_lt_has_the_line_of_a_library_that_was_called_and_not_of_one_that_called(stories):
    listed = Recorded(STORIES, stories / "library").text("lt --phase forward -t 'log|mul'").splitlines()
    assert "Library" in listed[0]
    assert ["information.py" in row for row in listed[1:4]] == [False, True, True]
    assert f"stories.py:{line_of(STORIES, '# calls')}  information.py:2" in listed[2]


def test_without_values_the_skips_stay_and_the_curves_go(stories):
    page = report_page(opscope.open(stories / "bad_example"), values=False).text
    assert "skipped at steps 0, 1" in page and "Gradient norm" not in page and "example 37" in page
