import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
source = rng.normal(size=(12, 2)).astype("f4") * 0.2
source[7] = 3.0
target = rng.normal(size=(10, 2)).astype("f4") * 0.2
EPSILON = 0.05
def transport_cost(shift, x):
    cost = ((x[:, None] + shift - target[None]) ** 2).sum(-1)
    kernel = jnp.exp(-cost / EPSILON)
    def scale(v, _):
        u = (1 / 12) / (kernel @ v)
        return (1 / 10) / (kernel.T @ u), u
    v, us = jax.lax.scan(scale, jnp.ones(10), None, length=5)
    return (us[-1][:, None] * kernel * v * cost).sum()
step = jax.jit(jax.value_and_grad(transport_cost))
shift = jnp.zeros(2)
for _ in range(4):
    loss, grad = step(shift, source)
    shift = shift - 0.1 * grad
print(loss)
