import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(11)
optimizer = optax.apply_if_finite(optax.adam(0.05), max_consecutive_errors=10)


def scaled_loss(w, x, y, scale):
    predicted = (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32)
    loss = jnp.mean((predicted - y) ** 2)
    return loss * scale, loss


@jax.jit
def train_step(w, state, scale, x, y):
    grad, loss = jax.grad(scaled_loss, has_aux=True)(w, x, y, scale)
    updates, state = optimizer.update(grad / scale, state, w)
    return optax.apply_updates(w, updates), state, jnp.where(state.last_finite, scale, scale / 2), loss


w, scale = jnp.zeros(4), jnp.float32(2**16)
state = optimizer.init(w)
for step in range(8):
    x = rng.normal(size=(16, 4)).astype("float32")
    w, state, scale, loss = train_step(w, state, scale, x, 2 * x[:, 0])
    print(f"step {step} loss {float(loss):.4f}")
