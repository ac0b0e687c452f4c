"""What the rules read from the program's source."""

import runpy

import pytest

from opscope.capture.rules import literals, reactions


@pytest.fixture
def stack_of(built, tmp_path):
    """Runs source text in which `mark`, `isnan` and `isfinite` stand for an op, and gives the stack of the first."""

    def run(source):
        path, found = tmp_path / "program.py", []
        path.write_text(f"import math, sys\nimport numpy as np\n{source}", encoding="utf-8")

        def program(xp):
            def op(*_):
                stacks = xp.session.stacks
                found.append(stacks.of(tuple(own for own in stacks.here().frames if own.file.path == str(path))))
                raise KeyError

            with pytest.raises(KeyError):
                runpy.run_path(str(path), {"mark": op, "isnan": op, "isfinite": op, "x": 1.0})

        built(program)
        return found[0]

    return run


@pytest.mark.parametrize(
    ("source", "is_constant"),
    [
        ("mark(float('nan'))", True),
        ("größe = 'é'; mark([1, float(' NaN')])", True),
        ("mark(\n    1,\n    np.nan,\n)", True),
        ("from math import nan\nmark(-nan)", True),
        ("MISSING, ONE = math.nan, 1\nmark(MISSING)", True),
        ("def fill(value=np.nan):\n    mark(value)\nfill()", True),
        ("def fill(value):\n    mark(value)\nfill(np.nan)", True),
        ("mark(x)  # why is this NaN?", False),
        ("mark(x, 'nan')", False),
        ("nan = x\nmark(nan)", False),
        ("rows = [1, np.nan]\nmark(rows)", False),
        ("y = np.nan; mark(x)", False),
        ("mark(math.inf)", False),
    ],
)
def test_a_constant_is_told_from_the_expression_alone(source, is_constant, stack_of):
    assert literals.is_written_out(stack_of(source), is_nan=True) == is_constant


@pytest.mark.parametrize(
    ("source", "reaction"),
    [
        ("for _ in 'a':\n    if isnan(x):\n        print('bad')\n        continue", "SKIPS"),
        ("for _ in 'a':\n    if isfinite(x):\n        train(x)", "SKIPS"),
        ("for _ in 'a':\n    if isnan(x):\n        bad += 1\n    else:\n        seen.append(x)", "FILTERS"),
        ("for _ in 'a':\n    if not isfinite(x):\n        print(x)", "REPORTS"),
        ("for _ in 'a':\n    ok = isfinite(x)\n    if not ok:\n        break", "LEAVES"),
        ("def bad():\n    return isnan(x)\nfor _ in 'a':\n    if bad():\n        sys.exit()", "LEAVES"),
        ("def step():\n    if isnan(x):\n        return\nfor _ in 'a':\n    step()", "SKIPS"),
        ("def train():\n    for _ in 'a':\n        if isnan(x):\n            return\ntrain()", "LEAVES"),
        ("for _ in 'a':\n    try:\n        assert isfinite(x)\n    except AssertionError:\n        pass", "SKIPS"),
        ("print('finite:', isfinite(x))", "REPORTS"),
        ("y = np.where(isnan(x), 0, x)", "MASKS"),
        ("mark(x)", None),
    ],
)
def test_the_reaction_to_a_test(source, reaction, stack_of):
    test = reactions.of_test(stack_of(source))
    assert (test and test.reaction.name) == reaction


@pytest.mark.parametrize(
    ("source", "reaction"),
    [
        ("values = [mark(x)]\nprint([v for v in values if v == v])", "SKIPS"),
        ("seen = []\nseen.append(mark(x))\nprint(np.nanmean(seen))", "FILTERS"),
        ("def read():\n    return mark(x)\nfor _ in 'a':\n    if read() > 1e4:\n        continue", "SKIPS"),
        ("def check(v):\n    if math.isinf(v):\n        raise ValueError\ncheck(mark(x))", "LEAVES"),
        ("y = mark(x)\nif math.isnan(y):\n    print('bad')", "REPORTS"),
        ("y = mark(x)\nif math.isnan(x):\n    sys.exit()", None),
        ("print(mark(x))  # isnan", None),
    ],
)
def test_the_test_that_a_number_goes_on_to_meet(source, reaction, stack_of):
    test = reactions.of_read_out(stack_of(source))
    assert (test and test.reaction.name) == reaction
