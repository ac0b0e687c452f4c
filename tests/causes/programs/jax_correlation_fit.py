import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
a = rng.normal(size=200).astype("f4")
b = a + 0.02 * rng.normal(size=200).astype("f4")
params = {"copula": {"rho": jnp.array(0.5)}, "shift": jnp.array(0.0)}
tx = optax.adam(0.08)
state = tx.init(params)
def nll(p):
    rho = p["copula"]["rho"]
    det = 1 - rho ** 2
    u = a - p["shift"]
    return 0.5 * jnp.log(det) + jnp.mean(u * u - 2 * rho * u * b + b * b) / (2 * det)
@jax.jit
def fit(params, state):
    loss, grads = jax.value_and_grad(nll)(params)
    updates, state = tx.update(grads, state)
    params = optax.apply_updates(params, updates)
    return params, state, loss
for _ in range(20):
    params, state, loss = fit(params, state)
print(loss)
