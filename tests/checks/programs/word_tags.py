import jax
import jax.numpy as jnp
import numpy as np
import flax.linen as nn
import optax

rng = np.random.default_rng(1)

ids = rng.integers(1, 40, size=(256, 8)) * (np.arange(8) < rng.integers(3, 9, size=(256, 1)))
tags = ids % 5
model = nn.Sequential([nn.Embed(300, 12), nn.Conv(16, (3,)), nn.relu, nn.Dense(5)])
params = model.init(jax.random.key(0), ids[:1])
tx = optax.MultiSteps(optax.adam(1e-2), every_k_schedule=2)
state = tx.init(params)


def loss_fn(p, xb, yb):
    each = optax.softmax_cross_entropy_with_integer_labels(model.apply(p, xb).reshape(-1, 5), yb.reshape(-1))
    mask = (xb != 0).reshape(-1)
    return jnp.sum(each * mask) / mask.sum()


@jax.jit
def update(p, state, xb, yb):
    loss, grads = jax.value_and_grad(loss_fn)(p, xb, yb)
    updates, state = tx.update(grads, state, p)
    return optax.apply_updates(p, updates), state, loss


for step in range(80):
    rows = rng.integers(256, size=8)
    params, state, loss = update(params, state, ids[rows], tags[rows])
print("loss", float(loss))
