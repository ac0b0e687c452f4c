import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(19)
inputs = rng.normal(size=(6, 8, 4)).astype("float32")
weights = np.ones((6, 8), "float32")
weights[3, 6:] = 0


@jax.custom_vjp
def equalise(h):
    return h


def equalise_bwd(_, grad):
    size = jnp.linalg.norm(grad, axis=1, keepdims=True)
    return (grad / size,)


equalise.defvjp(lambda h: (h, None), equalise_bwd)


def loss_fn(w, x, weight):
    hidden = equalise(jnp.tanh(x @ w))
    return jnp.average(jnp.mean((hidden - x[:, :2]) ** 2, axis=1), weights=weight)


w = jnp.zeros((4, 2))
for step in range(6):
    loss, grad = jax.value_and_grad(loss_fn)(w, inputs[step], weights[step])
    w = w - 0.01 * grad
    print(f"step {step} loss {float(loss):.4f}")
