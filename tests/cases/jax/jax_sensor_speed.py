import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(10)
times = np.cumsum(rng.uniform(0.5, 1.5, size=41))
times[28] = times[27]
positions = np.cumsum(rng.uniform(0.1, 1, size=41))
speed = np.diff(positions) / np.diff(times)
features = np.stack([speed, np.ones(40)], axis=1).astype("float32").reshape(5, 8, 2)
fuel = rng.uniform(1, 2, size=(5, 8)).astype("float32")


@jax.jit
def train_step(w, x, y):
    loss, grad = jax.value_and_grad(lambda w: optax.huber_loss(x @ w, y).mean())(w)
    return w - 0.1 * grad, loss


w = jnp.full(2, 0.1)
for step in range(5):
    w, loss = train_step(w, features[step], fuel[step])
    print(f"step {step} loss {float(loss):.4f}")
