from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
class Affine(nnx.Module):
    def __init__(self, rngs):
        self.mix = nnx.Linear(4, 4, rngs=rngs)
        self.gain = nnx.Param(jnp.zeros(4))
    def __call__(self, x):
        magnitude = jnp.abs(self.gain[...])
        return self.mix(x) * self.gain[...], jnp.log(magnitude).sum()
class Flow(nnx.Module):
    def __init__(self, rngs):
        self.first = Affine(rngs)
model = Flow(nnx.Rngs(0))
opt = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
@nnx.jit
def train(model, opt, x):
    def nll(m):
        z, logdet = m.first(x)
        return 0.5 * (z ** 2).sum(-1).mean() - logdet
    loss, grads = nnx.value_and_grad(nll)(model)
    opt.update(model, grads)
    return loss
for _ in range(3):
    print(train(model, opt, rng.normal(size=(16, 4)).astype("f4")))
