"""The path for accelerators, forced on for the CPU: it waits seldom, and gives what the immediate path gives."""

import ctypes
import gc
import json
import math
import random
import re
import runpy
import sys
import time
import weakref

import pytest
import torch
from harness import CASES
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import opscope
from opscope.capture.torch import backlog, batches, values
from opscope.runner import block as recording_block
from opscope.runner.answer import Answer

pytestmark = pytest.mark.filterwarnings("ignore")
SWITCH = "OPSCOPE_CPU_AS_ACCELERATOR"
READS = ("Tensor.item", "Tensor.any", "Tensor.argmax", "ndarray.tobytes")
EXPECTED = json.loads((CASES / "torch" / "expected.json").read_text())
SCRIPTS = [CASES / "torch" / name for name, case in EXPECTED.items() if case.get("basic")]
SCRIPTS.remove(CASES / "torch" / "torch_compile_acos.py")  # it is slow to start, and runs eagerly


@pytest.fixture(params=["native", pytest.param("python", marks=pytest.mark.thorough)])
def tap(request, monkeypatch):
    monkeypatch.setenv("OPSCOPE_TAP", request.param)


@pytest.fixture
def both(record, monkeypatch, tap):
    """Records a program on each path, holds the two to the same rows and answer, and returns that answer."""

    # `record` would start a process to word each fault, which takes longer than all the rest.
    monkeypatch.setattr(recording_block, "ask_why", lambda *_, **__: Answer(3, "a fault"))

    def compare(program, **options):
        recordings = []
        for switch in ("", "1"):
            monkeypatch.setenv(SWITCH, switch)
            recordings.append(record(program, **options))
        for table in ("events", "flows", "operands", "harms"):
            immediate, batched = (rows(recording, table) for recording in recordings)
            assert batched[: len(immediate)] == immediate  # a stop comes some ops later
        immediate, batched = (recording.why() for recording in recordings)
        assert (batched.verdict, batched.origin, batched.mechanism, batched.path, batched.gaps) == (
            immediate.verdict, immediate.origin, immediate.mechanism, immediate.path, immediate.gaps,
        )  # fmt: skip
        return batched

    return compare


def rows(recording, name):
    """With sites by name. Which of two zeros ends a range depends on the kernel."""
    sites = {own["id"]: (own["name"], own["dtype"], own["stack"]) for own in recording.table("sites").to_pylist()}
    found = recording.table(name).to_pylist()
    found = (row | {"time": None, "duration": None, "site": sites.get(row.get("site"))} for row in found)
    return [re.sub(r"-0\.0\b", "0.0", repr(row)) for row in found]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_case_has_the_same_answer(script, both, request):
    expected = json.loads((script.parent / "expected.json").read_text())[script.name]
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))  # some cases turn it on

    answer = both(lambda: runpy.run_path(str(script), run_name="__main__"))

    assert answer.verdict == expected["verdict"]
    assert answer.verdict == "healthy" or answer.origin.line in expected["lines"]


@pytest.mark.parametrize("budget", [2**27, 100], ids=["copies", "drains"])
def test_values_that_are_overwritten_before_the_fetch_still_explain_the_birth(budget, both, monkeypatch):
    monkeypatch.setattr(backlog, "_LEAST_BUDGET", budget)

    def program():
        weight, sizes = torch.ones(4, requires_grad=True), torch.arange(8.0)
        logs = sizes.log()
        total = logs[:4] * 2
        sizes.add_(5)
        logs[:2] = 1
        torch._foreach_zero_([logs, sizes])
        total.mul_(0).unsqueeze_(0)
        (total * weight).sum().backward()

    answer = both(program)

    assert answer.origin.op == "log"
    assert "input[0] = 0.0 gave -inf" in answer.mechanism


def test_tensors_that_are_overwritten_together_keep_their_own_histories(both):
    def program():
        weight, sizes = torch.ones(3, requires_grad=True), torch.arange(6.0)
        tensors = [sizes + 1, sizes.log(), sizes.double() + 1, sizes.flip(0), sizes[:3] + 2]
        tensors[1][3:] = (sizes[3:] - 9).sqrt()
        torch._foreach_mul_(tensors, 2)
        torch._foreach_reciprocal_(tensors[2:])
        kept = tensors[1][3:] + tensors[3][3:]
        torch._foreach_zero_(tensors)
        (kept * weight).sum().backward()

    assert both(program).origin.op == "sqrt"


@torch.library.custom_op("backlog_tests::root", mutates_args=())
def custom_root(values: torch.Tensor) -> torch.Tensor:
    return values.sqrt()


def updated_in_a_list():
    tensors = [torch.ones(2), torch.ones(4)]
    torch._foreach_addcdiv_(tensors, [own + 1 for own in tensors], [own + 2 for own in tensors], [0.5, 2])
    return tensors[1]


LARGE = 2**17  # elements, too many to be copied before a write in place
TELLABLE = {
    "zeros": lambda: torch.zeros(4),
    "zeroed": lambda: torch.empty(4).zero_(),
    "computed": lambda: torch.ones(4).exp(),
    "updated": lambda: torch.ones(4).mul_(2),
    "foreach": lambda: torch._foreach_sqrt([torch.ones(2), torch.ones(4)])[1],
    "foreach in place": updated_in_a_list,
    "random": lambda: torch.randn(4),
    "random in place": lambda: torch.ones(4).exponential_(),
    "attention": lambda: nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 2)),
    "rectified": lambda: fetched(torch.ones(LARGE)).relu_(),
}
UNTELLABLE = {"custom": lambda: custom_root(torch.ones(4)), "in place": lambda: fetched(torch.ones(LARGE)).div_(2)}


def fetched(tensor):
    tensor[0].tolist()
    return tensor


def overwrite(address):
    ctypes.c_float.from_address(address).value = math.nan


def overwrite_from_cpp(tensor):
    """Python is not asked for the address."""
    overwrite(torch._C.TensorBase.data_ptr(tensor))


def use(tensor):
    (tensor * torch.ones((), requires_grad=True)).sum().backward()


@pytest.mark.parametrize("name", TELLABLE)
def test_an_op_is_not_blamed_for_what_an_extension_wrote_to_its_result(name, record, monkeypatch, tap):
    monkeypatch.setenv(SWITCH, "1")

    def program():
        for _ in range(2):  # the native tap takes an op from its second run on
            overwrite_from_cpp(result := TELLABLE[name]())
            opscope.step()
        use(result)

    assert record(program).why().verdict == "unknown"


@pytest.mark.parametrize("name", UNTELLABLE)
def test_no_op_is_blamed_for_what_a_kernel_wrote_to_an_address_that_python_gave(name, record, monkeypatch, tap):
    monkeypatch.setenv(SWITCH, "1")

    def program():
        for _ in range(2):
            overwrite((result := UNTELLABLE[name]()).data_ptr())
            opscope.step()
        use(result)

    answer = record(program).why()

    assert (answer.verdict, "overwrites results" in answer.summary) == ("unknown", False)


@pytest.mark.parametrize("name", UNTELLABLE)
def test_a_birth_that_cannot_be_told_is_in_doubt_once_a_result_was_overwritten(name, record, monkeypatch, tap):
    monkeypatch.setenv(SWITCH, "1")

    def program():
        overwrite_from_cpp(torch.zeros(4))
        overwrite_from_cpp(result := UNTELLABLE[name]())
        use(result)

    answer = record(program).why()

    assert (answer.verdict, "overwrites results" in answer.summary) == ("unknown", True)


@pytest.mark.parametrize(
    ("op", "make"),
    [
        ("root", lambda: custom_root(-torch.ones(4))),
        ("foreach_sqrt", lambda: torch._foreach_sqrt([torch.ones(2), -torch.ones(4)])[1]),
        ("foreach_div_", lambda: torch._foreach_div_([torch.ones(2), torch.zeros(4)], [1, 0])[1]),
        ("div_", lambda: fetched(torch.zeros(LARGE)).div_(0)),
        ("log_normal_", lambda: torch.ones(4).log_normal_(1000)),
    ],
)
def test_a_true_birth_keeps_its_op_though_a_kernel_reads_the_result(op, make, both):
    def program():
        for _ in range(2):
            (result := make()).data_ptr()
            opscope.step()
        use(result)

    answer = both(program)

    assert (answer.verdict, answer.origin.op) == ("fault", op)


def test_rows_that_are_due_outlast_a_flush(both):
    def program():
        values = torch.ones(3)
        for step in range(3):
            values.tolist()
            values = torch.full((2, 3), step).add(values, alpha=step + 1).sum(0)
            time.sleep(0.4)  # the writer's thread flushes meanwhile
            opscope.step()

    assert both(program).verdict == "healthy"


def test_an_allowance_and_a_step_are_those_of_the_time_that_the_op_ran(both):
    def program():
        with opscope.allow():
            intended = torch.zeros(3).log()
        unintended = torch.zeros(3).reciprocal()
        opscope.step()
        intended.tolist()
        unintended.tolist()

    answer = both(program)

    assert (answer.origin.op, answer.origin.step) == ("reciprocal", 0)


def test_a_storage_may_be_freed_under_the_backlog(both):
    def program():
        sizes = torch.zeros(1000)
        logs = sizes.log()
        sizes.untyped_storage().resize_(0)
        logs.tolist()

    assert "input[0] = 0.0" in both(program).mechanism


def test_spoiled_weights_are_not_saved(both, tmp_path):
    def program():
        model = nn.Linear(2, 2)
        model(torch.ones(2))
        model.weight.data.mul_(0).div_(0)
        torch.save(model.state_dict(), tmp_path / "weights")

    assert both(program).verdict == "fault"
    assert not (tmp_path / "weights").exists()


class Attention(nn.Module):
    def __init__(self, adds_mask):
        super().__init__()
        self.adds_mask, self.project = adds_mask, nn.Linear(8, 8)

    def forward(self, x):
        future = torch.ones(4, 4, dtype=torch.bool).triu(1)
        scores = self.project(x) @ x.mT
        if self.adds_mask:
            scores = scores + torch.zeros(4, 4).masked_fill(future, -torch.inf).expand(3, 4, 4)
        else:
            scores = scores.masked_fill(future, -torch.inf).view(3, 4, 4)
        return (scores.softmax(-1) @ x).relu_()


@pytest.mark.parametrize("adds_mask", [False, True], ids=["filled mask", "added mask"])
def test_the_waits_of_a_step_do_not_grow_with_its_ops(adds_mask, record, monkeypatch, tap):
    monkeypatch.setenv(SWITCH, "1")

    def waits_in_last_step(layers):
        waits = []

        def notice(frame, event, function):
            """Counts where opscope's own code brings a value to Python. It always goes on to test an `any`."""
            is_ours = frame.f_globals["__name__"].startswith("opscope.capture")
            if event == "c_call" and is_ours and function.__qualname__ in READS:
                waits.append(function.__name__)

        def program():
            model = nn.Sequential(*(Attention(adds_mask) for _ in range(layers)))
            optimizer = torch.optim.Adam(model.parameters())
            for step in range(2):
                sys.setprofile(notice if step else None)
                model(torch.randn(3, 4, 8)).sum().backward()
                optimizer.step()
            sys.setprofile(None)

        recording = record(program)
        assert recording.why().verdict == "healthy"
        return len(waits), recording.run_info().ops

    (few, _), (many, ops) = waits_in_last_step(1), waits_in_last_step(6)

    assert 0 < few == many < 10
    assert ops > 800


def test_the_backlog_keeps_a_bounded_amount_alive(record, monkeypatch, tap):
    monkeypatch.setenv(SWITCH, "1")
    monkeypatch.setattr(backlog, "_LEAST_BUDGET", 10 * 4000)
    alive = []

    def program():
        storages, x = weakref.WeakSet(), torch.ones(1000)
        for _ in range(100):
            x = x + 1
            storages.add(x.untyped_storage())
            alive.append(len(storages))

    gc.disable()
    try:
        record(program)
    finally:
        gc.enable()

    assert 5 < max(alive) <= 11


@given(st.lists(st.lists(st.floats(width=16), min_size=1, max_size=6), min_size=1, max_size=4), st.data())
def test_a_batch_gives_the_summaries_that_each_tensor_gives(lists, data):
    dtypes = st.sampled_from(sorted(values.NATIVE_FLOATS, key=str))
    tensors = [torch.tensor(numbers, dtype=data.draw(dtypes)).expand(2, -1) for numbers in lists]
    expected = list(map(values.summarize, tensors))

    assert batches.counted_summaries(tensors) == expected
    assert ranges_of(tensors) == [None if summary.bad else summary for summary in expected]


def ranges_of(tensors):
    ranges = batches.Ranges()
    ranges.start(tensors)
    return ranges.fetch()


def random_tensor(draw):
    """Of a size around a row's or the largest that is joined, with its extreme or non-finite values often at an end."""
    size = draw.choice([1, 2, 7, 1023, 1024, 1025, 2047, 3072, draw.randrange(1, 9000), 2**19 + draw.randrange(3)])
    tensor = torch.randn(2 * size).mul(draw.choice([1e-6, 1, 100])).add(draw.choice([-999, 0, 999]))
    tensor = tensor.to(draw.choice(sorted(values.NATIVE_FLOATS, key=str)))
    for special in draw.sample([math.nan, math.inf, -math.inf, *[6e4, -6e4] * 3], draw.randrange(3)):
        tensor[draw.choice([0, size - 1, size, -1, draw.randrange(size)])] = special
    pairs = tensor.view(size, 2)
    return draw.choice([tensor[:size], tensor[size:], tensor[0], pairs.T, pairs[:, 1], pairs.expand(2, -1, -1)])


@pytest.mark.parametrize("seed", range(8))
def test_batched_summaries_equal_those_of_each_tensor_whatever_its_size_and_layout(seed):
    draw, ranges, expected = random.Random(seed), batches.Ranges(), []
    torch.manual_seed(seed)
    for count in (150, 1, 0, 20):
        tensors = [random_tensor(draw) for _ in range(count)]
        summaries = list(map(values.summarize, tensors))
        assert batches.counted_summaries(tensors) == summaries
        ranges.start(tensors)
        expected += [None if summary.bad else summary for summary in summaries]
        for tensor in tensors:
            values.in_memory_order(tensor).fill_(math.nan)

    assert ranges.fetch() == expected
    assert ranges.fetch() == []


def test_more_than_there_is_room_to_join_keeps_each_range():
    tensors = [torch.arange(2.0**20 - at) + at for at in range(9)]
    assert [(summary.min, summary.max) for summary in ranges_of(tensors)] == [(at, 2**20 - 1) for at in range(9)]
