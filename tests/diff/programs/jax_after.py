"""jax_before.py with everything renamed and moved, and with views and logging added."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def rescale(hidden, floor):
    power = jnp.mean(hidden * hidden, axis=-1, keepdims=True)
    shifted = power + floor  # epsilon
    return hidden / jnp.sqrt(shifted)


def network(bug, weights, batch, key):
    hidden = rescale(batch.reshape(-1).reshape(4, 5) @ weights, 0.3 if bug == "epsilon" else 1e-5)
    heads = hidden.reshape(4, 4, 2) if bug == "reshape" else hidden.reshape(4, 2, 4).transpose(0, 2, 1)  # reshape
    shares = jax.nn.softmax(heads, axis=2 if bug == "axis" else 1)  # axis
    if key is not None:
        shares = shares * jax.random.bernoulli(key, 0.7, shares.shape)  # eval
    return jnp.sum(jnp.tanh(shares) ** 2)


def main(bug=None, wrap=jax.jit):
    source, loss = np.random.default_rng(0), functools.partial(network, bug)
    weights = jnp.asarray(source.normal(size=(5, 8)) / 2, "float32")
    gradient_of = wrap(jax.grad(loss))
    for number in range(2):
        gradient = gradient_of(weights, source.normal(size=(4, 5)).astype("float32"), jax.random.key(number))
        print(jnp.abs(gradient).mean())
        weights = weights - 0.1 * gradient
    if bug not in (None, "eval"):
        return  # which saves compiling once more
    key = jax.random.key(9) if bug == "eval" else None
    print(wrap(loss)(weights, source.normal(size=(4, 5)).astype("float32"), key))
