import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(22)
data = rng.normal(size=(25, 4)).astype("float32")


class Regressor(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 1, rngs=rngs)
        self.variance = nnx.BatchStat(jnp.ones(4))

    def __call__(self, x):
        out = self.linear(x * jax.lax.rsqrt(self.variance[...] + 1e-5))
        batch_variance = jnp.var(x, axis=0, ddof=1)
        self.variance[...] = 0.9 * self.variance[...] + 0.1 * batch_variance
        return out


@nnx.jit
def train_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(x) - x[:, :1]) ** 2))(model)
    optimizer.update(model, grads)
    return loss


model = Regressor(nnx.Rngs(22))
optimizer = nnx.Optimizer(model, optax.sgd(0.05), wrt=nnx.Param)
for epoch in range(2):
    for first in range(0, len(data), 8):
        print(f"epoch {epoch} loss {float(train_step(model, optimizer, data[first : first + 8])):.4f}")
