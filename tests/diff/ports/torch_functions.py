"""The originals of jax_functions.py."""

import torch
import torch.nn.functional as F
from weights import GAINS, IMAGES, IS_WORD, KERNEL, LABELS, OUTLIER, TARGETS, W1, W2, WIDE, X

tensor = torch.tensor


def hidden():
    return tensor(X) @ tensor(W1)


def between_layers(function):
    return lambda: (function(hidden()) @ tensor(W2)).sum().item()


def rotate(x):
    angles = torch.arange(6.0)[:, None] * 100 ** -(torch.arange(8) / 8)
    angles = torch.cat([angles, angles], -1)
    return x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()


def behind_an_outlier():
    x, w1, w2, outlier = (tensor(own).bfloat16() for own in (X, W1, W2, OUTLIER))
    heads = (x @ w1)[:, None]
    x = outlier + F.scaled_dot_product_attention(heads, heads, heads, scale=0.02, is_causal=True)[:, 0] @ w2
    return (x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()) @ w1


def evaluate():
    with torch.no_grad():
        return F.cross_entropy(hidden().flatten(0, 1), tensor(LABELS)).item()


def attend(x):
    heads = [(x @ tensor(weight))[:, None] for weight in (W1, W2, W1.T)]
    return F.scaled_dot_product_attention(*heads, is_causal=True)[:, 0]


def descend():
    weight = tensor(W1, requires_grad=True)
    F.cross_entropy(tensor(X).flatten(0, 1) @ weight, tensor(LABELS)).backward()
    torch.optim.SGD([weight], 0.1).step()


def train():
    weights = [tensor(own, requires_grad=True) for own in (W1, W2)]
    optimizer = torch.optim.Adam(weights, 0.01)
    for _ in range(3):
        inner = tensor(X).flatten(0, 1) @ weights[0]
        loss = F.cross_entropy((inner - inner.mean(0)).tanh() @ weights[1], tensor(LABELS))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


FUNCTIONS = {
    "gelu": between_layers(F.gelu),
    "quick_gelu": between_layers(lambda x: F.gelu(x, approximate="tanh")),
    "leaky_relu": between_layers(F.leaky_relu),
    "std": lambda: hidden().std(-1).tolist(),
    "rms_norm": between_layers(lambda x: F.rms_norm(x, [16], eps=1e-6)),
    "epsilon_outside": between_layers(lambda x: F.layer_norm(x, [16], eps=0.01)),
    "padding": lambda: F.conv2d(tensor(IMAGES), tensor(KERNEL), stride=2, padding=1),
    "flatten": lambda: hidden().flatten(1) @ tensor(WIDE),
    "rotary_base": between_layers(rotate),
    "rotary_pairs": between_layers(rotate),
    "gate": lambda: (F.silu(hidden()) * (tensor(X) @ tensor(W2))) @ tensor(W1),
    "weight": between_layers(F.relu),
    "outlier": behind_an_outlier,
    "last_token": lambda: hidden()[:, -1],
    "last_layout": lambda: hidden().flatten(1),
    "unported_end": lambda: hidden().sigmoid(),
    "triangle": between_layers(attend),
    "eager_step": descend,
    "gain": between_layers(lambda x: F.layer_norm(x, [16], tensor(GAINS[0]))),
    "narrow": between_layers(F.gelu),
    "pooling": lambda: (hidden() * tensor(IS_WORD)[..., None]).sum(1) / tensor(IS_WORD).sum(1, keepdim=True),
    "targets": lambda: F.mse_loss(hidden(), tensor(TARGETS)).item(),
    "logged": lambda: hidden().sum().item(),
    **dict.fromkeys(("labels", "sign", "self_check"), evaluate),
    **dict.fromkeys(("loss", "smoothing", "detach", "learning_rate"), train),
}
