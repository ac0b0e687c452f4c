import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(24)
features = rng.normal(size=(5, 10, 4)).astype("float32")
outcomes = features[..., :2] * 1.5
outcomes[2:, 3, 1] = np.nan


def loss_fn(w, x, y):
    predicted = x @ w
    squared = (predicted - y) ** 2
    return jnp.nanmean(squared)


@jax.jit
def train_step(w, x, y):
    loss, grad = jax.value_and_grad(loss_fn)(w, x, y)
    return w - 0.1 * grad, loss


w = jnp.zeros((4, 2))
for step in range(5):
    w, loss = train_step(w, features[step], outcomes[step])
    print(f"step {step} loss {float(loss):.4f} weight norm {float(jnp.linalg.norm(w)):.4f}")
