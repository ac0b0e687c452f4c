import jax
import jax.numpy as jnp

LENGTH, DURATION, STEPS = 1.0, 0.4, 400
DIFFUSIVITY = 0.1
readings = 0.3 + 0.02 * jax.random.normal(jax.random.key(0), (4,))

def simulate(profile):
    dx = LENGTH / len(profile)
    dt = DURATION / STEPS
    rate = DIFFUSIVITY * dt / dx**2

    def advance(u, _):
        curvature = jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)
        return u + rate * curvature, None

    return jax.lax.scan(advance, profile, length=STEPS)[0]

@jax.jit
@jax.value_and_grad
def misfit(profile):
    sensed = simulate(profile).reshape(4, -1)[:, 0]
    return jnp.mean((sensed - readings) ** 2)

profile = jax.random.uniform(jax.random.key(1), (24,))
for cells in (24, 48, 96):
    profile = jax.image.resize(profile, (cells,), "linear")
    for _ in range(4):
        loss, grad = misfit(profile)
        profile = profile - 4.0 * grad
    print(cells, float(loss))
