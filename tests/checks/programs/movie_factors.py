"""Matrix factorisation with separate optimizers for the two tables."""
import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(6)
truth = rng.normal(size=(30, 3)) @ rng.normal(size=(3, 40))
k1, k2 = jax.random.split(jax.random.PRNGKey(6))
user_params = 0.3 * jax.random.normal(k1, (30, 5))
item_params = 0.3 * jax.random.normal(k2, (40, 5))

user_tx = optax.adam(5e-2)
item_tx = optax.adam(2e-2)
user_state, item_state = user_tx.init(user_params), item_tx.init(item_params)


@jax.jit
def loss_and_grads(users, items, u, i, rating):
    def loss_fn(users, items):
        return jnp.mean((jnp.sum(users[u] * items[i], axis=-1) - rating) ** 2)

    return jax.value_and_grad(loss_fn, argnums=(0, 1))(users, items)


for step in range(50):
    u, i = rng.integers(30, size=128), rng.integers(40, size=128)
    loss, (user_grads, item_grads) = loss_and_grads(user_params, item_params, u, i, truth[u, i].astype("float32"))
    updates, user_state = user_tx.update(user_grads, user_state)
    user_params = optax.apply_updates(user_params, updates)
    updates, item_state = item_tx.update(item_grads, item_state)
    items_params = optax.apply_updates(item_params, updates)
    if step % 10 == 0:
        print(f"step {step} rmse {float(loss) ** 0.5:.3f}")
