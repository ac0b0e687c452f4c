import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(1)

data = (rng.normal(size=(512, 4)) @ rng.normal(size=(4, 12)) * 0.5).astype("float32")
params = {"enc": jnp.asarray(rng.normal(size=(12, 8)) * 0.2, jnp.float32),
          "dec": jnp.asarray(rng.normal(size=(8, 12)) * 0.2, jnp.float32)}
tx = optax.adam(1e-2)
state = tx.init(params)


def quantize(z):
    return jax.lax.stop_gradient(z + (jnp.round(z * 2) / 2 - z))


def loss_fn(p, batch):
    return jnp.mean((quantize(batch @ p["enc"]) @ p["dec"] - batch) ** 2)


@jax.jit
def update(p, state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(p, batch)
    updates, state = tx.update(grads, state)
    return optax.apply_updates(p, updates), state, loss


for step in range(60):
    params, state, loss = update(params, state, data[rng.integers(512, size=32)])
print("loss", float(loss))
