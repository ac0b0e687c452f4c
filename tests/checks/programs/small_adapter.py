import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(1)

x = rng.normal(size=(512, 16)).astype("float32")
base = (rng.normal(size=(16, 10)) * 0.25).astype("float32")
y = x @ (base + rng.normal(size=(16, 2)) @ rng.normal(size=(2, 10)) * 0.2).astype("float32")
params = {"base": jnp.asarray(base, jnp.bfloat16),
          "a": jnp.asarray(rng.normal(size=(16, 2)) * 0.25, jnp.float32), "b": jnp.zeros((2, 10))}
tx = optax.multi_transform({"on": optax.adam(optax.linear_schedule(0.0, 1e-2, 10)), "off": optax.set_to_zero()},
                           {"base": "off", "a": "on", "b": "on"})
state = tx.init(params)


def loss_fn(p, xb, yb):
    out = xb @ jax.lax.stop_gradient(p["base"]).astype(jnp.float32) + xb @ p["a"] @ p["b"]
    return jnp.mean((out - yb) ** 2)


@jax.jit
def update(p, state, xb, yb):
    loss, grads = jax.value_and_grad(loss_fn)(p, xb, yb)
    updates, state = tx.update(grads, state, p)
    return optax.apply_updates(p, updates), state, loss


for step in range(60):
    rows = rng.integers(512, size=32)
    params, state, loss = update(params, state, x[rows], y[rows])
print("loss", float(loss))
