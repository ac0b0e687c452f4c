import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(2)

table = rng.normal(size=(512, 8)).astype("float32")
table[:, -1] = table[:, 0] - 2 * table[:, 1]
x, y = table[:, :-1], table[:, -1:]
rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(7, 24, rngs=rngs), nnx.gelu, nnx.Linear(24, 1, rngs=rngs))
opt = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)


def loss_fn(model, xb, yb):
    pred = model(xb).squeeze()
    return optax.huber_loss(pred - yb).mean()


@nnx.jit
def train_step(model, opt, xb, yb):
    loss, grads = nnx.value_and_grad(loss_fn)(model, xb, yb)
    opt.update(model, grads)
    return loss


for step in range(60):
    rows = rng.integers(512, size=32)
    loss = train_step(model, opt, x[rows], y[rows])
print("loss", float(loss))
