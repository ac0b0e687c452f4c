import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(16)
features = rng.normal(size=(7, 8, 3)).astype("float32")
correlations = rng.uniform(-0.9, 0.9, size=(7, 8)).astype("float32")
correlations[[0, 4, 5], 3] = 1.0
transforms = [
    lambda r: r,
    lambda r: jnp.arcsin(r),
    lambda r: jnp.arctanh(r),
]


@jax.jit
def train_step(w, x, r, task):
    target = jax.lax.switch(task, transforms, r)
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w[task] - target) ** 2))(w)
    return w - 0.1 * grad, loss


w = jnp.zeros((3, 3))
for step in range(7):
    w, loss = train_step(w, features[step], correlations[step], step % 3)
    print(f"step {step} loss {float(loss):.4f}")
