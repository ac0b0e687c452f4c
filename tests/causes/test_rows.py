"""Which examples did it, through each way of loading them. Example 13 is the bad one."""

import functools
import math
import random
import sys
import weakref

import numpy as np
import pytest
import torch
from harness import cli, line_of, run_script, write_script
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

import opscope

pytestmark = pytest.mark.filterwarnings("ignore")
BAD = 13
MODES = ["trace", "guard"]


def table(bad=0.0):
    values = torch.rand(24, 3, generator=torch.Generator().manual_seed(0)) + 1
    values[BAD, 1] = bad
    return values


def sequences():
    return [row[: 2 + at % 2].clone() for at, row in enumerate(table())]


def train(batches, accumulated=1, prepare=lambda batch: batch):
    model = nn.LazyLinear(1)
    optimizer = None
    for at, batch in enumerate(batches):
        loss = model(prepare(batch).log().sum(-1, keepdim=True)).mean()
        optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
        loss.backward()
        if (at + 1) % accumulated == 0:
            optimizer.step()
            optimizer.zero_grad()


def padded(items):
    return pad_sequence(items, batch_first=True, padding_value=1)


def longest_first(items):
    return padded(sorted(items, key=len, reverse=True))


def in_place(items):
    items.reverse()
    return padded(items)


def by_a_helper(items):
    return longest_first(items)


def dropping(items):
    return padded([item for item in items if len(item) == 3] or items)


def written_into_ones(items):
    batch = torch.ones(len(items), 3)
    for at, item in enumerate(items):
        batch[at, : len(item)] = item
    return batch


def tokenized():
    """As for BERT, with zeros and ones that agree by chance: token types, padding, a mask and labels."""
    masks = ([1] * length + [0] * (24 - length) for length in (3, 20) * 12)
    return [
        {"x": row.tolist(), "types": [0] * 24, "mask": mask, "label": at % 2}
        for at, (row, mask) in enumerate(zip(table(), masks, strict=True))
    ]


def by_key(items):
    batch = {key: torch.tensor([item[key] for item in items]) for key in items[0]}
    return batch | {"weights": torch.ones(len(items), 3)}


def ahead(loader):
    """As `accelerate` does."""
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def loader(data=None, **options):
    return DataLoader(table() if data is None else data, **{"batch_size": 4, "shuffle": True} | options)


def collated(collate, **options):
    return lambda: train(loader(sequences(), collate_fn=collate, **options))


WAYS = {
    "shuffled": lambda: train(loader()),
    "workers": lambda: train(loader(num_workers=2)),
    "accumulated": lambda: train(loader(batch_size=2), accumulated=4),
    "accumulated from workers": lambda: train(loader(batch_size=2, num_workers=1), accumulated=6),
    "fetched ahead": lambda: train(ahead(loader())),
    "fetched ahead from workers": lambda: train(ahead(loader(num_workers=1))),
    "one at a time": lambda: train(loader(batch_size=None)),
    "subset": lambda: train(loader(Subset(Subset(table(), range(23, -1, -1)), range(4, 20)))),
    "distributed": lambda: train(loader(shuffle=False, sampler=DistributedSampler(table(), 2, 1, shuffle=False))),
    "dictionary": lambda: train(loader([{"x": row, "id": 0} for row in table()]), prepare=lambda own: own["x"]),
    "tokenized": lambda: train(loader(tokenized(), shuffle=False, collate_fn=by_key), prepare=lambda own: own["x"]),
    "missing value": lambda: train(loader(TensorDataset(table(math.nan))), prepare=lambda own: own[0]),
    "missing value from NumPy": lambda: train(loader(table(math.nan).numpy(), num_workers=1)),
    "time first": lambda: train(
        loader(sequences(), collate_fn=functools.partial(pad_sequence, padding_value=1)), prepare=torch.t
    ),
    "end to end": lambda: train(loader(sequences(), collate_fn=torch.cat), prepare=lambda own: own[:, None]),
    "sorted": collated(longest_first),
    "sorted in workers": collated(longest_first, num_workers=2),
    "sorted by a helper": collated(by_a_helper),
    "reversed in place": collated(in_place),
    "some dropped": collated(dropping),
    "padded piece by piece": collated(written_into_ones),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", WAYS)
def test_the_example_is_named(way, mode, record):
    answer = record(WAYS[way], mode=mode).why()
    assert answer.rows == [BAD], answer.batch
    assert f"example {BAD} of the data set" in answer.batch.text


def test_an_order_that_cannot_be_told_gives_no_rows(record):
    def collate(items):
        return torch.stack(sorted(items, key=lambda _: random.random())) * 2

    answer = record(lambda: train(loader(list(table()), collate_fn=collate))).why()
    assert answer.rows is None
    assert "in an order that cannot be told" in answer.batch.text


def test_examples_that_look_alike_cost_only_their_indices(record):
    def collate(items):
        tags, values = zip(*reversed(items), strict=True)
        return torch.tensor(tags), torch.stack(values) * 2

    data = [(at // 2, row) for at, row in enumerate(table())]
    recording = record(lambda: train(loader(data, shuffle=False, collate_fn=collate), prepare=lambda own: own[1]))
    answer = recording.why()
    assert (answer.rows, answer.batch.positions, answer.gaps) == (None, [2], [])
    assert {grid.title for grid in recording.overview().heat_maps} == {"result", "input"}  # the batch stays private


def test_without_a_data_set_the_position_is_given(record):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(table())

    answer = record(lambda: train(DataLoader(Stream(), batch_size=4))).why()
    assert (answer.rows, answer.batch.positions) == (None, [BAD % 4])
    assert "position 1 of the batch" in answer.batch.text


def test_a_fault_of_the_weights_blames_no_example(record):
    def program():
        scale = nn.Parameter(torch.tensor(-1.0))
        train(loader(table(1.0)), prepare=lambda batch: batch * scale)

    answer = record(program).why()
    assert (answer.verdict, answer.rows, answer.batch.text) == ("fault", None, None)


@pytest.mark.parametrize("mode", MODES)
def test_the_failing_batch_is_kept_whole(mode, record):
    recording = record(collated(written_into_ones, shuffle=False), mode=mode)
    assert np.array_equal(recording.value(recording.feed("batch")), written_into_ones(sequences()[12:16]))
    assert "float32[4, 3]" in cli("pf", recording.path, "batch").stdout


def test_an_argument_that_was_padded_piece_by_piece_is_shown_whole(record):
    mask = [torch.zeros(1), torch.ones(2)]
    recording = record(lambda: nn.Linear(3, 1)(written_into_ones(mask)).div(0).sum().backward())
    assert recording.value(recording.feed("input0")).tolist() == [[0, 1, 1], [1, 1, 1]]


def test_a_healthy_run_keeps_no_batch(record):
    recording = record(lambda: train(loader(table(1.0), num_workers=1, collate_fn=in_place)))
    assert (recording.why().verdict, len(recording.table("tensors")), len(recording.table("batches"))) == (
        "healthy",
        0,
        0,
    )
    assert not list(recording.path.glob(".workers*"))


def test_a_batch_beyond_the_budget_is_left_out_and_its_example_is_still_named(record):
    wide = table().repeat(1, 50_000)
    answer = record(lambda: train(loader(wide)), max_disk=2_000_000).why()
    assert answer.rows == [BAD]
    assert any("too large to keep" in gap for gap in answer.gaps)


# Each keeps the examples apart, or else mixes them up in a way that the shapes do not show.
CHANGES = [
    lambda x: x.transpose(0, -1),
    lambda x: x.permute(*range(1, x.dim()), 0),
    lambda x: x.flatten(0, min(1, x.dim() - 1)),
    lambda x: x.reshape(-1, 2),
    lambda x: x.unsqueeze(0),
    lambda x: x.expand(4, *x.shape),
    lambda x: x * torch.rand(x.shape[-1]),
    lambda x: torch.stack([x, x], 1),
    lambda x: torch.cat([x, x], -1),
    lambda x: x.amin(-1, keepdim=True).expand_as(x),
    lambda x: x.flip(0),
    lambda x: x.roll(1, -1),
    lambda x: x[torch.randperm(len(x))],
    lambda x: x.sort(0).values,
    lambda x: x @ torch.eye(x.shape[-1]).flip(0),
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(CHANGES), max_size=4))
def test_rows_are_never_wrong_whatever_is_done_to_the_batch(tmp_path_factory, changes):
    data, folder = torch.rand(8, 4, 4) + 1, tmp_path_factory.mktemp("rows") / "recording"
    data[6, 1, 2] = 0
    with pytest.MonkeyPatch.context() as patch, pytest.raises(opscope.Fault):
        patch.setattr("opscope.runner.block.ask_why", lambda *_, **__: opscope.runner.answer.Answer(3, ""))
        with opscope.record(folder):
            for batch in DataLoader(data, batch_size=4):
                changed = functools.reduce(lambda x, change: change(x), changes, batch)
                (changed.log() * torch.ones((), requires_grad=True)).sum().backward()
    assert opscope.open(folder).why().rows in (None, [6])


def test_only_the_failing_batch_is_listed_where_the_example_cannot_be_told(record):
    def program():
        model = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in loader(shuffle=False):
            (model(batch).abs() * batch).flip(0).log().mean().backward()
            optimizer.step()

    answer = record(program).why()
    assert answer.rows == [BAD] or answer.batch.text.endswith("The batch held examples 12-15.")


def test_a_harmless_birth_does_not_keep_its_batch_alive(record):
    alive = []

    def program():
        model, logs, storages = nn.Linear(2**15, 1), [], []
        for _ in range(6):
            storages.append(weakref.ref((batch := torch.ones(2, 2**15)).untyped_storage()))
            model(batch).sum().backward()
            logs.append(torch.zeros(()).log())
            alive.append(sum(storage() is not None for storage in storages))

    record(program)
    assert max(alive) <= 3


SPAWNED = """
import numpy as np, torch
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, at):
        return np.log(np.full(2, abs(at - 5), "float32"))  # here
if __name__ == "__main__":
    model = torch.nn.Linear(2, 1)
    for batch in torch.utils.data.DataLoader(Data(), 2, num_workers=1, multiprocessing_context="spawn"):
        model(batch).sum().backward()
"""
RANKS = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
data = torch.rand(16, 2) + 1
data[11, 0] = 0
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data)):
    model(batch.log()).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_a_spawned_worker_reports_its_line(tmp_path):
    answer = run_script(script := write_script(tmp_path, SPAWNED), tmp_path / "recording").json("why")
    assert (answer["rows"], answer["causes"][0]["line"]) == ([5], line_of(script, "# here"))


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("mode", MODES)
def test_the_example_is_named_in_a_job(mode, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    cli("run", "--mode", mode, "-o", tmp_path / "recording", "--", *launch, write_script(tmp_path, RANKS))
    assert opscope.open(tmp_path / "recording").why().rows == [11]


def test_the_report_has_the_causes_and_the_rows_and_can_blank_their_values(record, tmp_path):
    recording = record(lambda: train(loader(table(-2925 / 4))))
    for options, shows_values in (((), True), (("--no-values",), False)):
        page = tmp_path / f"{shows_values}.html"
        assert cli("report", recording.path, "-o", page, *options).returncode == 0
        text = page.read_text("utf-8")
        assert "The negative number is in the data" in text and f"example {BAD} of the data set" in text
        assert (str(2925 / 4) in text) == shows_values
