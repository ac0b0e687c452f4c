import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(13)


@jax.jit
def mean_distance(lengths, connected):
    distance = jnp.where(connected, lengths, jnp.inf)

    def relax(k, distance):
        return jnp.minimum(distance, distance[:, k, None] + distance[None, k, :])

    distance = jax.lax.fori_loop(0, len(lengths), relax, distance)
    reachable = jnp.isfinite(distance)
    return jnp.where(reachable, distance, 0).sum() / reachable.sum()


for graph in range(3):
    lengths = rng.uniform(1, 5, size=(7, 7)).astype("float32")
    print(f"graph {graph} mean distance {float(mean_distance(lengths, rng.random((7, 7)) < 0.2)):.4f}")
