import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(2)

freqs = jax.random.normal(jax.random.key(0), (1, 12))
params = {"w": jnp.zeros((24, 1)), "b": jnp.zeros(1)}
tx = optax.adam(1e-2)
state = tx.init(params)


def error(p, x, y):
    features = jnp.concatenate([jnp.sin(x @ freqs), jnp.cos(x @ freqs)], 1)
    return jnp.mean((features @ p["w"] + p["b"] - y) ** 2)


def after_adapting(p, x, y):
    fast = jax.tree.map(lambda w, g: w - 0.05 * g, p, jax.grad(error)(p, x[:8], y[:8]))
    return error(fast, x[8:], y[8:])


@jax.jit
def update(p, state, xs, ys):
    loss, grads = jax.value_and_grad(lambda q: jax.vmap(after_adapting, (None, 0, 0))(q, xs, ys).mean())(p)
    updates, state = tx.update(grads, state)
    return optax.apply_updates(p, updates), state, loss


for step in range(50):
    xs = rng.uniform(-3, 3, size=(8, 16, 1)).astype("float32")
    ys = (rng.uniform(0.5, 2, size=(8, 1, 1)) * np.sin(xs + rng.uniform(0, 2, size=(8, 1, 1)))).astype("float32")
    params, state, loss = update(params, state, xs, ys)
print("loss", float(loss))
