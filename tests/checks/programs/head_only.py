import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(2)

x = rng.normal(size=(512, 10)).astype("float32")
y = x[:, :3].argmax(1)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.body = nnx.Sequential(nnx.Linear(10, 40, dtype=jnp.bfloat16, rngs=rngs), nnx.relu,
                                   nnx.Dropout(0.1, rngs=rngs))
        self.head = nnx.Linear(40, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.body(x).astype(jnp.float32))


model = Net(nnx.Rngs(0))
model.body.eval()
trained = nnx.All(nnx.Param, nnx.PathContains("head"))
opt = nnx.Optimizer(model, optax.adam(1e-2), wrt=trained)


@nnx.jit
def train_step(model, opt, xb, yb):
    def loss_fn(m):
        return optax.softmax_cross_entropy_with_integer_labels(m(xb), yb).mean()

    loss, grads = nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, trained))(model)
    opt.update(model, grads)
    return loss


for step in range(60):
    rows = rng.integers(512, size=32)
    loss = train_step(model, opt, x[rows], y[rows])
print("loss", float(loss))
