import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(2)

x = rng.normal(size=(80, 20, 4)).astype("float32")
y = (x @ np.array([1.0, -0.5, 0.3, 0.8]) + 0.4 * rng.normal(size=(80, 20))).astype("float32")
x[52, 3] *= 1e5
w = jnp.zeros(4)
tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.05))
state = tx.init(w)


def loss_fn(w, xb, yb):
    return jnp.mean((jnp.dot(xb, w) - yb) ** 2)


losses = []
for step in range(80):
    xb, yb = jnp.asarray(x[step]), jnp.asarray(y[step])
    loss, grads = jax.value_and_grad(loss_fn)(w, xb, yb)
    updates, state = tx.update(grads, state)
    w = optax.apply_updates(w, updates)
    losses.append(float(loss))
print("loss", losses[-1])
