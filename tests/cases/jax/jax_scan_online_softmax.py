import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(15)


def attend(query, keys):
    def block(carry, chunk):
        peak, mass, total = carry
        scores = chunk @ query
        new_peak = jax.lax.stop_gradient(jnp.maximum(peak, scores.max()))
        keep, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        return (new_peak, keep * mass + weights.sum(), keep * total + weights @ chunk), None

    (_, mass, total), _ = jax.lax.scan(jax.checkpoint(block), (-jnp.inf, 0.0, jnp.zeros(4)), keys)
    return total / mass


value_and_grad = jax.jit(jax.value_and_grad(lambda q, keys: jnp.sum((attend(q, keys) - 0.5) ** 2)))
query = jnp.zeros(4)
for step in range(4):
    loss, grad = value_and_grad(query, rng.normal(size=(3, 5, 4)).astype("float32"))
    query -= 0.1 * grad
    print(f"step {step} loss {float(loss):.4f}")
