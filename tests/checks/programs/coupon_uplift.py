"""Outcome model fitted on logged coupon offers, reweighted by propensity."""
import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(41)
N, BATCH = 1600, 32
context = rng.normal(size=(N, 6)).astype("float32")
spend = (context @ rng.normal(size=6) * 0.4 + rng.normal(0, 0.5, N)).astype("float32")
propensity = rng.uniform(0.2, 0.8, N).astype("float32")
propensity[1161] = 1e-6

params = {"w": jnp.zeros(6), "b": jnp.zeros(())}
tx = optax.adam(3e-2)
opt_state = tx.init(params)


def ipw_loss(params, x, y, p):
    weights = 1.0 / p
    return jnp.mean(weights * (x @ params["w"] + params["b"] - y) ** 2)


@jax.jit
def step(params, opt_state, x, y, p):
    loss, grads = jax.value_and_grad(ipw_loss)(params, x, y, p)
    updates, opt_state = tx.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


losses = []
for start in range(0, N, BATCH):
    rows = slice(start, start + BATCH)
    params, opt_state, loss = step(params, opt_state, context[rows], spend[rows], propensity[rows])
    losses.append(float(loss))
print(f"median loss {np.median(losses):.3f}, final {losses[-1]:.3f}")
