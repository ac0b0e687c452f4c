import jax
import jax.numpy as jnp
import numpy as np
import flax.linen as nn
import optax

rng = np.random.default_rng(2)

y = rng.integers(3, size=512)
x = (rng.normal(size=(3, 9))[y] + rng.normal(size=(512, 9))).astype("float32")


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(24, use_bias=False)(x))
        return nn.log_softmax(nn.Dense(3)(nn.Dropout(0.2, deterministic=not train)(nn.relu(x))))


variables = Net().init(jax.random.key(0), x[:2], False)
params, stats = variables["params"], variables["batch_stats"]


@jax.jit
def update(params, stats, xb, yb, step):
    def loss_fn(p):
        out, new = Net().apply({"params": p, "batch_stats": stats}, xb, True, mutable=["batch_stats"],
                               rngs={"dropout": jax.random.fold_in(jax.random.key(1), step)})
        return optax.softmax_cross_entropy_with_integer_labels(out, yb).mean(), new["batch_stats"]

    grads, stats = jax.grad(loss_fn, has_aux=True)(params)
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads), stats


for step in range(60):
    rows = rng.integers(448, size=32)
    params, stats = update(params, stats, x[rows], y[rows], step)
out = Net().apply({"params": params, "batch_stats": stats}, x[448:], False)
print("accuracy", float((out.argmax(1) == y[448:]).mean()))
