from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(31)
edges = jnp.array([-jnp.inf, -1.0, 0.0, 1.0, jnp.inf])


def loss_fn(w, x, grade):
    score = (x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32)
    upper = jax.nn.sigmoid(edges[grade + 1] - score)
    lower = jax.nn.sigmoid(edges[grade] - score)
    return -jnp.mean(jnp.log(upper - lower))


@partial(jax.jit, donate_argnums=0)
def train_step(w, x, grade):
    loss, grad = jax.value_and_grad(loss_fn)(w, x, grade)
    return w - 0.3 * grad, loss


w = jnp.zeros(3)
for step in range(5):
    x = rng.normal(size=(12, 3)).astype("float32")
    w, loss = train_step(w, x, np.digitize(2 * x[:, 0], [-1, 0, 1]))
    print(f"step {step} loss {float(loss):.4f}")
