"""What an answer takes from source does not depend on how that is spelt."""

import pytest

from opscope.analysis.results import Excerpt
from opscope.analysis.why.syntax import floats_in, heading_only
from opscope.recording.records import Frame


def excerpt(text, start, end):
    return Excerpt(Frame("train.py", 1, "train"), text.split("\n"), start, end)


@pytest.mark.parametrize(
    "heading",
    [
        "for x in loader:",
        "    async for x in loader:  # one: two",
        "for x in load(  # as follows:\n        1, {'a':\n        2}):",
        "    with a() as b, \\\n        c('d: #') as e:",
    ],
)
def test_a_block_is_shown_by_its_heading(heading):
    start, lines = len(heading) - len(heading.lstrip()), heading.split("\n")
    shown = heading_only(excerpt(f"{heading}\n        if x:\n            y()", start, 15))
    assert (shown.lines, shown.start, shown.end) == (lines, start, len(lines[-1]))


def test_an_expression_in_a_heading_is_shown_whole():
    call = excerpt("for x in load(\n    1): pass", 9, 6)
    assert heading_only(call) == call


@pytest.mark.parametrize(
    ("text", "start", "end", "floats"),
    [
        ("y = 2.5 * (x + 1E-8) + 0.5", 11, 19, [1e-8]),
        ("y = f(x2e, 3,  # not 1e-9\n  '1e-7', 0.000_000_01) + 0.5", 4, 23, [1e-8]),
        ("    return f(x + .1e-7,", None, None, [1e-8]),
    ],
)
def test_the_floats_of_an_expression(text, start, end, floats):
    assert floats_in(excerpt(text, start, end)) == floats
