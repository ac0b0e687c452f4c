"""Ops that only accelerators have, with the effects of their CUDA kernels, those that no schema declares included."""

import torch

_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")

# It applies a pending conjugation itself. To do that beforehand would call it again.
for _key in ("Conjugate", "Negative"):
    _library.impl("_copy_from", torch.library.fallthrough_kernel, _key)


def _kernel(name, key="CPU"):
    """The device runs a CPU kernel as one op. Under its autograd key, a function is a composite of others."""
    return lambda function: _library.impl(name, function, key)


@_kernel("_thnn_fused_gru_cell", "AutogradPrivateUse1")
def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    given, kept = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
    new = (given[2] + reset * kept[2]).tanh()
    return new + update * (hidden - new), hidden.new_empty(0)


@_kernel("_fused_rms_norm", "PrivateUse1")
def _rms_norm(values, shape, weight, eps):
    mean_square = values.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    scale = (mean_square + (torch.finfo(values.dtype).eps if eps is None else eps)).rsqrt()
    return values * scale * (1 if weight is None else weight), scale


@_kernel("_fused_rms_norm_backward", "PrivateUse1")
def _rms_norm_backward(gradient, values, shape, scale, weight, wanted):
    normal, inner = values * scale, gradient * (1 if weight is None else weight)
    along = (inner * normal).mean(tuple(range(-len(shape), 0)), keepdim=True)
    return (inner - normal * along) * scale, (gradient * normal).sum_to_size(shape) if wanted[1] else None


@_kernel("_cudnn_ctc_loss", "PrivateUse1")
def _ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, deterministic, zero_infinity):
    """Its second result is the gradient."""
    given = log_probs, targets.to(log_probs.device), input_lengths, target_lengths
    losses, alpha = _aten._ctc_loss(*given, blank, zero_infinity)
    return losses, _aten._ctc_loss_backward(torch.ones_like(losses), *given, losses, alpha, blank, zero_infinity)


@_kernel("batch_norm_gather_stats_with_counts")
def _gather_statistics(values, means, scales, running_mean, running_var, momentum, eps, counts):
    shares = (counts / counts.sum())[:, None]
    mean = (means * shares).sum(0)
    variance = ((scales**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel("_cudnn_rnn")
def _recurrent_layers(values, weights, _stride, _buffer, hidden, _cell, *options):
    """Only their dropout, which draws from the bytes of `dropout_state` and advances them."""
    *_, dropout, is_training, _bidirectional, _batch_sizes, state = options
    if is_training and dropout:
        generator = torch.Generator().manual_seed(int(state.view(torch.int64)[0]))
        values = values * (torch.rand(values.shape, generator=generator, device="cpu") >= dropout) / (1 - dropout)
        state.view(torch.int64).add_(1)
    return values.clone(), hidden.clone(), hidden.new_empty(0), state.new_empty(0), hidden.new_empty(0)
