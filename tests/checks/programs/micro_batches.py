import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
x = rng.normal(size=(512, 6)).astype("float32")
y = np.tanh(x[:, :2] - x[:, 2:4])
params = {"w": jnp.asarray(rng.normal(size=(6, 2)) * 0.1, jnp.float32), "b": jnp.zeros(2)}


@jax.jit
def accumulate(total, params, xb, yb):
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((xb @ p["w"] + p["b"] - yb) ** 2))(params)
    return jax.tree.map(lambda a, g: a + g / 2, total, grads), loss


total = jax.tree.map(jnp.zeros_like, params)
for step in range(40):
    rows = rng.integers(512, size=16)
    total, loss = accumulate(total, params, x[rows], y[rows])
    if step % 2:
        params = jax.tree.map(lambda p, g: p - 0.01 * g, params, total)
print("loss", float(loss))
