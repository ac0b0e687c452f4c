"""Undoes what PyTorch itself changes under any dispatch mode. benchmarks/sweep.py looks for such differences.

A mode runs each op with the dispatcher's upper layers off, which the kernels that call other ops rely on. And a few
formulas ask whether a mode is active, and then take a path with other last bits.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from opscope.capture.patches import Function, patch
from opscope.capture.session import Session
from opscope.capture.torch import private
from opscope.capture.torch.ops import Op, Role
from opscope.capture.torch.taps import Tap
from opscope.capture.torch.values import PLAIN_TYPES

Gradients = tuple[Tensor | None, ...]

# Under a mode these also compute the vectors, which takes another LAPACK algorithm.
_VALUES_ONLY = (torch.ops.aten.linalg_svdvals.default, torch.ops.aten.linalg_eigvalsh.default)
# Kernels whose gradient has a second formula, and their autograd nodes.
KERNELS_WITH_TWO_GRADIENTS = {
    "aten.prod.default",
    "aten.prod.dim_int",
    "aten.cumprod.default",
    "aten.masked_fill.Tensor",
    "aten.masked_fill_.Tensor",
}
_NODES = {"ProdBackward0": "self", "ProdBackward1": "self", "CumprodBackward0": "self", "MaskedFillBackward1": "mask"}
_REFUSED_AS_TENSOR = "Expected a value of type 'Tensor'"
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def run_as_without_mode(op: Op, args: Any, kwargs: Any) -> Any:
    keys: tuple[str, ...] = ()
    if op.counts_no_versions:  # its inner ops must, or autograd would miss that a saved tensor was overwritten
        keys += ("ADInplaceOrView",)
    if args and type(args[0]) in PLAIN_TYPES and args[0].dtype.is_complex:  # a kernel may conjugate on the way
        keys += "Conjugate", "Negative"
    if op.takes_zero_tensors and any(type(arg) is Tensor and private.is_zero_tensor(arg) for arg in args):
        keys += ("ZeroTensor",)
    if op.base == "trilinear" and private.caller_has_cpu_autocast():  # which casts its inner products
        keys += ("AutocastCPU",)
    try:
        if not keys:
            return op.func(*args, **kwargs) if kwargs else op.func(*args)
        with ExitStack() as turned_on:
            for key in keys:
                turned_on.enter_context(private.with_key(key))
            return op.func(*args, **kwargs)
    except RuntimeError as error:
        if _REFUSED_AS_TENSOR not in str(error) or (restored := _with_tensors_for_numbers(op, args)) is None:
            raise
    return run_as_without_mode(op, restored, kwargs)


def _with_tensors_for_numbers(op: Op, args: Any) -> list[Any] | None:
    """A mode gets a tensor that stands for a number, such as a size under `torch.jit.trace`, as that number.

    Only arithmetic takes it back in that form. Other ops refuse it before they run.
    """
    restored = [
        torch.tensor(value, dtype=_NUMBERS[type(value)], device="cpu")
        if type(value) in _NUMBERS and argument.role is Role.READ
        else value
        for value, argument in zip(args, op.arguments, strict=False)
    ]
    return restored if any(map(operator.is_not, restored, args)) else None


def keep_decompositions_whole(undo: ExitStack) -> None:
    """Where no gradient is needed, let these ops reach our mode undivided. It runs them with no mode active."""

    def kernel(op: Any, matrix: Tensor, *args: Any, **kwargs: Any) -> Any:
        if private.may_be_differentiated(matrix) or not private.is_tapped() or private.is_tracing():
            return private.decompose(op, matrix, *args, **kwargs)
        with private.below_autograd():
            return op(matrix, *args, **kwargs)

    library = undo.enter_context(private.scoped_library("aten", "IMPL"))
    for op in _VALUES_ONLY:
        for key in private.autograd_keys():
            library.impl(op, functools.partial(kernel, op), key)


def step_aside_for_jit_trace(undo: ExitStack, tap: Tap, thread: Any) -> None:
    """The tracer misses the ops inside a kernel that a mode runs, and takes a convolution's result for a constant."""

    def trace(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        was_hidden, thread.is_hidden = thread.is_hidden, True
        try:
            with tap.aside():
                return original(*args, **kwargs)
        finally:
            thread.is_hidden = was_hidden

    for owner, name in private.jit_tracers():
        patch(undo, owner, name, trace)


@contextmanager
def plain_gradients(session: Session, roots: Iterable[Tensor]) -> Iterator[None]:
    """For one backward pass, overwrite what those nodes give with what they give when no mode is active."""
    with ExitStack() as hooks:
        with private.unobserved():
            waiting, seen = [root.grad_fn for root in roots], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
                # A checkpoint hands each saved tensor out only once, so such a node cannot run twice.
                if node.name() in _NODES and not private.is_packed(node, _NODES[node.name()]):
                    hooks.callback(node.register_hook(functools.partial(_run_again, session)).remove)
        yield


def _run_again(session: Session, gradients: Gradients, incoming: Gradients) -> None:
    if not all(gradient is None or private.is_ordinary(gradient) for gradient in (*gradients, *incoming)):
        return
    with session.bookkeeping("an exact gradient"), private.unobserved():
        plain = private.current_node()(*incoming)
        for gradient, exact in zip(gradients, plain if isinstance(plain, tuple) else (plain,), strict=True):
            if gradient is not None and exact is not None:
                gradient.data.copy_(exact.sum_to_size(gradient.shape))  # the engine has undone any broadcast
