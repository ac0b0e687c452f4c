import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(2)

y = rng.choice([-1.0, 1.0], size=512).astype("float32")
x = (rng.normal(size=(512, 6)) + 1.6 * y[:, None]).astype("float32")
params = {"w": jnp.zeros(6), "b": jnp.array(0.0)}


def loss_fn(p, xb, yb):
    return jax.nn.relu(1 - yb * (xb @ p["w"] + p["b"])).mean() + 5e-3 * jnp.sum(p["w"] ** 2)


@jax.jit
def update(p, xb, yb):
    def add(total, micro):
        loss, grads = jax.value_and_grad(loss_fn)(p, *micro)
        return jax.tree.map(jnp.add, total, grads), loss

    total, each = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, p), (xb.reshape(4, 8, 6), yb.reshape(4, 8)))
    return jax.tree.map(lambda w, g: w - 0.3 * g / 4, p, total), each.mean()


for step in range(80):
    rows = rng.integers(512, size=32)
    params, loss = update(params, x[rows], y[rows])
print("loss", float(loss))
