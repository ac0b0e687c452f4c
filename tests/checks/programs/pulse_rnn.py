import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(1)

x = rng.normal(size=(400, 6, 3)).astype("float32")
y = x[:, :, 0].mean(1) * 2
params = {k: jnp.asarray(rng.normal(size=s) * 0.2, jnp.float32) for k, s in
          {"in": (3, 10), "rec": (10, 10), "out": (60,)}.items()}


def loss_fn(p, xb, yb):
    def cell(h, xt):
        h = jnp.tanh(xt @ p["in"] + h @ p["rec"])
        return h, h

    _, states = jax.lax.scan(cell, jnp.zeros((len(xb), 10)), xb.swapaxes(0, 1))
    flat = states.reshape(len(xb), -1)
    return jnp.mean((flat @ p["out"] - yb) ** 2)


@jax.jit
def update(p, xb, yb):
    loss, g = jax.value_and_grad(loss_fn)(p, xb, yb)
    return jax.tree.map(lambda w, d: w - 0.05 * d, p, g), loss


for step in range(60):
    rows = rng.integers(400, size=16)
    params, loss = update(params, x[rows], y[rows])
print("loss", float(loss))
