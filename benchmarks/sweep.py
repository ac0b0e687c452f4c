"""Runs PyTorch's own sample inputs for every op, plain and recorded, and lists the ops whose bits differ.

In trace mode each sample also runs with a NaN and an infinity in it, to show any op that the recording fails on.
"""

import contextlib
import io
import itertools
import tempfile
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import opscope

SAMPLES = 7
WAYS = [
    (torch.float32, False, "trace"),
    (torch.complex64, False, "trace"),
    (torch.float32, True, "trace"),
    (torch.float32, False, "guard"),
]
NOT_REPEATABLE = ("empty", "lstsq")  # two plain runs already differ
# LAPACK and some index computations crash on non-finite input, with or without opscope.
NOT_POISONED = ("linalg", "svd", "pca", "lu", "grid_s", "histo", "pinv", "matrix_exp", "cholesky", "nuc")


def copy_of(tensor, poison):
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.layout != torch.strided:
        return tensor
    copy = tensor.detach().clone()
    if poison and copy.numel() > 1:
        copy = copy.contiguous()
        copy.view(-1)[0], copy.view(-1)[-1] = -torch.inf, torch.zeros(()) / 0
    return copy.requires_grad_(tensor.requires_grad)


def results(op, sample, autocast, poison=False):
    """The outputs and gradients, or None if the op raises."""
    torch.manual_seed(0)
    given = tree_map_only(torch.Tensor, lambda x: copy_of(x, poison), (sample.input, sample.args, sample.kwargs))
    try:
        with torch.autocast("cpu", enabled=autocast):
            returned = op.op(given[0], *given[1], **given[2])
        outputs = [x for x in tree_leaves(returned) if isinstance(x, torch.Tensor)]
        if roots := [x for x in outputs if x.requires_grad and x.layout == torch.strided]:
            leaves = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor) and x.requires_grad]
            outputs += torch.autograd.grad(roots, leaves, list(map(torch.randn_like, roots)), allow_unused=True)
    except Exception:
        return None
    return [x.detach().to_dense() for x in outputs if x is not None]


def same(first, second):
    pairs = zip(first, second, strict=True)
    return all(a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all()) for a, b in pairs)


def samples(dtype):
    for op in op_db:
        if dtype in op.supported_dtypes("cpu") and not any(word in op.name for word in NOT_REPEATABLE):
            for requires_grad in {False, op.supports_autograd}:
                found = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=requires_grad), 40))
                yield from ((op, sample) for sample in found[:: max(1, len(found) // SAMPLES)])


def sweep(dtype, autocast, mode):
    cases = [
        (op, sample, plain) for op, sample in samples(dtype) if (plain := results(op, sample, autocast)) is not None
    ]
    recorded = []
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stderr(io.StringIO()), opscope.record(folder, mode=mode, keep_going=True):
            for op, sample, _ in cases:
                recorded.append(results(op, sample, autocast))
                if mode == "trace" and not any(word in op.full_name for word in NOT_POISONED):
                    results(op, sample, autocast, poison=True)
                opscope.step()
        gaps = opscope.open(folder).run_info().gaps
    pairs = zip(cases, recorded, strict=True)
    differing = {op.name for (op, _, plain), ours in pairs if ours is None or not same(plain, ours)}
    print(f"{len(cases):,} samples of {len({op.name for op, _, _ in cases})} ops")
    print("differing:", ", ".join(sorted(differing)) or "none")
    print("gaps:", "; ".join(gaps) or "none")


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for dtype, autocast, mode in WAYS:
        print(f"{dtype}{' under autocast' * autocast}, {mode}:", end=" ")
        sweep(dtype, autocast, mode)


if __name__ == "__main__":
    main()
