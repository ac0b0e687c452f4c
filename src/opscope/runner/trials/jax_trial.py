"""For `opscope doctor`: a finite loss whose gradient is not, at step 2, on the device that the argument names."""

import sys

import jax
import jax.numpy as jnp

print("trial:", jax.__version__, jax.default_backend(), flush=True)


def loss(weights: jax.Array, batch: jax.Array) -> jax.Array:
    squares = jnp.sum(jnp.square(batch @ weights))
    return jnp.sqrt(squares)  # the fault


update = jax.jit(lambda weights, batch: weights - 0.01 * jax.grad(loss)(weights, batch))
with jax.default_device(jax.devices(sys.argv[1])[0]):
    weights = jnp.ones((2, 2))
    for scale in (1.0, 2.0, 0.0, 3.0):
        weights = update(weights, jnp.full((4, 2), scale))
