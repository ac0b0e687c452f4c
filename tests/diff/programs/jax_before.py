"""A small model. jax_after.py is the same program, refactored."""

import jax
import jax.numpy as jnp
import numpy as np


def model(w, x, key):
    x = x @ w
    x = x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5)  # epsilon
    x = x.reshape(4, 2, 4).transpose(0, 2, 1)  # reshape
    x = jax.nn.softmax(x, axis=1)  # axis
    if key is not None:
        x = x * jax.random.bernoulli(key, 0.7, x.shape)
    return jnp.sum(jnp.tanh(x) ** 2)


def main(bug=None, wrap=jax.jit):
    random = np.random.default_rng(0)
    w, step = jnp.asarray(random.normal(size=(5, 8)) / 2, "float32"), wrap(jax.grad(model))
    for number in range(2):
        w = w - 0.1 * step(w, random.normal(size=(4, 5)).astype("float32"), jax.random.key(number))
    print(wrap(model)(w, random.normal(size=(4, 5)).astype("float32"), None))
