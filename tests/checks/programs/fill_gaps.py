import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(2)

data = (rng.normal(size=(640, 3)) @ rng.normal(size=(3, 16)) * 0.5).astype("float32")
params = [jnp.asarray(rng.normal(size=s) * 0.2, jnp.float32) for s in [(16, 24), (24, 16)]]
root = jax.random.PRNGKey(0)


def loss_fn(p, batch, key):
    hidden = jax.random.bernoulli(key, 0.3, batch.shape)
    guess = jnp.tanh(jnp.where(hidden, 0.0, batch) @ p[0]) @ p[1]
    return jnp.sum(hidden * (guess - batch) ** 2) / hidden.sum()


for epoch in range(2):
    key = jax.random.fold_in(root, epoch)
    for rows in rng.permutation(640).reshape(40, 16):
        loss, grads = jax.value_and_grad(loss_fn)(params, data[rows], key)
        params = [w - 0.2 * g for w, g in zip(params, grads)]
    print("epoch", epoch, float(loss))
