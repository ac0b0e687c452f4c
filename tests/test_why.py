"""The origin and the mechanism, for each kind of fault. The line to blame ends in `# here`."""

import inspect
import io
import math
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import opscope
from opscope.analysis.results import TrendPoint
from opscope.analysis.why.growth import rising_tail

pytestmark = pytest.mark.filterwarnings("ignore")
INF, NAN = math.inf, math.nan
FAULTS, HEALTHY = [], []


def fault(mechanism, *words, harm=None):
    return lambda program: FAULTS.append(pytest.param(program, mechanism, words, harm, id=program.__name__))


def healthy(program):
    HEALTHY.append(pytest.param(program, id=program.__name__))


def values(*numbers, **options):
    return torch.tensor(numbers, dtype=options.pop("dtype", torch.float32), **options)


def descend(parameter, loss):
    loss.backward()
    torch.optim.SGD([parameter], lr=0.1).step()


@pytest.mark.parametrize(
    ("compute", "mechanism", "words"),
    [
        (lambda: values(1, 0).log(), "domain", "log of zero: input[1] = 0.0 gave -inf (1 of 2 elements)"),
        (lambda: values(-2).log2(), "domain", "log of a negative number"),
        (lambda: values(-1).log1p(), "domain", "log1p of -1"),
        (lambda: values(4, -1e-7).sqrt(), "domain", "sqrt of a negative number: input[1] = -1e-07"),
        (lambda: values(0).rsqrt(), "domain", "sqrt of zero"),
        (lambda: values(1.0000001).acos(), "domain", "acos outside its domain [-1, 1]: input[0] = 1.0000001"),
        (lambda: values(1).atanh(), "domain", "(-1, 1)"),
        (lambda: values(-8) ** 0.5, "domain", "negative base"),
        (lambda: values(0) ** -2, "domain", "zero to a negative power"),
        (lambda: torch.ones(2, 2) / values(1, 0), "domain", "input[0, 1] = 1.0 and other[1] = 0.0 gave inf"),
        (lambda: 1 / values(0), "domain", "division by zero"),
        (lambda: values(1) % 0, "domain", "division by zero"),
        (lambda: torch.zeros(2**17).log_(), "domain", "log of zero"),
        (lambda: torch.logdet(-torch.eye(3)), "domain", "outside its domain"),
        (lambda: values(100).exp(), "overflow", "The largest float32 is 3.4028e+38"),
        (lambda: values(300, dtype=torch.half).square(), "overflow", "The largest float16 is 65504"),
        (lambda: values(7e4).half(), "overflow", "input[0] = 70000 gave inf"),
        (lambda: values(710, dtype=torch.double).exp(), "overflow", "float64"),
        (lambda: torch.full((9,), 1e4, dtype=torch.half).sum(), "overflow", "overflow in sum"),
        (lambda: values(INF) - values(INF), "inf_minus_inf", "inf - inf"),
        (lambda: values(0) * values(INF), "zero_times_inf", "0 * inf"),
        (lambda: values(1, 0) * -INF, "zero_times_inf", "input[1] = 0.0 and other = -inf"),
        (lambda: values(1) * NAN, "scalar", "other = NaN"),
        (lambda: values(1, 2) + torch.tensor(float("nan")), "scalar", "scalar"),
        (lambda: torch.full((2, 2), -INF).softmax(1), "masked_softmax", "every entry of a row is -inf"),
        (lambda: torch.ones(0).mean(), "empty_reduction", "empty tensor"),
        (lambda: torch.ones(3, 1).var(1), "empty_reduction", "single sample"),
        (lambda: F.cross_entropy(torch.ones(1, 2), torch.tensor([-100])), "empty_reduction", "ignored"),
        (lambda: values(1).half() / (values(0).half() + 1e-8), "epsilon_underflow", "1e-08 rounds to 0 in float16"),
        (lambda: F.normalize(torch.zeros(1, 2, dtype=torch.half)), "epsilon_underflow", "1e-12 rounds to 0"),
        (lambda: torch.linalg.slogdet(torch.zeros(2, 2))[1], "singular_matrix", "singular"),
        (lambda: torch.special.bessel_y0(values(-3)), "unknown", "special_bessel_y0 made a non-finite value"),
    ],
)
def test_one_op(compute, mechanism, words, record):
    answer = record(lambda: compute().sum().item()).why()
    assert (answer.verdict, answer.mechanism_id) == ("fault", mechanism), answer
    assert (answer.origin.file, answer.origin.line) == (__file__, compute.__code__.co_firstlineno)
    assert words in answer.mechanism


@fault("singular_gradient", "derivative of sqrt", harm="gradient")
def a_singular_gradient():
    x = values(0, 1, requires_grad=True)
    root = x.sqrt()  # here
    descend(x, root.sum())


@fault("unselected_branch", "sqrt of a negative number", "unselected where branch")
def a_branch_that_is_nan_going_forward():
    x = values(-1, 1, requires_grad=True)
    root = x.sqrt()  # here
    descend(x, torch.where(x > 0, root, x).sum())


@fault("unselected_branch", "derivative of sqrt is infinite at 0")
def a_branch_that_is_singular_only_going_backward():
    x = values(0, 1, requires_grad=True)
    root = x.sqrt()  # here
    descend(x, torch.where(x > 0, root * 2, x).sum())


@fault("growth", "rose from", "overflow")
def divergence():
    x = values(1, requires_grad=True)
    for _ in range(99):
        loss = x * x  # here
        x.grad = None
        loss.backward()
        x.data -= 40 * x.grad


@fault("overflow")
def one_spike_is_no_growth():
    model = nn.Linear(1, 1)
    for scale in (1, 1.2, 1.5, 1e12, 1e30):
        loss = model(values(scale)).square()  # here
        loss.backward()


@fault("uninitialised", "uninitialised memory")
def a_row_that_was_never_filled():
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        rows = torch.empty(3, 2)  # here
    finally:
        torch.use_deterministic_algorithms(False)
    rows[:2] = 1
    rows.mean().item()


@fault("bad_data", "already held NaN", "[2]")
def data_that_nothing_masks():
    array = np.sqrt(np.array([1, 4, -1], np.float32))
    x = torch.from_numpy(array)  # here
    (x * 2).mean().item()


@fault("bad_data")
def data_that_numpy_spoils_after_it_was_shared():
    array = np.ones(2, np.float32)
    x = torch.from_numpy(array)
    array[0] = NAN
    doubled = x * 2  # here
    doubled.mean().item()


@fault("masked_gradient", "masked NaN reached a gradient")
def missing_data_masked_too_late():
    y, x = torch.from_numpy(np.array([1, NAN], np.float32)), values(0, 0, requires_grad=True)
    squared = (x - y) ** 2  # here
    descend(x, squared[~y.isnan()].sum())


@fault("masked_softmax")
def a_mask_built_in_numpy():
    mask = torch.from_numpy(np.full(2, -INF, np.float32))
    weights = (values(1, 2) + mask).softmax(0)  # here
    weights.sum().item()


@fault("masked_reduction", "whole row is masked")
def pooling_over_nothing():
    pooled = torch.ones(2, 3).masked_fill(values(0, 1).bool()[:, None], -INF).amax(1)  # here
    (pooled @ values(1, -1)).item()


@fault("domain", "log of zero")
def the_source_whose_elements_survive():
    decoy = values(0, 1) / values(0, 1)
    culprit = values(1, 0).log()  # here
    torch.cat([decoy, culprit])[1:].sum().item()


@fault("masked_softmax")
def a_nan_that_a_mask_replaces_is_not_blamed():
    scores = (values(0, 0) / 0).masked_fill(values(1, 1).bool(), -INF)
    scores.softmax(0).sum().item()  # here


@fault("domain", "log of zero")
def a_new_value_beside_missing_ones():
    logs = values(NAN, 0, 1).log()  # here
    logs.nansum().item()


@fault("domain", harm="choice")
def the_indices_of_a_maximum():
    scores = values(1, -1).sqrt()  # here
    (scores.max(0).indices == 1).sum()


@fault("domain", harm="state")
def a_buffer_that_is_replaced():
    model = nn.BatchNorm1d(2)
    model(torch.randn(3, 2))
    model.running_var = model.running_var / 0  # here


@fault("domain", harm="error")
def the_programs_own_assertion():
    x = values(-1).log()  # here
    assert not x.isnan().any()


@fault("domain", harm="error")
def an_op_that_refuses_nan():
    p = values(-1).sqrt()  # here
    F.binary_cross_entropy(p, values(1))


@fault("domain", harm="read_out")
def through_a_file():
    file = io.BytesIO()
    torch.save(values(1, 0).log(), file)  # here
    file.seek(0)
    print(torch.load(file))


@fault("domain", harm="loss")
def what_stops_the_run_comes_before_a_read_out():
    (values(0) / 0).item()
    values(0, requires_grad=True).log().backward()  # here


@fault("singular_gradient", "derivative of acos_")
def an_op_in_place_on_a_view():
    x = values(1, 0, requires_grad=True)
    hidden = (x * 1).view(1, 2)
    hidden.acos_()  # here
    descend(x, F.mse_loss(hidden, torch.ones(1, 2)))


@fault("masked_softmax")
def a_padded_sequence_in_stock_attention():
    attention, x = nn.MultiheadAttention(4, 2, batch_first=True), torch.randn(2, 3, 4)
    padding = torch.arange(3) >= torch.tensor([[2], [0]])
    mixed, _ = attention(x, x, x, key_padding_mask=padding)  # here
    mixed.sum().backward()


@fault("zero_times_inf")
def a_mask_that_is_added_and_averaged_before_it_does_harm():
    logits = torch.randn(3, 2, 5).index_add(2, torch.tensor([4]), torch.full((3, 2, 1), -INF)).mean(0)
    logits.tolist()
    entropy = logits.exp() * logits  # here
    entropy.sum().item()


@fault("bad_data")
def bad_features_beside_masked_labels():
    table = np.ones((3, 3), np.float32)
    table[1, 0] = table[2, 2] = NAN
    rows = torch.from_numpy(table)  # here
    features, labels = rows[:, :2], rows[:, 2]
    known = ~labels.isnan()
    (features.sum(1)[known] - labels[known]).mean().item()


@fault("bad_data")
def data_that_is_only_asked_about():
    x = torch.from_numpy(np.array([1, NAN]))  # here
    print(x.isnan().any(), x.isfinite().sum(), x.mean())


@fault("unmasked", "spread it")
def missing_data_that_is_multiplied_by_its_mask():
    y = torch.from_numpy(np.array([1, NAN]))
    errors = y.square() * y.isfinite()
    errors.sum().item()  # here


@fault("domain", harm="loss")
def an_infinity_that_comes_back_as_a_number():
    ratio = (values(1) / 0).item()  # here
    (values(1, 2, requires_grad=True) * (ratio / 2)).mean().backward()


@fault("domain", harm="error")
def a_matrix_that_cholesky_refuses():
    matrix = torch.zeros(2, 2) / 0  # here
    torch.linalg.cholesky(matrix)


@fault("domain", harm="error")
def a_check_that_logs_before_it_raises():
    loss = values(-1).sqrt()  # here
    if loss.isnan():
        print([torch.randn(3).std() for _ in range(9)])
        raise RuntimeError("bad loss")


@fault("singular_gradient", harm="error")
def anomaly_mode_raises_first():
    with torch.autograd.detect_anomaly():
        root = values(0, requires_grad=True).sqrt()  # here
        (root * 0).backward()


@fault("epsilon_underflow", "1e-08 is lost beside 1 in float32")
def an_epsilon_beside_one():
    p = values(50).sigmoid().clamp(1e-8, 1 - 1e-8)
    (1 - p).log().item()  # here


def scaled_steps(loss_of, steps, scale):
    x = values(0, 1, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([x], lr=0.1), torch.amp.GradScaler("cpu", init_scale=scale)
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(loss_of(x)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_([x], 1).item()
        scaler.step(optimizer)
        scaler.update()


@fault("singular_gradient", harm="scaler")
def a_scaler_that_never_recovers():
    scaled_steps(lambda x: x.sqrt().sum(), 9, 4.0)  # here


@healthy
def a_scaler_that_is_still_backing_off():
    scaled_steps(lambda x: x.sqrt().sum(), 2, 4.0)


@healthy
def a_scaler_written_by_hand():
    weight, scale = values(1, requires_grad=True), 2.0**18
    for _ in range(6):
        weight.grad = None
        (weight.half().square().float().sum() * scale).backward()
        if not math.isfinite(weight.grad.norm().item()):
            scale /= 2
    assert scale < 2.0**16


@fault("overflow")
def memory_that_numpy_fills_is_not_uninitialised():
    buffer = torch.empty(2)
    buffer.numpy()[:] = 1e30
    buffer.square().tolist()  # here


@healthy
def deliberate_values_read_out():
    mask = torch.zeros(2, 2).masked_fill(torch.eye(2).bool(), -INF)
    print(mask, (mask + 1).log_softmax(1).tolist(), mask.min().item(), torch.empty(99), torch.tensor(INF).item())


@healthy
def missing_data_carried_along():
    y = torch.from_numpy(np.array([1, NAN]))
    (y * 2 + 1).numpy(), y.sort().indices.tolist(), y.nanmean().item()


@healthy
def constants_and_initial_values_in_state():
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("lowest", torch.tensor(INF))
            self.register_buffer("mask", torch.ones(2, 2).tril().log())
            self.scores = nn.Parameter(torch.eye(2))
            self.scores.data.log_()

        def forward(self, x):
            self.lowest.fill_(INF)
            self.mask = torch.ones(2, 2).tril().log()
            return (x + self.mask + self.scores).softmax(1).square().sum()

    chain = Chain()
    for _ in range(2):
        descend(chain.scores, chain(torch.randn(2, 2)))


@healthy
def results_that_are_allowed():
    with opscope.allow():
        recall = values(0, 1) / values(0, 2)
        recall.mean().item()
    print(recall * 100)


@pytest.mark.parametrize(("program", "mechanism", "words", "harm"), FAULTS)
def test_fault(program, mechanism, words, harm, tmp_path, answer_unasked):
    with pytest.raises((opscope.Fault, AssertionError, RuntimeError, StopIteration)), opscope.record(tmp_path):
        program()
        raise StopIteration
    answer = opscope.open(tmp_path).why()

    lines, first = inspect.getsourcelines(program)
    (expected,) = [first + at for at, line in enumerate(lines) if line.endswith("# here\n")]
    assert answer.verdict == "fault", answer
    assert (answer.origin.line, answer.mechanism_id) == (expected, mechanism), answer
    assert [word for word in words if word not in answer.mechanism] == []
    assert harm in (None, answer.harm.kind)
    assert answer.path[0].seq == answer.origin.seq
    assert answer.remedy


@pytest.mark.parametrize("program", HEALTHY)
def test_healthy(program, record):
    answer = record(program).why()
    assert answer.verdict == "healthy", answer


def test_a_bad_loss_under_a_scaler_is_reported_without_stopping(tmp_path, answer_unasked):
    with opscope.record(tmp_path):
        scaled_steps(lambda x: x.log().sum(), 3, 1024.0)
    recording = opscope.open(tmp_path)
    assert (recording.why().harm.kind, recording.run_info().steps) == ("loss", 3)


def test_a_parameter_that_was_spoiled_before_the_recording_is_not_blamed_on_its_first_use(record):
    weight = nn.Parameter(values(-1).sqrt())
    answer = record(lambda: (weight * 2).sum().backward()).why()
    assert (answer.verdict, "older than" in answer.summary) == ("unknown", True)


@pytest.mark.parametrize(("leaves", "verdict"), [(True, "fault"), (False, "healthy")])
def test_a_bad_loss_that_the_program_finds_is_a_fault_if_it_ends_the_run(leaves, verdict, record):
    def program():
        model = nn.Linear(1, 1)
        for step in range(3):
            loss = (model(values(1)) * 0 + (1 if step != 1 else -1)).sqrt()
            if loss.isnan():
                if leaves:
                    break
                continue
            loss.backward()

    answer = record(program).why()
    assert answer.verdict == verdict
    assert leaves or re.fullmatch(r"The program discarded a .* once, at .* from sqrt, .* step 1.", answer.details[0])


def test_a_model_that_is_only_written_is_checked_at_the_end(record):
    merged = []

    def program():
        merged.append(nn.Linear(1, 1))
        merged[0].load_state_dict({name: value * 0 / 0 for name, value in merged[0].state_dict().items()})

    assert record(program).why().harm.kind == "state"


@pytest.mark.parametrize("is_handled", [True, False])
def test_a_later_failure_is_not_blamed_on_a_nan_that_was_tested_for(is_handled, tmp_path):
    with pytest.raises((KeyError, ValueError)), opscope.record(tmp_path):
        ratio = values(0, 1) / 0
        if ratio.isnan().any() and is_handled:
            ratio.nan_to_num()
            raise ValueError("something else")
        {}["key"]
    assert opscope.open(tmp_path).why().verdict == "unknown"


def test_an_unrelated_exception_is_not_blamed_on_a_harmless_nan(tmp_path):
    with pytest.raises(RuntimeError), opscope.record(tmp_path):
        ratio = values(0, 1) / 0
        ratio[~ratio.isnan()] @ torch.ones(5)
    answer = opscope.open(tmp_path).why()
    assert (answer.verdict, "exception (RuntimeError" in answer.summary) == ("unknown", True)


def test_of_two_sources_in_one_element_the_one_not_yet_used_harmlessly_is_blamed(record):
    def program():
        log_mask = values(0, 1).log()
        log_mask.exp()
        (log_mask - values(100, 0).exp()).sum().item()

    answer = record(program).why()
    assert (answer.origin.op, [site.op for site in answer.other_sources]) == ("exp", ["log"])


@pytest.mark.parametrize("seed", range(12))
def test_the_blamed_op_is_the_one_whose_element_is_read_however_it_was_shuffled(seed, record):
    """A twin of finite numbers goes through the same moves, and so says where each element came from."""
    generator, expected = random.Random(seed), []

    def moved(move, tensor, order):
        if move == 0:
            return tensor[order]
        if move == 1:
            return torch.cat([tensor[5:], tensor[:5]]).view(3, 4).T.reshape(-1)
        if move == 2:
            return torch.where(order % 2 == 0, tensor, tensor.flip(0))
        if move == 3:
            tensor[:4] = tensor[8:].clone()
            return tensor
        return torch.zeros(12).index_copy_(0, order, tensor).mul_(1)

    def program():
        sources = {
            "log": values(-1, -1, -1, -1).log(),
            "sqrt": values(-1, -1, -1, -1).sqrt(),
            "acos": values(2, 2, 2, 2).acos(),
        }
        real, twin = torch.cat(list(sources.values())), torch.arange(12.0) // 4
        for _ in range(8):
            move, order = generator.randrange(5), torch.tensor(generator.sample(range(12), 12))
            real, twin = moved(move, real, order), moved(move, twin, order)
        at = generator.randrange(12)
        expected.append(list(sources)[int(twin[at])])
        real[at].item()

    assert [record(program).why().origin.op] == expected


@given(st.integers(6, 500), st.floats(1e3, 1e30), st.randoms())
def test_steady_growth_is_seen_through_noise_and_noise_alone_is_not(steps, factor, generator):
    noise = [generator.uniform(1, 1.5) for _ in range(steps)]
    growing = [TrendPoint(step, factor ** (step / steps) * noise[step]) for step in range(steps)]

    assert len(rising_tail(growing)) >= 3
    assert rising_tail([TrendPoint(step, noise[step]) for step in range(steps)]) == []
