import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(25)
sequences = rng.normal(size=(4, 8)).astype("float32")
sequences[2, 4] = 40.0
means = jnp.array([-1.0, 0.0, 1.0])
counts = jnp.array([[8.0, 2.0, 0.0], [1.0, 8.0, 1.0], [0.0, 2.0, 8.0]])


@jax.jit
def expected_level(observations):
    transition = jax.nn.softmax(jnp.log(counts), axis=1)

    def update(belief, observed):
        joint = (belief @ transition) * jax.scipy.stats.norm.pdf(observed, means)
        evidence = joint.sum()
        belief = joint / evidence
        return belief, belief @ means

    return jax.lax.scan(update, jnp.full(3, 1 / 3), observations)[1].mean()


for i, observations in enumerate(sequences):
    print(f"sequence {i} level {float(expected_level(observations)):.4f}")
