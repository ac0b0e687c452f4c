"""Each PyTorch feature gives the same bits under opscope as without, and is recorded with no failure of ours."""

import contextlib
import copy
import io
import pickle
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import TAP
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings("ignore")
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 4))


def train(model, x=None, forward=None, optimizer=torch.optim.AdamW, **options):
    optimizer = optimizer(model.parameters(), lr=0.01, **options)
    for _ in range(2):
        optimizer.zero_grad()
        (forward or model)(torch.randn(6, 4) if x is None else x).abs().float().mean().backward()
        optimizer.step()
    return list(model.state_dict().values())


@program
def transformer():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    return train(model, torch.randn(2, 5, 8), lambda x: model(x, x, tgt_mask=mask))


@program
def transformer_fast_path_with_nested_tensors():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    with torch.no_grad():
        return model(torch.randn(2, 5, 8), src_key_padding_mask=torch.arange(5) >= torch.tensor([[5], [3]]))


@program
def recurrent():
    lstm, gru = nn.LSTM(4, 5, 2, bidirectional=True), nn.GRU(10, 3)
    packed = nn.utils.rnn.pack_sequence([torch.randn(4, 4), torch.randn(2, 4)])
    return train(nn.ModuleList([lstm, gru]), packed, lambda x: gru(lstm(x)[0])[0].data)


@program
def convolutions_channels_last():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.InstanceNorm2d(4, affine=True)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return train(model, torch.randn(2, 3, 10, 10).to(memory_format=torch.channels_last))


@program
def optimizers():
    choices = [(torch.optim.Adam, {"foreach": True}), (torch.optim.AdamW, {"fused": True}), (torch.optim.Adafactor, {})]
    choices += [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.RAdam, {"foreach": True})]
    return [train(mlp(), optimizer=optimizer, **options) for optimizer, options in choices]


@program
def autocast_with_scaler():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(8):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(torch.randn(6, 4)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters())


@program
def dtypes():
    results = [train(mlp().to(dtype), torch.randn(6, 4).to(dtype)) for dtype in (torch.bfloat16, torch.float64)]
    z = torch.randn(3, 3, dtype=torch.complex64)
    results += [train(nn.Linear(3, 2, dtype=torch.complex64), z), z.conj() @ z.mH, z.conj().imag * 2]
    return [*results, torch.randn(4).to(torch.float8_e4m3fn).float(), torch.arange(4).to(torch.uint16).long()]


@program
def checkpointing():
    results = []
    for reentrant in (True, False):
        model, x = mlp(), torch.randn(6, 4, requires_grad=True)
        results.append(train(model, x, lambda x, m=model, r=reentrant: checkpoint(m, x, use_reentrant=r)))
    return results


@program
def double_backward_and_forward_mode():
    x = torch.randn(5, requires_grad=True)
    hessian = torch.autograd.functional.hessian(lambda x: x.sin().sum() * x.norm(), x, vectorize=True)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones(5))
        return hessian, torch.autograd.forward_ad.unpack_dual(dual.exp() * torch.randn(5)).tangent


@program
def function_transforms():
    model, x = nn.Linear(4, 2), torch.randn(3, 4)

    def loss(parameters, row):
        return torch.func.functional_call(model, parameters, row).square().sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
    return per_sample, torch.func.hessian(lambda x: x.tanh().sum())(x[0]), torch.func.functionalize(torch.relu_)(x)


@program
def inference_mode():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Softmax(-1))
    with torch.inference_mode():
        out = model(torch.randn(3, 4)).to(torch.float64).to(torch.float64).reshape(-1)
        return out, out[0].item(), model[1].running_mean, torch.multinomial(out, 2)


@program
def compiled():
    model = mlp()
    return train(model, forward=torch.compile(model, backend="eager", fullgraph=True))


@program
def higher_order_ops():
    x, q = torch.randn(3), torch.randn(1, 1, 16, 16)
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), flex_attention(q, q, q)


@program
def export_and_fx():
    model, x = mlp().eval(), torch.randn(2, 4)
    exported = torch.export.export(model, (x,))
    graph = torch.fx.experimental.proxy_tensor.make_fx(model)(x)
    return exported.module()(x), len(exported.graph.nodes), len(graph.graph.nodes), torch.fx.symbolic_trace(model)(x)


@program
def export_by_the_compiler():
    torch.compiler.reset()  # an older release allows a process only a few exports
    model, x = mlp().eval(), torch.randn(2, 4)
    return torch.export.export(model, (x,), strict=True).module()(x), torch._dynamo.export(model)(x).graph_module(x)


@program
def torchscript():
    model, x = mlp().eval(), torch.randn(2, 4)
    traced = torch.jit.trace(model, x)
    return torch.jit.script(model)(x), traced(x), len(list(traced.inlined_graph.nodes()))


@program
def sparse():
    dense = torch.randn(4, 4).relu()
    weights = train(nn.Embedding(9, 3, sparse=True), torch.tensor([1, 1, 4]), optimizer=torch.optim.SparseAdam)
    return weights, torch.sparse.mm(dense.to_sparse(), dense), dense.to_sparse_csr() @ dense


@program
def nested():
    pieces = [torch.randn(2, 3), torch.randn(4, 3)]
    jagged, strided = (torch.nested.nested_tensor(pieces, layout=layout) for layout in (torch.jagged, torch.strided))
    return (jagged * 2).sin().values(), F.linear(jagged, torch.randn(2, 3)).values(), (strided + strided).unbind()


@program
def meta_and_lazy():
    with torch.device("meta"):
        model = mlp()
        shape = model(torch.randn(2, 4)).shape
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.normal_(parameter)
    return tuple(shape), train(model), nn.LazyLinear(3)(torch.randn(2, 5))


@program
def subclasses():
    class Tagged(torch.Tensor):
        calls = 0

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            cls.calls += 1
            return super().__torch_function__(func, types, args, kwargs)

    tagged = torch.randn(3, requires_grad=True).as_subclass(Tagged)
    (tagged.exp() + 1).sum().backward()
    pair = TwoTensor(torch.randn(3), torch.randn(3)).requires_grad_()
    pair.sin().sum().backward()
    return tagged.tolist(), Tagged.calls, pair.grad.a


@program
def quantised():
    model = torch.ao.quantization.quantize_dynamic(mlp().eval(), {nn.Linear})
    return model(torch.randn(2, 4)), torch.quantize_per_tensor(torch.randn(4), 0.1, 0, torch.qint8).dequantize()


@program
def another_dispatch_mode():
    with FlopCounterMode(display=False) as counter:
        weights = train(mlp())
    return weights, counter.get_total_flops()


@program
def copies_and_files():
    model, file = mlp(), io.BytesIO()
    model.register_buffer("mask", torch.full((2,), -torch.inf))
    torch.save(model.state_dict(), file)
    file.seek(0)
    first, second = torch.randn(2), torch.randn(3)
    torch.utils.swap_tensors(first, second)
    return torch.load(file), train(copy.deepcopy(model)), pickle.loads(pickle.dumps(model)).mask, first.resize_(9)[:3]


@program
def numpy_and_dlpack():
    array = np.ones(4, np.float32)
    shared = torch.from_numpy(array)
    array += 1
    return shared * 2, np.asarray(shared.sqrt()).tolist(), torch.from_dlpack(array) + 1, str(shared), f"{shared[0]:.1f}"


@program
def threads():
    model, results = mlp().eval(), []
    x = torch.randn(6, 4)
    workers = [threading.Thread(target=lambda: results.append(model(x))) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sum(results).sum().backward()
    return results, model[0].weight.grad


@program
def data_loader_workers():
    loader = DataLoader(TensorDataset(torch.randn(8, 4)), batch_size=4, shuffle=True, num_workers=2)
    model = mlp()
    return [train(model, x) for (x,) in loader]


@program
def parametrisations_and_hooks():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 4))
    model[1].register_full_backward_hook(lambda module, into, out: (into[0] * 2,))
    model[1].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    with torch.autograd.graph.save_on_cpu():
        return train(model)


@program
def unusual_shapes_and_out():
    out, rows = torch.empty(0), torch.randn(3, 3)
    torch.mul(rows, 2, out=out)
    torch.max(rows, 1, out=(rows.new_empty(3), torch.empty(3, dtype=torch.long)))
    empty = torch.zeros(0, 3).exp().sum(0)
    return (
        out.t_().unsqueeze_(0),
        empty,
        torch.tensor(1.0).expand(4, 4).exp(),
        rows.view(torch.int32).view(torch.float32),
    )


@program
def linear_algebra():
    x = torch.randn(4, 4, requires_grad=True)
    spd = x @ x.T + torch.eye(4)
    terms = torch.linalg.cholesky(spd), torch.linalg.eigvalsh(spd), torch.linalg.svdvals(x), torch.logdet(spd)
    sum(term.sum() for term in terms).backward()
    return terms, x.grad


@program
def formulas_that_pytorch_swaps_under_any_mode():
    x, fill = torch.randn(9, 9, requires_grad=True), torch.tensor(0.5, requires_grad=True)
    (x.prod() + x.prod(1).sum() + (x[0].masked_fill(x > 0, fill) * x).sum()).backward()
    matrix = x.detach()
    batched = torch.func.vmap(torch.func.grad(lambda row: row.prod() * 0 + torch.linalg.svdvals(row[None]).sum()))(
        matrix
    )
    checkpoint(lambda x: x.prod() * 0, x, use_reentrant=False).backward()
    return (
        x.grad,
        fill.grad,
        torch.linalg.svdvals(matrix),
        torch.linalg.eigvalsh(matrix, "U"),
        matrix.norm("nuc"),
        batched,
    )


@program
def kernels_that_call_other_ops():
    with torch.autocast("cpu"):
        bilinear = F.bilinear(torch.randn(2, 3), torch.randn(2, 4), torch.randn(5, 3, 4))
    weights = [train(mlp(), **options)[0]._version for options in ({"foreach": True}, {"fused": True})]
    return bilinear, weights, torch.linalg.pinv(torch.randn(3, 4, dtype=torch.complex64))


def same_bits(left, right):
    if isinstance(left, torch.Tensor):
        return left.dtype == right.dtype and left.shape == right.shape and bits(left) == bits(right)
    return left == right


def bits(tensor):
    return tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1).view(torch.uint8).tolist()


@pytest.mark.parametrize("options", [{}, {"detail": "stats", "watch": ".*"}], ids=["health", "everything"])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_results_are_unchanged(program, options, record):
    recorded_unchanged(program, record, **options)


def recorded_unchanged(program, record, **options):
    torch.manual_seed(0)
    plain = pytree.tree_leaves((program(), torch.rand(1)))
    recorded = []

    recording = record(lambda: recorded.extend(pytree.tree_leaves((program(), torch.rand(1)))), **options)

    answer = recording.why()
    assert answer.verdict == "healthy", answer
    assert len(recorded) == len(plain)
    assert [at for at, pair in enumerate(zip(plain, recorded, strict=True)) if not same_bits(*pair)] == []
    return recording


# Threads and workers race, and in the others PyTorch itself runs other ops under a dispatch mode.
WITH_OTHER_OPS = (
    threads,
    data_loader_workers,
    function_transforms,
    export_by_the_compiler,
    sparse,
    formulas_that_pytorch_swaps_under_any_mode,
)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_the_python_tap_keeps_the_results_too_and_gives_the_same_names(program, record, monkeypatch):
    def ops(recording):
        found = recording.sql("SELECT name, op, phase FROM events JOIN sites ON site = id ORDER BY seq").to_pylist()
        return [(own["name"], own["phase"]) for own in found if own["op"] not in ("detach", "alias")]

    monkeypatch.setenv(TAP, "python")
    by_python = ops(recorded_unchanged(program, record))
    monkeypatch.setenv(TAP, "native")

    assert program in WITH_OTHER_OPS or ops(record(program)) == by_python[:-1]  # the last is the test's own draw


def paths_that_a_dispatch_mode_changes():
    weights, x = torch.randn(1, 33, 65), (torch.rand(4, 7) + 0.5).requires_grad_()
    checkpoint(lambda x: x.prod() + x.cumprod(1).sum(), x, use_reentrant=False).backward()
    with torch.autocast("cpu"):
        inverse = torch.linalg.pinv(torch.randn(3, 4))
    return torch.randn(5, 9, 33, requires_grad=True) @ weights, x.grad, torch.func.grad(torch.prod)(x), inverse


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_the_native_tap_changes_no_bit_where_a_dispatch_mode_would(mode, record, monkeypatch):
    monkeypatch.setenv(TAP, "native")
    recorded_unchanged(paths_that_a_dispatch_mode_changes, record, mode=mode)


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize("within", ["subclass", "mode"])
def test_the_ops_that_a_subclass_or_another_mode_runs_are_seen(within, mode, record, tap):
    def program():
        weight, values = torch.ones(2, requires_grad=True), -torch.ones(2)
        with FlopCounterMode(display=False) if within == "mode" else contextlib.nullcontext():
            roots = values.sqrt() if within == "mode" else TwoTensor(values, values).sqrt().a
        (roots * weight).sum().backward()

    assert record(program, mode=mode).why().origin.op == "sqrt"


@pytest.mark.parametrize("program", [transformer, convolutions_channels_last, autocast_with_scaler, optimizers, sparse])
def test_the_native_tap_writes_what_the_recorder_writes(program, record):
    def rows(recording):
        events = recording.table("events").drop_columns(["time", "duration"]).to_pylist()
        sites = recording.table("sites").select(["name", "kind", "stack", "forward_site"]).to_pylist()
        return [event.pop("inputs") for event in events], events, sites

    def writer_of(seq):
        return writer_of(edges[seq][0]) if sites[events[seq]["site"]]["kind"] == "view" and edges[seq] else seq

    # With a callback, it hands each op to Python.
    (edges, events, sites), (general_edges, *general) = [
        rows(record(program, on_op=on)) for on in (None, lambda _: None)
    ]
    assert [events, sites] == general
    # An alias that no op made passes for a dead view of the same elements, if the allocator gives it that address.
    differing = [pair for pair in zip(edges, general_edges, strict=True) if pair[0] != pair[1]]
    assert len(differing) <= 0.02 * len(edges)
    assert all(list(map(writer_of, ours)) == list(map(writer_of, theirs)) for ours, theirs in differing)


def test_a_warning_from_an_op_still_names_the_users_line(record):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        record(lambda: torch.ones(1).std())
    assert [warning.filename for warning in caught] == [__file__]
