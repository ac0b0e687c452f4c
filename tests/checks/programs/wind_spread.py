import jax
import jax.numpy as jnp
import numpy as np
import flax.linen as nn
import optax

rng = np.random.default_rng(2)

x = rng.normal(size=(512, 6)).astype("float32")
y = (x[:, :2] + 0.3 * rng.normal(size=(512, 2))).astype("float32")


class Gaussian(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.tanh(nn.Dense(24)(x))
        log_std = nn.Dense(2, kernel_init=nn.initializers.normal(0.01), bias_init=nn.initializers.constant(5.0))(h)
        return nn.Dense(2)(h), jnp.clip(log_std, -5.0, 2.0)


params = Gaussian().init(jax.random.key(0), x[:1])
tx = optax.adam(3e-3)
state = tx.init(params)


def loss_fn(p, xb, yb):
    mean, log_std = Gaussian().apply(p, xb)
    return jnp.mean(0.5 * ((yb - mean) * jnp.exp(-log_std)) ** 2 + log_std)


@jax.jit
def update(p, state, xb, yb):
    loss, grads = jax.value_and_grad(loss_fn)(p, xb, yb)
    updates, state = tx.update(grads, state)
    return optax.apply_updates(p, updates), state, loss


for step in range(60):
    rows = rng.integers(512, size=32)
    params, state, loss = update(params, state, x[rows], y[rows])
print("loss", float(loss))
