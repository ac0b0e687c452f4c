"""Steps that are one compiled call."""

import pytest

from retry.outcomes import expect

DATA = """
import numpy as np
rng = np.random.default_rng(0)
x, size = rng.normal(size=(400, 4)).astype("float32"), rng.uniform(0.5, 2, 400).astype("float32")
size[301] = 0
"""
JAX = f"""{DATA}
import functools, jax, optax
import jax.numpy as jnp
optimizer = optax.adam(0.01)

def loss_of(params, x, size, key):
    out = (x * jax.random.bernoulli(key, 0.8, x.shape)) @ params["w"]
    return jnp.mean((out - jnp.log(size)) ** 2)

@functools.partial(jax.jit, donate_argnums=(0, 1))
def train(params, state, x, size, key, scale):
    loss, grads = jax.value_and_grad(loss_of)(params, x * scale, size, key)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss

params = {{"w": jnp.ones(4)}}
state = optimizer.init(params)
for step in range(50):
    rows = slice(8 * step, 8 * step + 8)
    params, state, loss = train(params, state, x[rows], size[rows], jax.random.key(step), 1 / (step + 1))
"""
KERAS = f"""{DATA}
import keras
from keras import layers, ops

def loss_of(size, out):
    return ops.mean((out - ops.log(size)) ** 2)

model = keras.Sequential([layers.Dense(8), layers.Dropout(0.2), layers.Dense(1)])
model.compile("adam", loss_of)
model.fit(x, size[:, None], batch_size=8, verbose=0, shuffle=False)
"""


def check(retry):
    expect(retry(), 3, "still does harm, on the same line")
    expect(retry(("log(size)", "log(size * 2)")), 3, "still does harm")
    expect(retry(("log(size)", "log(size + 1e-6)")), 0, "now does no harm")
    expect(retry(("size[301] = 0", "size[301] = 1")), 4, "the saved batch")


@pytest.mark.jax
@pytest.mark.parametrize("mode", ["guard", pytest.param("trace", marks=pytest.mark.thorough)])
def test_only_the_fix_of_a_jitted_step_passes(failed, mode):
    check(failed(JAX, "--mode", mode, framework="jax"))


@pytest.mark.tensorflow
@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["guard", "trace"])
def test_only_the_fix_of_a_keras_model_passes(failed, mode):
    check(failed(KERAS, "--mode", mode, framework="tensorflow"))
