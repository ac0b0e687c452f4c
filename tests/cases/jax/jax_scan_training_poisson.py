import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(1)
exposure = rng.uniform(0.5, 1.5, size=(9, 8, 3)).astype("float32")
exposure[6, 2] = 0
claims = rng.integers(1, 5, size=(9, 8)).astype("float32")
optimizer = optax.adam(0.02)


def loss_fn(w, x, y):
    rate = jax.nn.relu(x @ w)
    return jnp.mean(rate - y * jnp.log(rate))


def train_step(carry, batch):
    w, state = carry
    loss, grad = jax.value_and_grad(loss_fn)(w, *batch)
    updates, state = optimizer.update(grad, state)
    return (optax.apply_updates(w, updates), state), loss


w = jnp.ones(3)
(w, _), losses = jax.lax.scan(train_step, (w, optimizer.init(w)), (exposure, claims))
print("losses", np.round(losses, 3))
