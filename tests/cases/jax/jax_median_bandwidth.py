import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(26)
clouds = rng.normal(size=(4, 8, 2)).astype("float32")
clouds[2, 1:7] = clouds[2, 0]


def crowding(points):
    squared = jnp.sum((points[:, None] - points[None]) ** 2, axis=-1)
    off_diagonal = jnp.where(jnp.eye(len(points), dtype=bool), jnp.nan, squared)
    bandwidth = jnp.nanmedian(off_diagonal)
    kernel = jnp.exp(-squared / bandwidth)
    return kernel.mean()


for i, cloud in enumerate(clouds):
    print(f"cloud {i} crowding {float(jax.jit(crowding)(cloud)):.4f}")
