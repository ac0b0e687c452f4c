import jax
import jax.numpy as jnp
import numpy as np
import optax
import flax.linen as nn

rng = np.random.default_rng(0)
model = nn.Sequential([nn.Conv(16, (3,)), nn.silu, nn.Conv(1, (3,))])
root, init_key = jax.random.split(jax.random.key(0))
params = jax.jit(model.init)(init_key, jnp.zeros((1, 12, 2)))
tx = optax.adam(5e-3)
state = tx.init(params)


def update(carry, item):
    params, state = carry
    i, clean = item
    k1, k2 = jax.random.split(jax.random.fold_in(root, i))
    noise = jax.random.normal(k1, clean.shape)
    t = jax.random.uniform(k2, (16, 1, 1)) * jnp.ones_like(clean)
    x = jnp.concatenate([t * clean + (1 - t) * noise, t], -1)
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((model.apply(p, x) - clean + noise) ** 2))(params)
    updates, state = tx.update(grads, state, params)
    return (optax.apply_updates(params, updates), state), loss


@jax.jit
def epoch(carry, batches):
    return jax.lax.scan(update, carry, (jnp.arange(len(batches)), batches))


data = np.sin(0.5 * np.arange(12) + rng.uniform(0, 6, (80, 1)))
for e in range(12):
    (params, state), losses = epoch((params, state), rng.permutation(data).reshape(5, 16, 12, 1))
    print(e, float(losses.mean()))
