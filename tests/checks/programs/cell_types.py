import jax
import jax.numpy as jnp
import numpy as np
import flax.linen as nn
import optax
from flax.training import train_state

rng = np.random.default_rng(1)

y = rng.integers(4, size=512)
x = (rng.normal(size=(4, 14))[y] + 1.5 * rng.normal(size=(512, 14))).astype("float32")


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.Dense(48)(x))
        x = nn.Dropout(0.4, deterministic=not train)(x)
        return nn.Dense(4)(x)


init_key, dropout_key = jax.random.split(jax.random.key(0))
state = train_state.TrainState.create(
    apply_fn=Net().apply, params=Net().init(init_key, x[:1], False)["params"], tx=optax.adam(3e-3))


@jax.jit
def train_step(state, xb, yb, key):
    def loss_fn(params):
        logits = state.apply_fn({"params": params}, xb, True, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, yb).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


for step in range(60):
    rows = rng.integers(512, size=32)
    state, loss = train_step(state, x[rows], y[rows], dropout_key)
print("loss", float(loss))
