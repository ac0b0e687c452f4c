import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(18)
holdings = rng.uniform(0.5, 2, size=(5, 6, 4)).astype("float32")
holdings[2, 3, 1] = 0


@jax.custom_jvp
def plogp(p):
    return jnp.where(p > 0, p * jnp.log(p), 0.0)


@plogp.defjvp
def plogp_jvp(primals, tangents):
    (p,), (dp,) = primals, tangents
    slope = jnp.log(p) + 1
    return plogp(p), slope * dp


def loss_fn(w, x):
    value = x * jnp.exp(w)
    entropy = -plogp(value / value.sum(axis=1, keepdims=True)).sum(axis=1)
    return jnp.mean((entropy - 1.0) ** 2)


value_and_grad = jax.jit(jax.value_and_grad(loss_fn))
w = jnp.zeros(4)
for step, x in enumerate(holdings):
    loss, grad = value_and_grad(w, x)
    w = w - 0.5 * grad
    print(f"step {step} loss {float(loss):.4f} largest weight {float(w.max()):.4f}")
