import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(5)
clips = rng.normal(size=(6, 4, 8)).astype("float32")
clips[1, 2] = 0


def loss_fn(w, x):
    out = x @ w
    loudness = jnp.sqrt(jnp.mean(out**2, axis=1))
    return jnp.mean((out - x) ** 2) + 0.1 * jnp.mean(loudness)


@jax.jit
def accumulate(w, total, x):
    loss, grad = jax.value_and_grad(loss_fn)(w, x)
    return total + grad, loss


@jax.jit
def update(w, state, total):
    updates, state = optimizer.update(total / 4, state)
    return optax.apply_updates(w, updates), state, jnp.zeros_like(total)


optimizer = optax.sgd(0.1, momentum=0.9)
w = 0.5 * jnp.eye(8)
state, total = optimizer.init(w), jnp.zeros_like(w)
for step, x in enumerate(clips):
    total, loss = accumulate(w, total, x)
    if step % 4 == 3:
        w, state, total = update(w, state, total)
    print(f"step {step} loss {float(loss):.4f}")
