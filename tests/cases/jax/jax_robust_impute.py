import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(12)


def clean(x):
    filled = jnp.where(jnp.isnan(x), jnp.nanmedian(x, axis=0), x)
    return (filled - jnp.nanmean(x, axis=0)) / jnp.sqrt(jnp.var(filled, axis=0) + 1e-6)


@jax.jit
def train_step(w, x, y):
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((clean(x) @ w - (y - jnp.median(y))) ** 2))(w)
    return w - 0.1 * grad, loss


w = jnp.zeros(3)
for step in range(4):
    x = rng.normal(size=(12, 3)).astype("float32")
    y = x.sum(axis=1)
    x[rng.random(x.shape) < 0.2] = np.nan
    w, loss = train_step(w, x, y)
    print(f"step {step} loss {float(loss):.4f}")
