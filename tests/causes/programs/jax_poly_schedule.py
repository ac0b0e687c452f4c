import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
x = rng.normal(size=(100, 4)).astype("f4")
y = x.sum(1)
planned = 2 * (len(x) // 16)
def poly(count):
    remaining = 1 - count / planned
    return 0.05 * remaining ** 0.9
tx = optax.sgd(poly)
params = {"w": jnp.zeros(4), "b": jnp.zeros(())}
opt_state = tx.init(params)
@jax.jit
def update(params, opt_state, xb, yb):
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((xb @ p["w"] + p["b"] - yb) ** 2))(params)
    updates, opt_state = tx.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss
for epoch in range(3):
    for i in range(0, len(x), 16):
        params, opt_state, loss = update(params, opt_state, x[i:i + 16], y[i:i + 16])
print(loss)
