import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training import train_state

rng = np.random.default_rng(6)
tokens = rng.integers(1, 10, size=(5, 4, 6))
tokens[:, 1, 4:] = 0
tokens[3, 2] = 0


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, ids):
        h = nn.Embed(10, 4)(ids)
        scores = jnp.where(jnp.tri(6, dtype=bool), h @ h.mT, -jnp.inf)
        h = nn.softmax(scores) @ h
        real = (ids > 0)[..., None]
        pooled = (h * real).sum(axis=1) / real.sum(axis=1)
        return nn.Dense(2)(pooled)


@jax.jit
def train_step(state, ids):
    def loss_fn(params):
        return optax.softmax_cross_entropy_with_integer_labels(state.apply_fn(params, ids), ids[:, 0] % 2).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


model = Tagger()
params = jax.jit(model.init)(jax.random.key(6), tokens[0])
state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1))
for step, ids in enumerate(tokens):
    state, loss = train_step(state, ids)
    print(f"step {step} loss {float(loss):.4f}")
