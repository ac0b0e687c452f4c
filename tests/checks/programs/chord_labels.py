import jax
import jax.numpy as jnp
import numpy as np
import flax.linen as nn
import optax
from flax.training.train_state import TrainState

rng = np.random.default_rng(2)

y = rng.integers(9, size=512)
x = (rng.normal(size=(9, 12))[y] + 0.6 * rng.normal(size=(512, 12))).astype("float32")


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(36)(x))
        return nn.softmax(nn.Dense(9)(x))


state = TrainState.create(apply_fn=Net().apply, params=Net().init(jax.random.key(0), x[:1]), tx=optax.sgd(0.1, 0.9))


@jax.jit
def train_step(state, xb, yb):
    def loss_fn(params):
        logits = state.apply_fn(params, xb)
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(yb, 9)).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


for step in range(60):
    rows = rng.integers(512, size=32)
    state, loss = train_step(state, x[rows], y[rows])
print("loss", float(loss))
