"""What NumPy and pandas show of a value before any tensor holds it, and that the program cannot tell."""

import inspect
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore")


def train_on(array):
    torch.nn.Linear(array.shape[1], 1)(torch.tensor(array, dtype=torch.float32)).sum().backward()


def marked_in(program):
    lines, first = inspect.getsourcelines(program)
    return [first + at for at, line in enumerate(lines) if line.rstrip().endswith("# cause")]


def a_constant_feature():
    features = np.ones((6, 2))
    features[:, 0] = np.arange(6)
    np.log(np.zeros(1))
    train_on((features - features.mean(0)) / features.std(0))  # cause


def an_error_that_where_discards():
    features, counts = np.array([[1.0, np.nan]]), np.zeros(2)
    np.where(counts > 0, counts / counts, 0)
    train_on(features)


def frame():
    return pd.DataFrame({"price": np.arange(11.0, 19), "size": [1.0, 2, 0, 4, 5, 6, 7, 8]})


def a_ratio():
    table = frame()
    table["gaps"] = table["price"].shift()
    table["ratio"] = table["price"] / table["size"]  # cause
    table["ratio"] = table["ratio"] + 0
    train_on(table[["price", "ratio"]].to_numpy())


def a_ratio_that_is_scaled_afterwards():
    table = frame().assign(ratio=lambda own: own["price"] / own["size"])  # cause
    train_on(table.values * 3 - 1)


def a_column_that_was_read_with_gaps():
    table = pd.DataFrame({"age": [30, np.nan, 50, 60], "weight": [1.0, 2, 3, 4]})
    train_on(np.asarray(table))  # cause


def a_column_that_was_repaired():
    table = frame()
    table["gaps"] = table["price"].shift()
    table["gaps"] = table["gaps"].fillna(0)
    train_on(np.c_[table.to_numpy(), np.full(8, np.nan)])


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize(
    ("program", "words"),
    [
        (a_constant_feature, "invalid value encountered in divide"),
        (an_error_that_where_discards, ""),
        (a_ratio, "assigned the column 'ratio', with 1 Inf. The batch has that column's values"),
        (a_ratio_that_is_scaled_afterwards, "'ratio', with 1 Inf. No other column"),
        (a_column_that_was_read_with_gaps, "'age' had 1 NaN"),
        (a_column_that_was_repaired, ""),
    ],
)
def test_the_line_before_any_tensor_is_named(program, words, mode, record):
    answer = record(program, mode=mode).why()
    assert (answer.mechanism_id, [cause.line for cause in answer.causes]) == ("bad_data", marked_in(program))
    assert words in "".join(cause.text for cause in answer.causes)


def settings_and_warnings():
    seen, calls = [np.geterr(), np.geterrcall()], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.ones(1) / 0
        old = np.seterr(all="ignore")
        np.ones(1) / 0
        np.seterr(**old)
        with np.errstate(call=lambda *error: calls.append(error), over="call"):
            np.float32(1e38) * np.float32(10), np.zeros(1) / 0
        with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
            np.sqrt(-np.ones(1))
        np.log(np.zeros(1))
        seen += [old, np.seterrcall(print), np.geterr(), np.seterrcall(None)]
        np.ones(1) / 0
    return seen, calls, [(str(own.message), own.category, own.filename, own.lineno) for own in caught]


def test_the_program_gets_numpys_own_settings_and_warnings(record):
    recorded = []
    record(lambda: recorded.append(settings_and_warnings()))
    assert recorded == [settings_and_warnings()]
    assert len(recorded[0][2]) == 4


def test_numpy_is_left_as_it_was(record):
    before = np.geterr(), np.geterrcall(), np.seterr, pd.DataFrame.values
    record(a_ratio)
    assert (np.geterr(), np.geterrcall(), np.seterr, pd.DataFrame.values) == before
