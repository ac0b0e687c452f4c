import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training import train_state

rng = np.random.default_rng(3)
labels = rng.integers(4, size=300)
stamps = (rng.normal(size=(4, 8, 8, 1))[labels] + rng.normal(size=(300, 8, 8, 1))).astype("float32")


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(6, (3, 3))(x))
        x = nn.avg_pool(x, (2, 2), strides=(2, 2))
        x = nn.Dense(4)(x.reshape((x.shape[0], -1)))
        return nn.softmax(x)


@jax.jit
def train_step(state, images, labels):
    def loss_fn(params):
        logits = state.apply_fn({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


cnn = CNN()
params = cnn.init(jax.random.key(0), stamps[:1])["params"]
state = train_state.TrainState.create(apply_fn=cnn.apply, params=params, tx=optax.sgd(0.1, 0.9))
for epoch in range(1, 6):
    for idx in rng.permutation(300).reshape(10, 30):
        state, loss = train_step(state, stamps[idx], labels[idx])
    print("epoch: %d, train_loss: %.4f" % (epoch, loss))
