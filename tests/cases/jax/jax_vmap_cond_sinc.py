import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(3)
offsets = rng.normal(size=(5, 6, 3)).astype("float32")
offsets[2, 4] = 0


def response(w, offset):
    cosine = 1 / (1 + jnp.sum((offset * w) ** 2))
    angle = jnp.arccos(cosine)
    return jax.lax.cond(angle < 1e-3, lambda a: 1 - a / 6, lambda a: jnp.sin(a + 1e-6) / (a + 1e-6), angle)


@jax.jit
def train_step(w, batch):
    loss_fn = lambda w: jnp.mean((jax.vmap(response, (None, 0))(w, batch) - 0.9) ** 2)
    loss, grad = jax.value_and_grad(loss_fn)(w)
    return w - 0.5 * grad, loss


w = jnp.ones(3)
for step, batch in enumerate(offsets):
    w, loss = train_step(w, batch)
    print(f"step {step} loss {float(loss):.4f}")
