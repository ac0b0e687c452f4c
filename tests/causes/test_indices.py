"""A program that ends on an index out of range."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from harness import line_of, run_preloaded, write_script
from torch import nn
from torch.utils.data import DataLoader

import opscope

MODES = ["trace", "guard"]
LOOKUPS = {
    "embedding has 10 rows": lambda ids: nn.Embedding(10, 2)(ids),
    "embedding_bag has 10 rows": lambda ids: nn.EmbeddingBag(10, 2)(ids),
    "nll_loss_forward has 10 classes": lambda ids: F.cross_entropy(torch.rand(12, 10), ids.flatten()),
    "gather has 10 entries": lambda ids: torch.rand(4, 10).gather(1, ids),
    "index has 10 entries": lambda ids: torch.rand(10)[ids],
}


def batches():
    ids = torch.randint(10, (12, 3))
    ids[7, 1] = 42
    return DataLoader(ids, batch_size=4, shuffle=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("words", LOOKUPS)
def test_the_index_the_limit_and_the_example_are_given(words, mode, tap, tmp_path, answer_unasked):
    with pytest.raises((IndexError, RuntimeError)), opscope.record(tmp_path / "recording", mode=mode):
        for ids in batches():
            LOOKUPS[words](ids)
    answer = opscope.open(tmp_path / "recording").why()

    assert (answer.verdict, answer.origin, answer.rows) == ("unknown", None, [7])
    assert words in answer.mechanism and answer.mechanism.endswith("= 42.")
    assert answer.causes[0].line == LOOKUPS[words].__code__.co_firstlineno


@pytest.mark.parametrize("mode", MODES)
def test_an_error_that_the_program_catches_is_none(mode, record):
    def program():
        for ids in batches():
            with contextlib.suppress(IndexError):
                nn.Embedding(10, 2)(ids)

    answer = record(program, mode=mode).why()
    assert (answer.verdict, answer.causes, answer.details) == ("healthy", [], [])


ON_A_DEVICE = """
import simdevice, torch
ids = torch.randint(10, (12, 3))
ids[7, 1] = 42
model = torch.nn.Embedding(10, 2).to("sim")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(ids, batch_size=4):
    model(batch.to("sim")).sum().backward()  # here
    optimizer.step()
"""
IN_KERAS = """
import keras, numpy as np
ids = np.arange(36).reshape(12, 3) % 10
ids[:, 0] = np.arange(12) // 2
ids[7, 1] = 42
model = keras.Sequential([keras.layers.Embedding(10, 2), keras.layers.Flatten(), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(ids, np.arange(12.0), batch_size=4, verbose=0)  # here
"""


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("source", "framework"), [(ON_A_DEVICE, "simdevice"), (IN_KERAS, "tensorflow")], ids=["device", "keras"]
)
def test_the_line_is_named_where_the_framework_names_none(source, framework, mode, tmp_path):
    script = write_script(tmp_path, source)
    run = run_preloaded(script, tmp_path / "recording", "--mode", mode, framework=framework)
    answer = opscope.open(run.recording).why()

    assert (run.status, answer.rows, answer.causes[0].line) == (1, [7], line_of(script, "# here")), run.stderr
    assert "numbered 0 to 9" in answer.mechanism and "= 42" in run.stderr
