import jax
import jax.numpy as jnp
import optax
from flax import nnx

rngs = nnx.Rngs(0)
generator = nnx.Sequential(nnx.Linear(4, 32, rngs=rngs), nnx.tanh, nnx.Linear(32, 2, rngs=rngs))
optimizer = nnx.Optimizer(generator, optax.adam(1e-3), wrt=nnx.Param)

def transport(cost, blur):
    kernel = jnp.exp(-cost / blur)
    mass = jnp.full(len(cost), 1 / len(cost))

    def sweep(_, scalings):
        u = mass / (kernel @ scalings[1])
        return u, mass / (kernel.T @ u)

    u, v = jax.lax.fori_loop(0, 15, sweep, (mass, mass))
    return u[:, None] * kernel * v

@nnx.jit
def train_step(generator, optimizer, z, real, blur):
    def objective(generator):
        cost = jnp.square(generator(z)[:, None] - real).sum(-1)
        return (transport(jax.lax.stop_gradient(cost), blur) * cost).sum()

    loss, grads = nnx.value_and_grad(objective)(generator)
    optimizer.update(generator, grads)
    return loss

for stage in range(5):
    blur = 2.0 * 0.2 ** stage
    for _ in range(3):
        real = jax.random.normal(rngs.data(), (32, 2)) + jnp.array([1.0, -1.0])
        loss = train_step(generator, optimizer, jax.random.normal(rngs.latent(), (32, 4)), real, blur)
        print(stage, float(loss))
