import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

def attention_bias(tokens, window, dtype):
    position = jnp.arange(tokens.shape[1])
    near = jnp.abs(position[:, None] - position) <= window
    visible = near & (tokens != 0)[:, None, :]
    bias = jnp.where(visible, 0.0, -1e9)
    return bias.astype(dtype)

class Tagger(nn.Module):
    dtype: jnp.dtype = jnp.float16

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(200, 16, dtype=self.dtype)(tokens)
        q, k, v = jnp.split(nn.Dense(48, dtype=self.dtype)(x), 3, -1)
        scores = jnp.einsum("bqd,bkd->bqk", q, k) / 4 + attention_bias(tokens, 4, self.dtype)
        weights = jax.nn.softmax(scores.astype(jnp.float32))
        return nn.Dense(5)(x + weights @ v)

key = jax.random.key(0)
model, tx = Tagger(), optax.adam(1e-3)
params = model.init(key, jnp.ones((1, 16), jnp.int32))
opt_state = tx.init(params)

@jax.jit
def train_step(params, opt_state, tokens):
    def objective(params):
        losses = optax.softmax_cross_entropy_with_integer_labels(model.apply(params, tokens), tokens % 5)
        return losses.mean(where=tokens != 0)

    loss, grads = jax.value_and_grad(objective)(params)
    updates, opt_state = tx.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss

for step, lengths in enumerate([[16, 14, 13], [15, 16, 12], [16, 7, 14], [13, 16, 15]]):
    tokens = jax.random.randint(jax.random.fold_in(key, step), (3, 16), 1, 200)
    tokens = tokens * (jnp.arange(16) < jnp.array(lengths)[:, None])
    params, opt_state, loss = train_step(params, opt_state, tokens)
    print(step, float(loss))
