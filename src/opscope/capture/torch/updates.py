"""Tells when an optimizer's update cannot make a non-finite value, and when it is sure to."""

import operator
from typing import Any

import torch
from torch import Tensor, optim

from opscope.capture.torch import private
from opscope.capture.torch.modules import Modules, unnamed, variable_name
from opscope.capture.torch.ops import pseudo_op
from opscope.capture.torch.ranges import ranges
from opscope.recording.vocabulary import Kind

UPDATE = pseudo_op("step", Kind.READ)
# Each divides only by a root plus `eps`, and squares a gradient at most.
_BOUNDED = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop)
_WIDE_FLOATS = {torch.float32, torch.float64, torch.bfloat16}
_JUST_TENSOR, _DTYPE = {Tensor}, operator.attrgetter("dtype")
LARGEST_TAME_GRADIENT = 1e12
_NUMBERS = int, float
_LIMITS = {
    "lr": (0, 1e3),
    "eps": (1e-16, 1e3),
    "lr_decay": (0, 1e3),
    "weight_decay": (0, 1e3),
    "momentum": (0, 1),
    "dampening": (0, 1),
    "alpha": (0, 1),
    "initial_accumulator_value": (0, 1e3),
}


def gradients_of(optimizer: optim.Optimizer) -> tuple[list[Tensor], bool]:
    """The gradients, and whether the update is tame provided that none of them is huge."""
    gradients: list[Tensor] = []
    is_tame = type(optimizer) in _BOUNDED and not private.has_step_hooks(optimizer)
    for group in optimizer.param_groups:
        gradients += [gradient for parameter in group["params"] if (gradient := parameter.grad) is not None]
        is_tame = is_tame and _has_tame_settings(group)
    if not _JUST_TENSOR.issuperset(map(type, gradients)):
        gradients = [inner for gradient in gradients for inner in private.unwrapped(gradient)]
    return gradients, is_tame and _WIDE_FLOATS.issuperset(map(_DTYPE, gradients))


def applies_any_gradient(optimizer: optim.Optimizer) -> bool:
    """Whether a non-finite gradient is sure to reach its state. Another optimizer may skip it, or clean it."""
    is_stock = type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, optim.LBFGS)
    is_told_to_skip = getattr(optimizer, "found_inf", None) is not None  # as a fused one is by the loss scaler
    return is_stock and not (is_told_to_skip or private.has_step_hooks(optimizer))


def bad_gradients(optimizer: optim.Optimizer, modules: Modules) -> tuple[list[Tensor], str]:
    """Those that are not finite, and what to call the first."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
    pieces = [list(private.unwrapped(weight.grad)) for weight in weights]
    bad = [at for at, range_ in enumerate(ranges(pieces)) if range_.is_bad]
    _, name = modules.owner_of(weights[bad[0]]) or (None, variable_name(weights[bad[0]]) or unnamed(weights[bad[0]]))
    return [piece for at in bad for piece in pieces[at]], f"the gradient of {name}"


def _has_tame_settings(group: dict[str, Any]) -> bool:
    for name, (least, most) in _LIMITS.items():
        if name in group and not (isinstance(group[name], _NUMBERS) and least <= group[name] <= most):
            return False
    are_betas_tame = all(isinstance(beta, _NUMBERS) and 0 <= beta < 1 for beta in group.get("betas", ()))
    shrinks = group["lr"] * group.get("weight_decay", 0) <= 1
    return are_betas_tame and shrinks and not (group.get("centered") or group.get("differentiable"))
