import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(rng.normal(0, 0.3, shape), jnp.float32)


def head(w, h):
    q, k, v = h @ w[0], h @ w[1], h @ w[2]
    s = jnp.where(jnp.tri(8, dtype=bool), q @ k.swapaxes(1, 2) / 2, -1e9)
    return jax.nn.softmax(s) @ v


def forward(p, ids):
    h = p["embed"][ids] + p["pos"]
    heads = jax.vmap(head, (0, None))(p["qkv"], h)
    h = h + heads.reshape(h.shape) @ p["proj"]
    return h @ p["out"]


params = dict(embed=normal(10, 16), pos=normal(8, 16), qkv=normal(4, 3, 16, 4),
              proj=normal(16, 16), out=normal(16, 10))
tx = optax.adam(1e-2)
state = tx.init(params)


@jax.jit
def train(params, state, x, y):
    def objective(p):
        return optax.softmax_cross_entropy_with_integer_labels(forward(p, x), y).mean()

    loss, grads = jax.value_and_grad(objective)(params)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


for step in range(50):
    x = rng.integers(0, 10, (4, 8))
    y = np.maximum.accumulate(x, 1)
    params, state, loss = train(params, state, x, y)
    print(step, float(loss))
