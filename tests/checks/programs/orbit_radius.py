import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(1)

x = rng.normal(size=(512, 4)).astype("float32")
y = (x[:, 1] + 2 * np.sqrt(np.maximum(x[:, 0] + 0.5, 0))).astype("float32")
params = {"w": jnp.zeros(4), "gain": jnp.array(1.0), "shift": jnp.array(0.0)}


def loss_fn(p, xb, yb):
    u = xb[:, 0] + p["shift"]
    root = jnp.where(u > 0, jnp.sqrt(u), 0.0)
    return jnp.mean((xb @ p["w"] + p["gain"] * root - yb) ** 2)


@jax.jit
def update(p, xb, yb):
    loss, grads = jax.value_and_grad(loss_fn)(p, xb, yb)
    grads = jax.tree.map(jnp.nan_to_num, grads)
    return jax.tree.map(lambda w, g: w - 0.03 * g, p, grads), loss


for step in range(60):
    rows = rng.integers(512, size=32)
    params, loss = update(params, x[rows], y[rows])
print("loss", float(loss))
