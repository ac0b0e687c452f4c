import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

y = rng.integers(4, size=512)
x = np.clip(rng.uniform(size=(4, 20))[y] + 0.1 * rng.normal(size=(512, 20)), 0, 1).astype("float32")
w1 = tf.Variable(tf.random.truncated_normal((20, 24), stddev=0.1))
b1 = tf.Variable(tf.fill((24,), -3.0))
w2 = tf.Variable(tf.random.truncated_normal((24, 4), stddev=0.1))
b2 = tf.Variable(tf.zeros(4))
variables = [w1, b1, w2, b2]


@tf.function
def train_step(xb, yb):
    with tf.GradientTape() as tape:
        hidden = tf.nn.relu(xb @ w1 + b1)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(yb, hidden @ w2 + b2))
    for v, g in zip(variables, tape.gradient(loss, variables)):
        v.assign_sub(0.2 * g)
    return loss


for step in range(60):
    rows = rng.integers(512, size=32)
    loss = train_step(x[rows], y[rows])
print("loss", float(loss))
