import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(2)

x = rng.normal(size=(512, 6)).astype("float32")
y = np.where(x[:, :1] > 0, x[:, 1:2], -x[:, 2:3])


class Switch(nnx.Module):
    def __init__(self, rngs):
        self.router = nnx.Linear(6, 3, rngs=rngs)
        self.experts = nnx.Linear(6, 3, rngs=rngs)

    def __call__(self, x):
        choice = jnp.argmax(self.router(x), axis=-1)
        return jnp.sum(jax.nn.one_hot(choice, 3) * self.experts(x), axis=-1, keepdims=True)


model = Switch(nnx.Rngs(0))
opt = nnx.Optimizer(model, optax.adam(2e-2), wrt=nnx.Param)


@nnx.jit
def train_step(model, opt, xb, yb):
    loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(xb) - yb) ** 2))(model)
    opt.update(model, grads)
    return loss


for step in range(60):
    rows = rng.integers(512, size=32)
    loss = train_step(model, opt, x[rows], y[rows])
print("loss", float(loss))
