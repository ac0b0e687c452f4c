import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(1)

x = rng.normal(size=(640, 8)).astype("float32")
y = np.sin(x[:, :1]) + x[:, 1:2]


class Net(nnx.Module):
    def __init__(self, rngs):
        self.a = nnx.Linear(8, 40, rngs=rngs)
        self.drop = nnx.Dropout(0.4, rngs=rngs)
        self.b = nnx.Linear(40, 1, rngs=rngs)

    def __call__(self, x):
        return self.b(self.drop(nnx.relu(self.a(x))))


model = Net(nnx.Rngs(0))
opt = nnx.Optimizer(model, optax.adam(5e-3), wrt=nnx.Param)


@nnx.jit
def train_step(model, opt, xb, yb):
    opt.update(model, nnx.grad(lambda m: jnp.mean((m(xb) - yb) ** 2))(model))


@nnx.jit
def eval_step(model, xb, yb):
    return jnp.mean((model(xb) - yb) ** 2)


for step in range(60):
    rows = rng.integers(512, size=32)
    train_step(model, opt, x[rows], y[rows])
print("test", np.mean([eval_step(model, x[i:i + 32], y[i:i + 32]) for i in range(512, 640, 32)]))
