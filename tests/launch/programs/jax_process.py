"""One of two processes, which learns its number from its arguments alone. The second has the bad batch."""

import sys

import jax
import jax.numpy as jnp

port, number, scale = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, num_processes=2, process_id=number, coordinator_bind_address=address)


def loss(weights, batch):
    return jnp.sum(jnp.log(batch) * weights)  # the fault


update = jax.jit(lambda weights, batch: weights - 0.1 * jax.grad(loss)(weights, batch))
weights = jnp.ones(2)
for step in range(3):
    weights = update(weights, jnp.full(2, scale if (number, step) == (1, 2) else 1.0))
