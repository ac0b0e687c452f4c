import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(14)


class Policy(nnx.Module):
    def __init__(self, rngs):
        self.head = nnx.Linear(4, 5, rngs=rngs)

    def __call__(self, observation, legal):
        return nnx.log_softmax(jnp.where(legal, self.head(observation), -jnp.inf))


@nnx.jit
def train_step(model, optimizer, observation, legal, action):
    def loss_fn(model):
        return -jnp.take_along_axis(model(observation, legal), action[:, None], axis=1).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


model = Policy(nnx.Rngs(14))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
for step in range(4):
    action = rng.integers(0, 5, size=6)
    legal = (rng.random((6, 5)) < 0.5) | np.eye(5, dtype=bool)[action]
    loss = train_step(model, optimizer, rng.normal(size=(6, 4)).astype("float32"), legal, action)
    print(f"step {step} loss {float(loss):.4f}")
