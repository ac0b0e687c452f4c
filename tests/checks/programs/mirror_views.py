import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(0)


class Tower(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(2, 8, (3,), rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.out = nnx.Linear(48, 16, rngs=rngs)

    def __call__(self, x):
        z = self.out(self.drop(nnx.gelu(self.conv(x))).reshape(len(x), -1))
        return z / jnp.linalg.norm(z, axis=1, keepdims=True)


@nnx.jit
def train(student, teacher, opt, a, b):
    keys = teacher(b)

    def objective(m):
        sim = 5 * m(a) @ keys.T
        return -jnp.trace(nnx.log_softmax(sim, 0) + nnx.log_softmax(sim, 1)) / 32

    loss, grads = nnx.value_and_grad(objective)(student)
    opt.update(student, grads)
    nnx.update(teacher, optax.incremental_update(nnx.state(student, nnx.Param), nnx.state(teacher, nnx.Param), 0.02))
    return loss


student, teacher = Tower(nnx.Rngs(params=0, dropout=1)), Tower(nnx.Rngs(params=0, dropout=2))
opt = nnx.Optimizer(student, optax.adam(5e-3), wrt=nnx.Param)
for step in range(50):
    a, b = jnp.asarray(rng.normal(size=(16, 6, 2)) + 0.4 * rng.normal(size=(2, 16, 6, 2)))
    print(step, float(train(student, teacher, opt, a, b)))
sample = nnx.jit(lambda m, x: m(x))
print(np.std([sample(student, a) for _ in range(10)], 0).mean())
