"""Ports of torch_functions.py. Each takes whether to make its slip."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from weights import GAINS, IMAGES, IS_WORD, KERNEL, LABELS, OUTLIER, TARGETS, W1, W2, WIDE, X


def hidden():
    return jnp.asarray(X) @ W1


def between_layers(function):
    return lambda slips: float((function(hidden(), slips) @ W2).sum())


def rotate(x, base=100, pairs_neighbours=False):
    angles = jnp.outer(jnp.arange(6), base ** -(jnp.arange(8) / 8))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    one, other = (x[..., ::2], x[..., 1::2]) if pairs_neighbours else (x[..., :8], x[..., 8:])
    return jnp.concatenate([one * cos - other * sin, other * cos + one * sin], -1)


def rms_norm(x, centres):
    x = x - x.mean(-1, keepdims=True) if centres else x
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def layer_norm(x, is_outside):
    spread = x.std(-1, keepdims=True) + 0.01 if is_outside else jnp.sqrt(x.var(-1, keepdims=True) + 0.01)
    return (x - x.mean(-1, keepdims=True)) / spread


def convolve(is_same):
    images, kernel = IMAGES.transpose(0, 2, 3, 1), KERNEL.transpose(2, 3, 1, 0)
    padding = "SAME" if is_same else [(1, 1), (1, 1)]
    return jax.lax.conv_general_dilated(images, kernel, (2, 2), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def flattened(transposes):
    return (hidden().swapaxes(1, 2) if transposes else hidden()).reshape(2, -1)


def gate(is_swapped):
    one, other = hidden(), jnp.asarray(X) @ W2
    return (jax.nn.silu(other) * one if is_swapped else jax.nn.silu(one) * other) @ W1


def behind_an_outlier(is_unmasked):
    """In bfloat16, with a residual that has one huge element, as a language model's has."""
    x, w1, w2 = (jnp.asarray(own, "bfloat16") for own in (X, W1, W2))
    heads = (x @ w1)[:, :, None]
    mixed = jax.nn.dot_product_attention(heads, heads, heads, scale=0.02, is_causal=not is_unmasked)
    x = jnp.asarray(OUTLIER, "bfloat16") + mixed[:, :, 0] @ w2
    return (x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)) @ w1


def likelihood(labels):
    shares = jax.nn.log_softmax(hidden().reshape(12, 16))
    return jnp.take_along_axis(shares, labels[:, None], -1).mean()


def squared_error(shifts):
    """A line that logs comes before the loss."""
    result = hidden()
    return float(result.mean()), float(jnp.square(result - np.roll(TARGETS, shifts, 1)).mean())


def attend(x, sees_later):
    scores = (x @ W1) @ (x @ W2).swapaxes(1, 2) / 4.0
    scores += jnp.where((jnp.triu if sees_later else jnp.tril)(jnp.ones((6, 6), bool)), 0, -1e9)  # triangle
    return jax.nn.softmax(scores) @ (x @ W1.T)


def with_gain(x, is_other):
    normal = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return normal * GAINS[int(is_other)]  # gain


def narrow(x, is_narrow):
    return jax.nn.gelu(x.astype("bfloat16") if is_narrow else x, approximate=False).astype("float32")


def pool(counts_padding):
    return hidden().mean(1) if counts_padding else (hidden() * IS_WORD[..., None]).sum(1) / IS_WORD.sum(1)[:, None]


def descend(ascends):
    def loss(weight):
        return optax.softmax_cross_entropy_with_integer_labels(X.reshape(12, 16) @ weight, LABELS).mean()

    weight = jnp.asarray(W1)
    return weight - (-0.1 if ascends else 0.1) * jax.grad(loss)(weight)


def train(name, slips, steps=3):
    slip = name if slips else None
    optimizer = optax.adam(0.02 if slip == "learning_rate" else 0.01)

    def loss(weights):
        inner = X.reshape(12, 16) @ weights[0]
        centre = jax.lax.stop_gradient(inner.mean(0)) if slip == "detach" else inner.mean(0)
        logits, labels = jnp.tanh(inner - centre) @ weights[1], jax.nn.one_hot(LABELS, 16)
        losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, 0.1 * (slip == "smoothing")))
        return losses.sum() if slip == "loss" else losses.mean()

    @jax.jit
    def step(weights, state):
        value, gradients = jax.value_and_grad(loss)(weights)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    weights = [jnp.asarray(W1), jnp.asarray(W2)]
    state = optimizer.init(weights)
    for _ in range(steps):
        weights, state, _ = step(weights, state)


FUNCTIONS = {
    "gelu": between_layers(lambda x, slips: jax.nn.gelu(x) if slips else jax.nn.gelu(x, approximate=False)),
    "quick_gelu": between_layers(lambda x, slips: x * jax.nn.sigmoid(1.702 * x) if slips else jax.nn.gelu(x)),
    "leaky_relu": between_layers(lambda x, slips: jax.nn.leaky_relu(x, 0.2 if slips else 0.01)),
    "std": lambda slips: hidden().std(-1, ddof=int(not slips)).tolist(),
    "rms_norm": between_layers(rms_norm),
    "epsilon_outside": between_layers(layer_norm),
    "padding": convolve,
    "flatten": lambda slips: flattened(slips) @ WIDE,
    "rotary_base": between_layers(lambda x, slips: rotate(x, base=1000 if slips else 100)),
    "rotary_pairs": between_layers(lambda x, slips: rotate(x, pairs_neighbours=slips)),
    "gate": gate,
    "weight": lambda slips: float((jax.nn.relu(hidden()) @ (W2 + 0.01 * slips)).sum()),
    "outlier": behind_an_outlier,
    "last_token": lambda slips: hidden()[:, 0 if slips else -1],
    "last_layout": flattened,
    "unported_end": lambda _: hidden(),
    "triangle": between_layers(attend),
    "eager_step": descend,
    "gain": between_layers(with_gain),
    "narrow": between_layers(narrow),
    "pooling": pool,
    "targets": squared_error,
    "logged": lambda slips: float(abs(hidden()).max() if slips else hidden().sum()),
    "labels": lambda slips: float(-likelihood(np.roll(LABELS, slips))),
    "sign": lambda slips: float(likelihood(LABELS) if slips else -likelihood(LABELS)),
    "self_check": lambda _: float(abs(hidden() - X @ W1).max()),
    **{name: functools.partial(train, name) for name in ("loss", "smoothing", "detach", "learning_rate")},
}
