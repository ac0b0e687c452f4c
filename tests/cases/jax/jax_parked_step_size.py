import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(21)
x = jnp.asarray(rng.normal(size=(16, 3)), jnp.float32)
y = x @ jnp.array([4.0, -3.0, 2.0])


@jax.jit
def train_step(w, state, warmup):
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)
    change = grad - state["grad"]
    rate = jnp.abs(jnp.vdot(w - state["w"], change)) / jnp.vdot(change, change)
    new_w = w - warmup * state["rate"] * grad
    return new_w, {"w": w, "grad": grad, "rate": 0.5 * (state["rate"] + rate)}, loss


w = jnp.zeros(3)
state = {"w": w, "grad": jnp.zeros(3), "rate": jnp.float32(0.1)}
for step in range(5):
    w, state, loss = train_step(w, state, min(1.0, step / 3))
    print(f"step {step} loss {float(loss):.4f}")
