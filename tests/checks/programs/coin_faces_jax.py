import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(0)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 8, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.8, rngs=rngs)
        self.drop = nnx.Dropout(0.2, rngs=rngs)
        self.out = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(nnx.relu(self.norm(self.conv(x))).mean((1, 2))))


def batch():
    y = rng.integers(0, 3, 16)
    return jnp.asarray(rng.normal(size=(16, 6, 6, 3)) + np.eye(3)[y][:, None, None]), y


def objective(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


@nnx.jit
def train(model, opt, x, y):
    loss, grads = nnx.value_and_grad(objective)(model, x, y)
    opt.update(model, grads)
    return loss


model = Net(nnx.Rngs(0))
opt = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
validate = nnx.jit(objective)
model.train()
for epoch in range(5):
    for step in range(10):
        loss = train(model, opt, *batch())
    model.eval()
    print(epoch, float(loss), float(validate(model, *batch())))
