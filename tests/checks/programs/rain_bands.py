import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(1)

x = rng.normal(size=(512, 5)).astype("float32")
y = (x[:, :1] + 0.5 * rng.normal(size=(512, 1))).astype("float32")
levels = (jnp.arange(16) + 0.5) / 16
params = {"w": jnp.zeros((5, 16)), "b": jnp.zeros(16)}


def loss_fn(p, xb, yb):
    error = yb - (xb @ p["w"] + p["b"])
    return jnp.mean(jnp.maximum(levels * error, (levels - 1) * error))


for step in range(40):
    rows = rng.integers(512, size=16)
    loss, grads = jax.value_and_grad(loss_fn)(params, x[rows], y[rows])
    params = jax.tree.map(lambda w, g: w - 1.5 * g, params, grads)
print("loss", float(loss))
