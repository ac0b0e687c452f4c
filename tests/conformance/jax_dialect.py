"""The conformance programs' words, in JAX."""

import pickle

import jax
import jax.numpy as jnp

FRAMEWORK = "jax"
array, where, log, sqrt, exp, isnan = jnp.asarray, jnp.where, jnp.log, jnp.sqrt, jnp.exp, jnp.isnan
mean, total, argmax, softmax = jnp.mean, jnp.sum, jnp.argmax, jax.nn.softmax
isfinite, every, argsort, take = jnp.isfinite, jnp.all, jnp.argsort, jnp.take
cast, half, single = jnp.astype, jnp.float16, jnp.float32


def function(body, mode):
    return body if mode == "eager" else jax.jit(body)


def with_gradient(loss, mode):
    return function(jax.value_and_grad(loss), mode)


class Trainer:
    """`change` gives what to take from the weights, for a gradient."""

    def __init__(self, loss, weights, mode, change=lambda gradient: 0.1 * gradient):
        self._loss, self._weights, self._change = loss, jnp.asarray(weights), change
        self._update = function(self._updated, mode)

    def _updated(self, weights, batch):
        loss, gradient = jax.value_and_grad(self._loss)(weights, batch)
        return weights - self._change(gradient), loss

    def step(self, batch):
        self._weights, loss = self._update(self._weights, batch)
        return loss

    def weights(self):
        return self._weights.tolist()


class State:
    """In JAX that is what a compiled function carries from call to call, so it is compiled in every mode."""

    def __init__(self, values, fold, mode):
        self.value, self._fold = jnp.asarray(values), jax.jit(fold)

    def fold(self, x):
        self.value = self._fold(self.value, x)

    def assign(self, value):
        self.value = value

    def save(self, path):
        with open(path, "wb") as file:
            pickle.dump(self.value, file)

    def values(self):
        return self.value.tolist()
