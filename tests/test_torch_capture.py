"""What is recorded of PyTorch's ops: edges, summaries, names, places and kept values."""

import gc
import json
import math
import random
import tempfile
import threading
import weakref

import numpy as np
import pytest
import torch
from harness import line_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import opscope
from opscope.capture.torch.values import summarize
from opscope.recording.arrays import decode
from opscope.recording.reader import Reader

EVENTS = """
    SELECT e.*, s.name, s.op, s.slot, s.phase, s.module, s.dtype, s.attributes AS site_attributes, f.line
    FROM events e JOIN sites s ON s.id = e.site JOIN stacks k ON k.id = s.stack
    LEFT JOIN frames f ON f.id = k.user_frame
    ORDER BY seq
"""


class Graph:
    def __init__(self, recording):
        self.reader = Reader(recording.path)
        self.events = self.reader.query(EVENTS)

    def all(self, op, **fields):
        return [event for event in self.events if event["op"] == op and fields.items() <= event.items()]

    def inputs(self, event):
        return sorted(self.events[seq]["op"] for seq in event["inputs"])

    def ancestors(self, event):
        found, waiting = set(), list(event["inputs"])
        while waiting:
            if (seq := waiting.pop()) not in found:
                found.add(seq)
                waiting += self.events[seq]["inputs"]
        return [self.events[seq] for seq in sorted(found)]


def test_edges_follow_writes_through_views_and_out(record):
    def program():
        base = torch.zeros(3, 3)
        left, right = base[:, 0], base[:, 2]
        left.add_(1)
        right.fill_(2)
        left.sin()
        base.cos()
        torch.mul(torch.ones(3, 3), 2, out=base)
        left.tanh()

    graph = Graph(record(program))

    assert graph.inputs(*graph.all("add_")) == ["select"]
    assert graph.inputs(*graph.all("sin")) == ["add_"]
    assert graph.inputs(*graph.all("cos")) == ["add_", "fill_", "zeros"]
    assert graph.inputs(*graph.all("mul")) == ["ones"]
    assert graph.inputs(*graph.all("tanh")) == ["mul"]


def test_each_member_of_a_foreach_has_its_own_edges_and_unused_outputs_are_there(record):
    def program():
        torch._foreach_add_([torch.zeros(1), torch.ones(2)], [torch.rand(1), torch.randn(2)])
        torch.randn(2, 3).max(1)

    graph = Graph(record(program))

    assert [graph.inputs(event) for event in graph.all("foreach_add_")] == [["rand", "zeros"], ["ones", "randn"]]
    assert [(event["slot"], event["dtype"]) for event in graph.all("max")] == [(0, "float32"), (1, "int64")]


def test_edges_cross_saved_tensors_gradients_buffers_and_optimizer_state(record):
    def program():
        norm = nn.BatchNorm1d(2)
        optimizer = torch.optim.SGD(norm.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            norm(torch.randn(4, 2)).exp().sum().backward()
            optimizer.step()

    graph = Graph(record(program))

    (gradient,) = graph.all("mul", phase="backward", step=1)
    assert ("exp", 1) in {(event["op"], event["step"]) for event in graph.ancestors(gradient)}
    running_mean = graph.all("native_batch_norm", slot=3)
    assert running_mean[0]["seq"] in running_mean[1]["inputs"]
    decay = graph.all("mul_", phase="optimizer", step=2)[0]
    assert [(graph.events[seq]["op"], graph.events[seq]["step"]) for seq in decay["inputs"]] == [("add_", 1)]
    update = graph.all("add_", phase="optimizer", step=0)[0]
    assert "native_batch_norm_backward" in {event["op"] for event in graph.ancestors(update)}


@pytest.mark.parametrize("seed", range(6))
def test_a_read_descends_from_every_write_whose_values_it_sees(seed, record):
    generator, seen = random.Random(seed), []

    def window(tensor):
        rows, columns = (
            slice(start := generator.randrange(6), generator.randrange(start + 1, 7), generator.randint(1, 3))
            for _ in "rc"
        )
        return (tensor.T if generator.random() < 0.5 else tensor)[rows, columns]

    def program():
        base = torch.zeros(6, 6)
        for number in range(1, 400 if seed == 0 else 12):
            window(base).fill_(number)
            if number % 10 == 1:
                view = window(base)
                view.neg()
                seen.append({value for row in view.tolist() for value in row} - {0})

    graph = Graph(record(program))

    for read, values in zip(graph.all("neg"), seen, strict=True):
        assert values <= {event["max"] for event in graph.ancestors(read) if event["op"] == "fill_"}


@given(
    st.lists(st.floats(-1e5, 1e5) | st.sampled_from([math.nan, math.inf, -math.inf]), min_size=12, max_size=12),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.sampled_from([torch.t, lambda x: x[::2, 1:], lambda x: x[0].expand(2, 4), lambda x: x[0, 0], lambda x: x[:0]]),
)
def test_summaries_agree_with_numpy(numbers, dtype, view):
    tensor = view(torch.tensor(numbers, dtype=dtype).view(3, 4))
    array = tensor.double().numpy()
    finite = array[np.isfinite(array)]
    counts = [int(test(array).sum()) for test in (np.isnan, np.isposinf, np.isneginf)]
    assert summarize(tensor) == (*counts, *((finite.min(), finite.max()) if finite.size else (None, None)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_one_nan_among_many_elements_is_found(dtype):
    tensor = torch.ones(100_003, dtype=dtype)
    tensor[77_777] = math.nan
    assert summarize(tensor).nan == 1


class Attention(nn.Module):
    def forward(self, x):
        for _ in range(3):
            x = x.softmax(-1)  # repeated
        return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList([nn.Linear(2, 2), nn.ModuleDict({"attn": Attention()})])

    def forward(self, x):
        return self.encoder[1]["attn"](self.encoder[0](x))


def train_model():
    model = Model()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(3, 2)).square().sum().backward()
        optimizer.step()


def test_names_are_unique_in_a_step_and_the_same_in_every_step_and_run(record):
    whole, part = Graph(record(train_model)), Graph(record(train_model, steps="2:3"))

    def names(graph, step):
        return [event["name"] for event in graph.events if event["step"] == step and event["op"] != "input"]

    assert names(whole, 1) == names(whole, 3) == names(part, 2)
    assert len(set(names(whole, 1))) == len(names(whole, 1))
    assert {"encoder.1.attn/softmax_2:0", "encoder.1.attn/softmax_2/grad/softmax_backward_data:0"} <= set(
        names(whole, 1)
    )
    assert {event["step"] for event in part.events} == {2}


def test_a_gradient_op_has_the_line_and_module_of_its_forward_op(record):
    graph = Graph(record(train_model))
    places = {(event["phase"], event["module"], event["line"]) for event in graph.all("softmax_backward_data")}
    assert places == {("backward", "encoder.1.attn", line_of(__file__, "# " + "repeated"))}
    assert {event["phase"] for event in graph.all("addcdiv_")} == {"optimizer"}


def test_forward_lines_are_right_for_writes_to_views_and_graphs_from_other_threads(record):
    def forward(x, results):
        y = x * 1
        y[1:].sqrt_()  # through a view
        torch.ones(1).exp()
        results.append(y.sum())

    def program():
        x, results = torch.zeros(3, requires_grad=True), []
        for _ in range(2):
            thread = threading.Thread(target=forward, args=(x, results))
            thread.start()
            thread.join()
            (x.cos().tanh().sigmoid().sum() + results.pop()).backward()

    lines = [event["line"] for event in Graph(record(program)).all("div", phase="backward")]
    assert lines == [line_of(__file__, "# through" + " a view")] * 2


def test_a_shared_module_goes_by_its_caller(record):
    shared = nn.Tanh()
    model = nn.Sequential(nn.Sequential(shared), nn.Sequential(nn.ReLU(), shared))
    assert [event["module"] for event in Graph(record(lambda: model(torch.ones(1)))).all("tanh")] == ["0.0", "1.1"]


def test_attributes_are_stored_again_only_when_they_change(record):
    def program():
        for factor in (2.0, 2.0, math.inf):
            torch.ones(1).mul(factor)
            opscope.step()

    events = Graph(record(program)).all("mul")
    assert events[0]["site_attributes"] == '{"other": 2.0}'
    assert [event["attributes"] for event in events] == [None, None, '{"other": "Infinity"}']


def test_stats_add_moments_and_a_fingerprint_that_sees_order(record):
    def program():
        x = torch.tensor([3.0, 0.0, -4.0, math.inf])
        x.flip(0), x.clone(), x[:3], torch.arange(4)

    graph = Graph(record(program, detail="stats"))
    original, flipped, cloned, view, integers = graph.events

    assert [original[key] for key in ("min", "max", "mean", "norm", "zeros")] == [-4, 3, pytest.approx(-1 / 3), 5, 1]
    assert original["fingerprint"] == cloned["fingerprint"] != flipped["fingerprint"]
    assert (view["finite"], view["norm"], integers["max"]) == (True, 5, 3)
    assert Graph(record(program)).events[0]["fingerprint"] is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64])
def test_a_watch_keeps_the_value_from_before_it_is_overwritten(dtype, record):
    graph = Graph(record(lambda: torch.arange(6).view(2, 3).to(dtype).T.neg().zero_(), watch=".*/neg:"))
    (row,) = graph.reader.query("SELECT * FROM tensors")
    assert decode(row["dtype"], row["shape"], row["data"]).tolist() == [[0, -3], [-1, -4], [-2, -5]]


def test_a_watch_that_matches_nothing_suggests_names(record, capsys):
    record(train_model, watch="softmax")
    assert "encoder.1.attn/softmax:0" in capsys.readouterr().err


@pytest.mark.parametrize(("size", "is_kept"), [(4, True), (2**21, False)])
def test_the_inputs_of_a_birth_are_kept_within_a_limit(size, is_kept, record):
    def program():
        x = torch.ones(size)
        x[3] = -1
        x.sqrt().sum().item()

    recording = record(program)

    (row,) = Reader(recording.path).query("SELECT * FROM operands WHERE name = 'input'")
    assert (row["data"] is not None) == is_kept
    assert [(item.index, item.inputs) for item in recording.why().elements] == [([3], {"input": -1})]


def test_no_tensor_is_kept_alive_and_a_carried_value_has_a_bounded_history():
    from opscope.capture.session import Session

    with tempfile.TemporaryDirectory() as folder, opscope.record(folder, keep_going=True):
        gc.disable()
        try:
            bad = torch.zeros(4).log()
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in (bad, bad[1:].exp_(), bad * 2)]
            for _ in range(1500):
                bad = bad + 1
            assert [storage() for storage in storages] == [None] * 3
            assert len(Session.active.lineage.pinned_seqs()) < 300
        finally:
            gc.enable()


def test_a_tensor_that_cannot_be_read_is_a_gap(record):
    answer = record(lambda: torch.ones(2, 2).to_mkldnn().relu()).why()
    assert (answer.verdict, answer.gaps) == ("unknown", ["the values of mkldnn tensors cannot be read"])


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_a_custom_functions_backward_is_shown_as_called_where_it_was_applied(record, mode):
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.sqrt()

        @staticmethod
        def backward(context, gradient):
            return gradient / torch.zeros(1)

    def loss_of(weight):
        return Root.apply(weight).sum()

    def program():
        weight = torch.ones(2, requires_grad=True)
        updates = torch.optim.SGD([weight])
        loss_of(weight).backward()
        updates.step()

    recording = record(program, mode=mode)
    stack = recording.stack(recording.why().origin)
    assert [frame.function for frame in stack if frame.file == __file__][-3:] == ["program", "loss_of", "backward"]


needs_float4 = pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this release has no float4")


@needs_float4
def test_a_failure_of_ours_warns_once_and_is_a_gap(record, capsys, monkeypatch):
    monkeypatch.delenv("OPSCOPE_DEBUG")
    packed, results = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), []

    answer = record(lambda: results.extend(packed.clone().shape for _ in range(3))).why()

    assert results == [(2,)] * 3
    assert capsys.readouterr().err.count("could not record") == 1
    assert answer.verdict == "unknown"


@needs_float4
def test_with_opscope_debug_a_failure_of_ours_is_raised(record):
    packed = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with pytest.raises((RuntimeError, NotImplementedError), match="Float4"):
        record(packed.clone)


def test_a_framework_that_cannot_be_hooked_keeps_none_of_the_hooks(record, monkeypatch):
    monkeypatch.delenv("OPSCOPE_DEBUG")
    monkeypatch.setattr(torch.amp, "GradScaler", object)
    plain, seen = dict(vars(torch.nn.Module)), []

    recording = record(lambda: seen.append(dict(vars(torch.nn.Module))))

    (facts,) = (json.loads(path.read_text()) for path in recording.path.glob("*/process.json"))
    assert (seen, facts["gaps"][0]["id"]) == ([plain], "not_hooked")
