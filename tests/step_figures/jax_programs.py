import jax
import jax.numpy as jnp
import optax
from figures import FIRST_SCALE, STEPS, WEIGHTS, batch, rate, record_all
from flax.training.dynamic_scale import DynamicScale


def objective(weights, x):
    return jnp.mean(jnp.square(x @ weights))


def train(optimizer):
    def update(weights, state, gradient):
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, updates), state

    def train_step(weights, state, scaler, x):
        scaler, _, _, gradient = scaler.value_and_grad(objective)(weights, x)
        return *update(weights, state, gradient), scaler

    weights = jnp.asarray(WEIGHTS)
    state, scaler, compiled = optimizer.init(weights), DynamicScale(scale=jnp.float32(FIRST_SCALE)), jax.jit(train_step)
    for step in range(STEPS):
        weights, state, scaler = compiled(weights, state, scaler, batch(step))
    return weights


def scaled():
    """It takes no norm of its own."""
    return train(optax.apply_if_finite(optax.sgd(rate), 3))


def chained():
    """The rate comes in two parts."""
    parts = optax.clip_by_global_norm(1e9), optax.scale_by_schedule(lambda count: 0.5**count), optax.scale(-rate(0))
    return train(optax.apply_if_finite(optax.chain(*parts), 3))


record_all(scaled, chained)
