import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(2)

x = rng.normal(size=(512, 12)).astype("float32")
y = x[:, :3] - x[:, 3:6]
params = [jnp.asarray(rng.normal(size=s) * 0.3, jnp.float32) for s in [(12, 32), (32, 3)]]
smooth = [w.astype(jnp.bfloat16) for w in params]


def loss_fn(p, xb, yb):
    return jnp.mean((jax.nn.gelu(xb @ p[0]) @ p[1] - yb) ** 2)


@jax.jit
def update(p, smooth, xb, yb):
    p = [w - 0.03 * g for w, g in zip(p, jax.grad(loss_fn)(p, xb, yb))]
    smooth = [s + 0.002 * (w.astype(s.dtype) - s) for s, w in zip(smooth, p)]
    return p, smooth


for step in range(100):
    rows = rng.integers(448, size=32)
    params, smooth = update(params, smooth, x[rows], y[rows])
print("test", float(loss_fn(smooth, x[448:], y[448:])))
