import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(29)


def depth(direction, centre):
    along = direction @ centre
    discriminant = along**2 - centre @ centre + 1.0
    return jax.lax.cond(discriminant > 0, lambda: along - jnp.sqrt(discriminant), lambda: jnp.float32(jnp.inf))


@jax.jit
def render(directions, centre):
    directions /= jnp.linalg.norm(directions, axis=1, keepdims=True)
    return jnp.exp(-0.3 * jax.vmap(depth, (0, None))(directions, centre)).mean()


for frame in range(3):
    directions = np.c_[rng.uniform(-0.6, 0.6, size=(16, 2)), np.ones(16)]
    print(f"frame {frame} brightness {float(render(directions, jnp.array([0.0, 0.0, 3.0 + frame]))):.4f}")
