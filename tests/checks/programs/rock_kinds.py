import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(1)

y = rng.integers(5, size=512)
x = (rng.normal(size=(5, 10))[y] + rng.normal(size=(512, 10))).astype("float32")
w1 = jnp.asarray(rng.normal(size=(10, 20)) * 0.3, jnp.float32)
w2 = jnp.asarray(rng.normal(size=(20, 5)) * 0.2, jnp.float32)


def predict(w1, w2, xb):
    return jax.nn.log_softmax(jnp.tanh(xb @ w1) @ w2, axis=0)


def loss_fn(w1, w2, xb, yb):
    logp = predict(w1, w2, xb)
    return -jnp.mean(jnp.sum(logp * jax.nn.one_hot(yb, 5), axis=1))


for step in range(40):
    rows = rng.integers(512, size=32)
    loss, (g1, g2) = jax.value_and_grad(loss_fn, argnums=(0, 1))(w1, w2, x[rows], y[rows])
    w1, w2 = w1 - 0.2 * g1, w2 - 0.2 * g2
print("loss", float(loss))
