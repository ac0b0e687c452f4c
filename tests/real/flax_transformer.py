"""Trains a Transformer of stock Flax layers with Optax. The last batch has an empty sequence."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state


class Pool(nn.Module):
    def __call__(self, h, present):
        weights = present[..., None]
        return (h * weights).sum(1) / weights.sum(1)  # planted


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, ids):
        present = ids > 0
        mask = nn.combine_masks(nn.make_causal_mask(ids), nn.make_attention_mask(present, present))
        h = nn.Embed(20, 8)(ids)
        h += nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False)(nn.LayerNorm()(h), mask=mask)
        h = nn.RNN(nn.GRUCell(8))(nn.gelu(h))
        return nn.Dense(3)(nn.BatchNorm(use_running_average=False)(Pool()(h, present)))


@jax.jit
def train_step(state, statistics, ids, key):
    def loss_of(params):
        logits, changed = state.apply_fn({"params": params, **statistics}, ids, rngs={"dropout": key}, mutable=True)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 0] % 3).mean()
        return loss, {"batch_stats": changed["batch_stats"]}

    (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients), statistics, loss


tokens = np.random.default_rng(0).integers(1, 20, size=(4, 4, 6))
tokens[:, 1, 4:] = tokens[3, 2] = 0
model = Classifier()
variables = jax.jit(model.init)(jax.random.key(0), tokens[0])
optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.cosine_decay_schedule(0.01, 10)))
state = train_state.TrainState.create(apply_fn=model.apply, params=variables.pop("params"), tx=optimizer)
state = state.replace(step=jnp.zeros((), int))
for step, ids in enumerate(tokens):
    state, variables, loss = train_step(state, variables, ids, jax.random.key(step))
    print(float(loss))
