import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(2)

real = (rng.normal(size=2048) * 0.5 + 1.5).astype("float32")
params = {"shift": jnp.array(0.0), "log_scale": jnp.array(0.0)}


def kernel(a, b):
    return jnp.exp(-0.5 * (a[:, None] - b[None, :]) ** 2).mean()


def loss_fn(p, batch, key):
    fake = p["shift"] + jnp.exp(p["log_scale"]) * jax.random.normal(key, batch.shape)
    return kernel(fake, fake) + kernel(batch, batch) - 2 * kernel(fake, batch)


key = jax.random.key(0)
for step in range(40):
    key, sub = jax.random.split(key)
    loss, grads = jax.value_and_grad(loss_fn)(params, jnp.asarray(real[rng.integers(2048, size=48)]), sub)
    params = jax.tree.map(lambda w, g: w - 0.2 * g, params, grads)
print("loss", float(loss), "shift", float(params["shift"]))
