import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(3)
spreads = rng.uniform(1, 2, (120, 4)).astype("float32")
spreads[5::7, 2] = -1
optimizer = optax.apply_if_finite(optax.adam(0.01), max_consecutive_errors=1000)


def loss_fn(w, spread):
    width = jnp.sqrt(w * w * spread)
    return jnp.mean((width - 1) ** 2)


def step(carry, spread):
    w, state = carry
    loss, grad = jax.value_and_grad(loss_fn)(w, spread)
    updates, state = optimizer.update(grad, state)
    return (optax.apply_updates(w, updates), state), loss


w = jnp.ones(4)
(w, _), losses = jax.jit(lambda w: jax.lax.scan(step, (w, optimizer.init(w)), spreads))(w)
print(w)
