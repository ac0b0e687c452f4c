import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(3)


@jax.jit
def step(w, x):
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((w - jnp.log(x)) ** 2))(w)
    return w - 0.1 * grad, loss


w, bad = jnp.ones(4), 0
for number in range(6):
    w, loss = step(w, rng.uniform(1, 2, 4) - 2 * (number == 3))
    if np.isnan(loss):
        bad += 1
