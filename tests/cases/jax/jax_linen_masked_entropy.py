import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

rng = np.random.default_rng(23)
observations = rng.normal(size=(4, 6, 5)).astype("float32")
legal_moves = np.ones((4, 6, 3), bool)
legal_moves[2:, ::2, 2] = False
actor = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(3)])
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.05))


def loss_fn(params, observation, legal):
    log_probs = nn.log_softmax(jnp.where(legal, actor.apply(params, observation), -jnp.inf))
    entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, axis=1)
    return -jnp.mean(log_probs[:, 0] + 0.01 * entropy)


@jax.jit
def train_step(params, state, observation, legal):
    loss, grads = jax.value_and_grad(loss_fn)(params, observation, legal)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


params = jax.jit(actor.init)(jax.random.key(23), observations[0])
state = optimizer.init(params)
for step in range(4):
    params, state, loss = train_step(params, state, observations[step], legal_moves[step])
    print(f"step {step} loss {float(loss):.4f}")
