import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(20)
features = rng.uniform(-1, 1, size=(4, 8, 3)).astype("float32")
features[2, 5] = 20.0
labels = rng.integers(0, 2, size=(4, 8)).astype("float32")
labels[2, 5] = 0


def loss_fn(w, x, y):
    p = jax.nn.sigmoid((x @ w).astype(jnp.bfloat16)).astype(jnp.float32)
    positive = (1 - p) ** 2 * jnp.log(p)
    negative = p**2 * jnp.log1p(-p)
    return -jnp.mean(y * positive + (1 - y) * negative)


def train_step(w, x, y):
    loss, grad = jax.value_and_grad(loss_fn)(w, x, y)
    return w - 0.1 * grad, loss


w = jnp.full(3, 0.5)
compiled = jax.jit(train_step, donate_argnums=0).lower(w, features[0], labels[0]).compile()
for step in range(4):
    w, loss = compiled(w, features[step], labels[step])
    print(f"step {step} loss {float(loss):.4f}")
