import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(1)


def energy(q):
    return jnp.sum(2 * q - jnp.sqrt(q))


force = jax.grad(energy)
position, accepted = jnp.ones(2), 0
for draw in range(12):
    momentum = jnp.asarray(rng.normal(size=2), jnp.float32)
    q, p = position, momentum
    for _ in range(4):
        p = p - 0.25 * force(q)
        q = q + 0.25 * p
    change = energy(position) - energy(q) + 0.5 * (momentum @ momentum - p @ p)
    if np.log(rng.uniform()) < change:
        position, accepted = q, accepted + 1
print(accepted, position)
