"""Activity recognition with a plain RNN."""
import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(16)
X = rng.normal(size=(320, 10, 3)).astype("float32")
Y = X.mean(1).argmax(-1)
shapes = {"wx": (3, 16), "wh": (16, 16), "out": (16, 3)}
params = {name: jnp.asarray(rng.normal(size=s) * 0.2) for name, s in shapes.items()}
tx = optax.adam(1e-2)
opt_state = tx.init(params)

def forward(p, x):
    batch, steps, channels = x.shape
    xs = x.reshape(steps, batch, channels)
    def cell(h, xt):
        return jnp.tanh(xt @ p["wx"] + h @ p["wh"]), None
    h, _ = jax.lax.scan(cell, jnp.zeros((batch, 16)), xs)
    return h @ p["out"]

@jax.jit
def update(p, opt_state, x, y):
    loss, grads = jax.value_and_grad(lambda p: optax.softmax_cross_entropy_with_integer_labels(forward(p, x), y).mean())(p)
    updates, opt_state = tx.update(grads, opt_state)
    return optax.apply_updates(p, updates), opt_state, loss

for epoch in range(5):
    for idx in rng.permutation(320).reshape(10, 32):
        params, opt_state, loss = update(params, opt_state, X[idx], Y[idx])
    print(epoch, loss)
