from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(8)
frames = rng.normal(size=(5, 8, 4)).astype("float16")
frames[3] *= 400


def loss_fn(w, x):
    error = x @ w.astype(jnp.float16) - x
    energy = jnp.square(error)
    return jnp.mean(jnp.log1p(energy.astype(jnp.float32)))


@partial(jax.jit, donate_argnums=0)
def train_step(w, x):
    loss, grad = jax.value_and_grad(loss_fn)(w, x)
    return w - 0.1 * grad, loss


w = 0.1 * jax.random.normal(jax.random.key(8), (4, 4))
for step, x in enumerate(frames):
    w, loss = train_step(w, x)
    print(f"step {step} loss {float(loss):.4f}")
