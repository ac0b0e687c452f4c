import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(2)

data = (rng.normal(size=(512, 5)) @ rng.normal(size=(5, 14)) * 0.5).astype("float32")
params = [jnp.asarray(rng.normal(size=s) * 0.25, jnp.float32) for s in [(14, 24), (24, 8)]]
tx = optax.adam(5e-3)
state = tx.init(params)


def loss_fn(p, batch, key):
    n = len(batch)
    views = (batch + 0.4 * jax.random.normal(key, (2, *batch.shape))).reshape(2 * n, -1)
    z = jax.nn.gelu(views @ p[0]) @ p[1]
    z = z / jnp.linalg.norm(z, axis=1, keepdims=True)
    scores = z @ z.T / 0.2 - 1e9 * jnp.eye(2 * n)
    return optax.softmax_cross_entropy_with_integer_labels(scores, (jnp.arange(2 * n) + n) % (2 * n)).mean()


@jax.jit
def update(p, state, batch, key):
    key, sub = jax.random.split(key)
    loss, grads = jax.value_and_grad(loss_fn)(p, batch, sub)
    updates, state = tx.update(grads, state)
    return optax.apply_updates(p, updates), state, key, loss


key = jax.random.PRNGKey(0)
for step in range(60):
    params, state, key, loss = update(params, state, data[rng.permutation(512)[:16]], key)
print("loss", float(loss))
