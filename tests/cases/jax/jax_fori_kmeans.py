import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(17)
start = jnp.array([[-3.0, 0.0], [3.0, 0.0], [0.0, 6.0]])


def distances(points, centroids):
    return jnp.sum((points[:, None] - centroids) ** 2, axis=-1)


@jax.jit
def cluster(points):
    def lloyd(_, centroids):
        members = jax.nn.one_hot(jnp.argmin(distances(points, centroids), axis=1), 3)
        return members.T @ points / members.sum(axis=0)[:, None]

    centroids = jax.lax.fori_loop(0, 4, lloyd, start)
    return distances(points, centroids).min(axis=1).mean()


for shard, groups in enumerate([3, 3, 2]):
    points = np.asarray(start)[np.arange(18) % groups] + 0.5 * rng.normal(size=(18, 2))
    print(f"shard {shard} inertia {float(cluster(points)):.4f}")
