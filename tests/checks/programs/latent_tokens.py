import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

rng = np.random.default_rng(0)
motifs = rng.normal(size=(8, 12)).astype("float32")


class Tokenizer(nn.Module):
    @nn.compact
    def __call__(self, x):
        z = nn.Dense(4, name="encoder")(x)
        codebook = self.param("codebook", nn.initializers.normal(1.0), (16, 4))
        ids = jnp.argmin(((z[:, None] - codebook) ** 2).sum(-1), axis=-1)
        z_q = codebook[ids]
        vq_loss = jnp.mean((z_q - jax.lax.stop_gradient(z)) ** 2)
        z_q = z_q + jax.lax.stop_gradient(z - z_q)
        return nn.Dense(12, name="decoder")(z_q), vq_loss


@jax.jit
def train_step(state, x):
    def loss_fn(params):
        recon, vq_loss = state.apply_fn({"params": params}, x)
        return jnp.mean((recon - x) ** 2) + vq_loss

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


model = Tokenizer()
state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), motifs)["params"], tx=optax.adam(1e-2))
for step in range(50):
    batch = motifs[rng.integers(8, size=32)] + 0.1 * rng.normal(size=(32, 12)).astype("float32")
    state, loss = train_step(state, batch)
    if step % 10 == 0:
        print(step, float(loss))
