"""The conformance programs' words, in JAX."""

import jax
import jax.numpy as jnp

FRAMEWORK = "jax"
array, where, log, sqrt, exp, isnan = jnp.asarray, jnp.where, jnp.log, jnp.sqrt, jnp.exp, jnp.isnan
mean, total, argmax, softmax = jnp.mean, jnp.sum, jnp.argmax, jax.nn.softmax


def function(body, mode):
    return body if mode == "eager" else jax.jit(body)


class Trainer:
    def __init__(self, loss, weights, mode):
        self._loss, self._weights = loss, jnp.asarray(weights)
        self._update = function(self._updated, mode)

    def _updated(self, weights, batch):
        loss, gradient = jax.value_and_grad(self._loss)(weights, batch)
        return weights - 0.1 * gradient, loss

    def step(self, batch):
        self._weights, loss = self._update(self._weights, batch)
        return loss

    def weights(self):
        return self._weights.tolist()
