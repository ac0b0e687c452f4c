import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(1)

data = (rng.normal(size=(512, 3)) * [1.0, 0.3, 0.5] + 1).astype("float32")
params = [jnp.asarray(rng.normal(size=s) * 0.2, jnp.float32) for s in [(4, 40), (40, 3)]]
average, root, tx = params, jax.random.key(0), optax.adam(5e-3)
state = tx.init(params)


@jax.jit
def loss_fn(p, batch, key):
    k1, k2 = jax.random.split(key)
    noise, t = jax.random.normal(k1, batch.shape), jax.random.uniform(k2, (len(batch), 1))
    mixed = jnp.concatenate([t * batch + (1 - t) * noise, t], 1)
    return jnp.mean((jax.nn.silu(mixed @ p[0]) @ p[1] - (batch - noise)) ** 2)


@jax.jit
def update(p, average, state, batch, step):
    updates, state = tx.update(jax.grad(loss_fn)(p, batch, jax.random.fold_in(root, step)), state)
    p = optax.apply_updates(p, updates)
    return p, optax.incremental_update(p, average, 0.05), state


for step in range(60):
    params, average, state = update(params, average, state, data[rng.integers(448, size=32)], step)
    if step % 5 == 0:
        score = loss_fn(average, data[448:], jax.random.key(99))
print("valid", float(score))
