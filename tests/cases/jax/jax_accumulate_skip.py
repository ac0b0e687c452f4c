import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(3)
optimizer = optax.apply_if_finite(optax.adam(0.01), 5)
w = jnp.ones(4)
state = optimizer.init(w)
gradient = jax.jit(jax.grad(lambda w, x: jnp.mean((w - jnp.log(x)) ** 2)))


@jax.jit
def apply(w, state, total):
    updates, state = optimizer.update(total, state)
    return optax.apply_updates(w, updates), state


for number in range(5):
    total = jnp.zeros(4)
    for part in range(3):
        total = total + gradient(w, rng.uniform(1, 2, 4) - 2 * ((number, part) == (2, 0)))
    w, state = apply(w, state, total)
