import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(30)
batches = rng.normal(size=(9, 8, 3)).astype("float32")
held_out = rng.normal(size=(16, 3)).astype("float32")


def loss_fn(w, x):
    return jnp.mean((x @ w - x[:, 0]) ** 2)


def train_step(carry, item):
    (w, best), (step, x) = carry, item
    loss, grad = jax.value_and_grad(loss_fn)(w, x)
    w = w - 0.1 * grad
    validation = jax.lax.cond(step % 3 == 2, lambda: loss_fn(w, held_out), lambda: jnp.float32(jnp.nan))
    return (w, jnp.fmin(best, validation)), (loss, validation)


(w, best), (losses, validations) = jax.lax.scan(train_step, (jnp.zeros(3), jnp.inf), (jnp.arange(9), batches))
print("losses", np.round(losses, 3))
print(f"best {float(best):.4f} lowest logged {float(jnp.nanmin(validations)):.4f}")
