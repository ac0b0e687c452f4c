import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(1)

y = rng.integers(4, size=512)
x = (rng.normal(size=(4, 10))[y] + rng.normal(size=(512, 10))).astype("float32")
rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(10, 24, use_bias=False, rngs=rngs), nnx.BatchNorm(24, momentum=0.9, rngs=rngs),
                       nnx.relu, nnx.Dropout(0.2, rngs=rngs), nnx.Linear(24, 4, rngs=rngs))
opt = nnx.Optimizer(model, optax.adamw(5e-3), wrt=nnx.Param)


@nnx.jit
def train_step(model, opt, xb, yb, lam):
    soft = jax.nn.one_hot(yb, 4)
    xb, soft = lam * xb + (1 - lam) * xb[::-1], lam * soft + (1 - lam) * soft[::-1]
    opt.update(model, nnx.grad(lambda m: optax.softmax_cross_entropy(m(xb), soft).mean())(model))


for epoch in range(4):
    model.train()
    for rows in rng.permutation(384).reshape(12, 32):
        train_step(model, opt, x[rows], y[rows], float(rng.beta(0.4, 0.4)))
    model.eval()
    print("accuracy", float((model(x[384:]).argmax(1) == y[384:]).mean()))
