import jax
import jax.numpy as jnp
import numpy as np
import flax.linen as nn
import optax

rng = np.random.default_rng(1)

x = rng.normal(size=(512, 16)).astype("float32")
y = x[:, :3] * 0.8
model = nn.Sequential([nn.Dense(32), nn.gelu, nn.Dense(3)])
params = model.init(jax.random.key(0), x[:1])
params = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)
tx = optax.adam(2e-5)
state = tx.init(params)


@jax.jit
def update(params, state, xb, yb):
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((model.apply(p, xb) - yb) ** 2))(params)
    updates, state = tx.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


for step in range(60):
    rows = rng.integers(512, size=32)
    params, state, loss = update(params, state, x[rows], y[rows])
print("loss", float(loss))
