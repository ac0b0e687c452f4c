import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(4)
pixels = rng.uniform(0.1, 1, size=(6, 10, 3)).astype("float32")
pixels[3, 7] = 0


@jax.checkpoint
def to_perceptual(params, rgb):
    cones = rgb @ jax.nn.softmax(params["mix"], axis=0)
    compressed = jnp.cbrt(cones)
    return compressed @ params["opponent"]


@jax.jit
def train_step(params, rgb):
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((to_perceptual(p, rgb) - rgb) ** 2))(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), loss


params = {"mix": jnp.eye(3), "opponent": jnp.eye(3)}
for step, rgb in enumerate(pixels):
    params, loss = train_step(params, rgb)
    print(f"step {step} loss {float(loss):.4f}")
