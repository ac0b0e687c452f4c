import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(2)

x = rng.normal(size=(512, 7)).astype("float32")
y = np.tanh(x[:, :2] + x[:, 2:4]) * 2
sizes = [7, 20, 12, 2]
layers = [jnp.asarray(rng.normal(size=(a, b)) / a ** 0.5, jnp.float32) for a, b in zip(sizes, sizes[1:])]


def loss_fn(layers, h, yb):
    for w in layers[:-1]:
        h = jnp.tanh(h @ w)
    return jnp.mean((h @ layers[-1] - yb) ** 2)


gradient = jax.jit(jax.value_and_grad(loss_fn))
for step in range(60):
    rows = rng.integers(512, size=32)
    loss, grads = gradient(layers, x[rows], y[rows])
    for i in range(len(layers) - 1):
        layers[i] = layers[i] - 0.05 * grads[i]
print("loss", float(loss))
