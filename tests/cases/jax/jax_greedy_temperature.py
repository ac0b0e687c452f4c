import jax
import jax.numpy as jnp

table = jax.random.normal(jax.random.key(9), (8, 8))
banned = jnp.arange(8) < 2


@jax.jit
def sample(key, token, temperature):
    logits = table[token]
    scaled = logits / temperature
    log_probs = jax.nn.log_softmax(jnp.where(banned, -jnp.inf, scaled))
    choice = jax.random.categorical(key, log_probs)
    return choice, log_probs[choice]


token = jnp.array(3)
for i, temperature in enumerate([1.0, 0.5, 0.0]):
    token, log_prob = sample(jax.random.key(i), token, temperature)
    print(f"temperature {temperature} token {int(token)} log prob {float(log_prob):.3f}")
