import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
def episode(n):
    labels = np.arange(12) % 4
    if n == 5:
        labels[labels == 2] = 1
    return rng.normal(size=(12, 6)).astype("f4"), labels
def loss_fn(w, x, labels):
    z = x @ w
    sums = jax.ops.segment_sum(z, labels, num_segments=4)
    sizes = jnp.bincount(labels, length=4)
    prototypes = sums / sizes[:, None]
    logits = -((z[:, None] - prototypes[None]) ** 2).sum(-1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
grad_fn = jax.jit(jax.value_and_grad(loss_fn))
w = jnp.asarray(rng.normal(size=(6, 3)) * 0.3, "float32")
for n in range(8):
    loss, g = grad_fn(w, *episode(n))
    w -= 0.05 * g
print(loss)
