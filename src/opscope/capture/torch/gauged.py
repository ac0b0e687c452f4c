"""Gives the checks' gauges what they need of a PyTorch op."""

import torch
from torch import Tensor

from opscope.capture.checking.gauges import Gauges, gauge_for, head
from opscope.capture.sites import Site
from opscope.capture.torch import private, values
from opscope.capture.torch.calls import Call, Operand
from opscope.capture.torch.ops import Role
from opscope.recording.vocabulary import Gauge, Kind, Phase

_FIRST_DRAWN = 1024


def gauge_of(call: Call, site: Site, result: Tensor) -> Gauge | None:
    gauge = (
        Gauge.ROUNDING
        if call.op.base == "addcmul" and "16" in (site.dtype or "")
        else gauge_for(site.place, site.dtype)
    )
    # The sums of a model's activations are many, and none is state.
    is_activation = site.place.module and site.place.phase is Phase.FORWARD and result.dim() > 1 and not call.written
    return None if gauge is Gauge.ROUNDING and (is_activation or site.place.phase is Phase.BACKWARD) else gauge


def tracked_inputs(inputs: list[Operand]) -> list[int]:
    """The events whose gradient autograd will compute through this op."""
    return [seq for own in inputs if own.given.requires_grad and torch.is_grad_enabled() for seq in own.producers]


def read(gauges: Gauges, call: Call, seq: int, site: Site, result: Tensor, inputs: list[Operand]) -> None:
    assert site.gauge is not None
    if not gauges.is_due(site, site.gauge, result.shape) or not values.holds_numbers(result):
        return
    with private.unobserved():
        if site.gauge is Gauge.DRAW:
            array, others = head(result).reshape(-1)[:_FIRST_DRAWN], list[Tensor]()
        elif site.gauge is Gauge.FLAT:
            numbers = [torch.tensor(number).to(result.dtype) for number in _numbers(call, None, result)]
            array, others = head(result), [own.given for own in inputs if own.given.numel() == 1] + numbers
        else:
            array, others = head(result), _increments(call, result, inputs)
        gauges.read(site.gauge, seq, site, values.to_numpy(array), [values.to_numpy(own) for own in others])


def _numbers(call: Call, index: int | None, result: Tensor) -> list[float]:
    return [float(number) for _, number in call.scalars(index)] if result.is_floating_point() else []


def _increments(call: Call, result: Tensor, inputs: list[Operand]) -> list[Tensor]:
    """What the op added, from its operands as they are after it."""
    numbers = dict(call.scalars(inputs[0].index if inputs and call.op.by_index else None))
    terms = [head(own.given).float() for own in inputs if own.given.shape == result.shape or not own.given.dim()]
    base, total = call.op.base, head(result).float()
    if base.startswith("fused_"):
        return _fused_increment(call, numbers, inputs) if inputs[0].given is result else []
    if base == "lerp" and len(terms) > 1:
        return [(terms[2] if len(terms) > 2 else numbers["weight"]) * (terms[1] - total)]
    factor = numbers.get("value", numbers.get("scalar", numbers.get("scalars", 1)))
    if base in ("addcdiv", "addcmul"):
        return (
            [factor * (terms[1] / terms[2] if call.op.kind is Kind.ADDCDIV else terms[1] * terms[2])]
            if len(terms) > 2
            else []
        )
    if len(inputs) == 1:
        return [torch.tensor(numbers.get("other", factor) * numbers.get("alpha", 1))]
    first = terms[:1] if inputs[0].role is Role.READ else []
    return [*first, terms[1] * numbers.get("alpha", 1)] if len(terms) == 2 else []


def _fused_increment(call: Call, numbers: dict[str, float], inputs: list[Operand]) -> list[Tensor]:
    given = {call.name_of(own.position): head(own.given).float() for own in inputs}
    rate = given.get("lr", numbers.get("lr", 0))
    if "exp_avgs" not in given:
        return [rate * given.get("momentum_buffer_list", given["grads"])]
    mean, square = (
        given[name] / (1 - numbers[beta] ** given["state_steps"])
        for name, beta in (("exp_avgs", "beta1"), ("exp_avg_sqs", "beta2"))
    )
    return [rate * mean / (square.sqrt() + numbers["eps"])]
