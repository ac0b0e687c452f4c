import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(1)

x = rng.normal(size=(70, 16, 5)).astype("float32")
y = (3 + np.tanh(x[..., 0]) + 0.3 * rng.uniform(size=(70, 16))).astype("float32")
y[41, 6] = 1e-5
params = {"w": jnp.zeros(5), "b": jnp.array(2.0)}
tx = optax.adam(2e-2)
state = tx.init(params)


def loss_fn(p, xb, yb):
    pred = xb @ p["w"] + p["b"]
    return jnp.mean(jnp.abs(pred - yb) / yb)


@jax.jit
def update(p, state, xb, yb):
    loss, grads = jax.value_and_grad(loss_fn)(p, xb, yb)
    updates, state = tx.update(grads, state)
    return optax.apply_updates(p, updates), state, loss


losses = []
for xb, yb in zip(x, y):
    params, state, loss = update(params, state, xb, yb)
    losses.append(float(loss))
print("loss", losses[-1])
