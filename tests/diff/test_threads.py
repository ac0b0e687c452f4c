"""The order in which threads ran plays no part in `diff`, and what they computed still does."""

import threading

import pytest
import torch
from harness import line_of
from torch import nn

FORWARDS, BACKWARDS = (0, 1, 2, 3), (3, 1, 2, 0)


def in_threads(work, order):
    """The results by item, of threads that run in this order."""
    results = {}
    for item in order:
        thread = threading.Thread(target=lambda item=item: results.update({item: work(item)}))
        thread.start()
        thread.join()
    return results


@pytest.fixture
def diff(record):
    def compare(program, *, rtol=None, **changes):
        a = record(lambda: program(FORWARDS), detail="stats")
        return a.diff(record(lambda: program(BACKWARDS, **changes), detail="stats"), rtol=rtol)

    return compare


def load_and_run(order, spoilt=None, scale=2.0, takes_as_they_come=False):
    def load(layer):
        values = [[(layer + 2) * (row + 2 * column) % 7 + (layer == spoilt) for column in range(4)] for row in range(4)]
        weight = torch.tensor(values, dtype=torch.float32)  # load
        weight[0, 0].item()
        return weight / (scale if layer == 2 else 2.0)  # scale

    weights = in_threads(load, order)
    if takes_as_they_come:
        weights = {layer: weight - weight.max().item() for layer, weight in weights.items()}
    x = torch.ones(2, 4)
    for layer in FORWARDS:
        x = (x @ weights[layer] / 20).tanh()
    print(x.sum().item())


@pytest.mark.parametrize("rtol", [None, 1e-3])
@pytest.mark.parametrize("takes_as_they_come", [False, True])
def test_weights_that_load_in_another_order_are_the_same(diff, rtol, takes_as_they_come):
    answer = diff(lambda order: load_and_run(order, takes_as_they_come=takes_as_they_come), rtol=rtol)
    assert (answer.verdict, answer.notes, answer.counts.differing, answer.counts.unmatched_a) == ("same", [], 0, 0)


@pytest.mark.parametrize("details", [("health", "health"), ("stats", "health")])
def test_the_order_plays_no_part_in_recordings_that_have_only_ranges(record, details):
    def program(order):
        weights = in_threads(lambda layer: torch.tensor([[layer + 1.0, 0], [0, 1]]), order)
        print(torch.linalg.multi_dot([weights[layer] for layer in FORWARDS]).sum().item())

    a, b = record(lambda: program(FORWARDS), detail=details[0]), record(lambda: program(BACKWARDS), detail=details[1])
    assert (a.diff(b).verdict, a.diff(b).counts.differing) == ("unknown", 0)


@pytest.mark.parametrize("rtol", [None, 1e-3])
def test_what_one_thread_does_differently_is_still_named(diff, rtol):
    first = diff(load_and_run, rtol=rtol, spoilt=0).first
    assert (first.cause, first.b.line) == ("input", line_of(__file__, "  # " + "load"))
    assert next((row.a, row.b) for row in first.figures if row.name == "max") == (6, 7)
    first = diff(load_and_run, rtol=rtol, scale=3.0).first
    assert (first.explanation, first.b.line) == ("other is 2.0 in A and 3.0 in B.", line_of(__file__, "  # " + "scale"))


def test_threads_that_share_a_model_may_take_their_batches_in_any_order(diff):
    def serve(order, eps=1e-5):
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8, eps), nn.Linear(8, 2))
        batches = torch.randn(4, 3, 4).unbind()
        in_threads(torch.no_grad()(lambda item: model(batches[item]).argmax(1).tolist()), order)

    assert diff(serve).verdict == "same"
    assert diff(serve, eps=0.5).first.explanation == "eps is 1e-05 in A and 0.5 in B."


def test_a_thread_that_fetches_further_ahead_changes_nothing(diff):
    def train(order, ahead=0):
        model, batches = nn.Linear(4, 1), {}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            wanted = [item for item in range(step + ahead + 1) if item not in batches]
            batches |= in_threads(lambda item: (torch.arange(8.0).view(2, 4) * (item + 1)).sin(), wanted)
            model(batches[step]).square().mean().backward()
            optimizer.step()

    answer = diff(train, ahead=2)
    assert (answer.verdict, answer.gaps, answer.counts.differing) == ("same", [], 0)
