import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(1)

params = {"pi": jnp.zeros((6, 4)), "v": jnp.zeros(6), "c": jnp.array(0.0)}
tx = optax.adam(3e-2)
state = tx.init(params)


def loss_fn(p, obs, legal, key):
    logits = jnp.where(legal, obs @ p["pi"], -jnp.inf)
    action = jax.random.categorical(key, logits)
    reward = jnp.take_along_axis(obs, action[:, None], 1)[:, 0]
    logp = jnp.take_along_axis(jax.nn.log_softmax(logits), action[:, None], 1)[:, 0]
    gap = reward - (obs @ p["v"] + p["c"])
    return -jnp.mean(logp * jax.lax.stop_gradient(gap)) + 0.05 * jnp.mean(gap ** 2)


@jax.jit
def update(p, state, obs, legal, key):
    loss, grads = jax.value_and_grad(loss_fn)(p, obs, legal, key)
    updates, state = tx.update(grads, state)
    return optax.apply_updates(p, updates), state, loss


for key in jax.random.split(jax.random.key(0), 70):
    legal = np.arange(4) != rng.integers(4, size=(32, 1))
    params, state, loss = update(params, state, rng.normal(size=(32, 6)).astype("float32"), legal, key)
print("loss", float(loss))
