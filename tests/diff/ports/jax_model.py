"""A port in plain JAX, with one slip or none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from weights import CHECKPOINT, DEPTH, HEADS, LAYERS, LENGTH, TOKENS, WIDTH, of_layer


def layer_norm(slip, x, gain, shift):
    mean = x.mean(-1, keepdims=True)
    variance = jnp.var(x, -1, keepdims=True, ddof=int(slip == "variance"))  # variance
    normal = (x - mean) / jnp.sqrt(variance + (1e-6 if slip == "epsilon" else 1e-5))  # epsilon
    return normal * gain + shift


def split(slip, x):
    if slip == "heads":
        return x.reshape(-1, HEADS, LENGTH, DEPTH)  # heads
    return x.reshape(-1, LENGTH, HEADS, DEPTH).transpose(0, 2, 1, 3)


def block(slip, w, x):
    h = layer_norm(slip, x, w["norm1.weight"], w["norm1.bias"])
    q = h @ w["key.weight" if slip == "swapped" else "query.weight"].T + w["query.bias"]  # swapped
    k = h @ w["query.weight" if slip == "swapped" else "key.weight"].T + w["key.bias"]  # swapped
    v = h @ w["value.weight"].T + w["value.bias"]
    q, k, v = (split(slip, each) for each in (q, k, v))
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) * (WIDTH if slip == "scale" else DEPTH) ** -0.5  # scale
    scores = jnp.where(jnp.tri(LENGTH, k=int(slip == "mask"), dtype=bool), scores, -1e9)  # mask
    shares = jax.nn.softmax(scores, axis=-2 if slip == "axis" else -1)  # axis
    mixed = jnp.einsum("bhqk,bhkd->bqhd", shares, v).reshape(x.shape)
    x = x + (mixed @ (w["out.weight"] if slip == "transposed" else w["out.weight"].T) + w["out.bias"])  # transposed
    h = layer_norm(slip, x, w["norm2.weight"], w["norm2.bias"])
    h = h @ w["up.weight"].T if slip == "bias" else h @ w["up.weight"].T + w["up.bias"]  # bias
    h = jax.nn.silu(h) if slip == "activation" else jax.nn.gelu(h, approximate=slip == "gelu")  # gelu activation
    h = h @ w["down.weight"].T + w["down.bias"]
    return h if slip == "residual" else x + h  # residual


def transformer(slip, w, layers, tokens):
    x = w["words.weight"][tokens] + w["places.weight"]
    for layer in layers:
        x = block(slip, layer, x)
    return x @ w["head.weight"].T


def main(slip, wrap=jax.jit):
    outer = {name: value for name, value in CHECKPOINT.items() if "blocks" not in name}
    arguments = jax.tree.map(jnp.asarray, (outer, [of_layer(layer) for layer in range(LAYERS)], TOKENS))
    return np.asarray(wrap(functools.partial(transformer, slip))(*arguments))
