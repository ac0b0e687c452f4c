import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
features = rng.normal(size=(4, 8, 3)).astype("float32")
ratings = rng.integers(1, 6, size=(4, 8)).astype("float32")
ratings[2] = 4.0


def loss_fn(w, x, y):
    predicted = x @ w
    covariance = jnp.mean((predicted - predicted.mean()) * (y - y.mean()))
    spread = jnp.sqrt(jnp.var(predicted)) * jnp.sqrt(jnp.var(y))
    return 1 - covariance / spread


w = jnp.array([0.5, -0.2, 0.1])
for step in range(4):
    loss, grad = jax.value_and_grad(loss_fn)(w, features[step], jnp.asarray(ratings[step]))
    w = w - 0.1 * grad
    print(f"step {step} loss {float(loss):.4f}")
