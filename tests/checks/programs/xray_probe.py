"""Linear probe on a frozen encoder."""
import flax.linen as nn
import jax
import numpy as np
import optax
from flax import traverse_util
from flax.training.train_state import TrainState

rng = np.random.default_rng(52)
finding = rng.integers(3, size=400)
scans = (rng.normal(size=(3, 20))[finding] + rng.normal(size=(400, 20))).astype("float32")


class Probe(nn.Module):
    @nn.compact
    def __call__(self, x):
        features = jax.lax.stop_gradient(nn.gelu(nn.Dense(32, name="backbone")(x)))
        return nn.Dense(3, name="head")(features)


model = Probe()
params = model.init(jax.random.key(2), scans[:1])["params"]
groups = traverse_util.path_aware_map(lambda path, _: "frozen" if "backbone" in path else "trainable", params)
tx = optax.multi_transform({"trainable": optax.adam(1e-2), "frozen": optax.set_to_zero()}, groups)
state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)


@jax.jit
def train_step(state, x, y):
    def loss_fn(p):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply({"params": p}, x), y).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


for epoch in range(5):
    for idx in rng.permutation(400).reshape(10, 40):
        state, loss = train_step(state, scans[idx], finding[idx])
    print(f"epoch {epoch}: {loss:.3f}")
