import numpy as np
import tensorflow as tf

rng = np.random.default_rng(11)
labels = np.tile(np.arange(9) % 3, (6, 1))
labels[1] = np.arange(9) % 2
w = tf.Variable(rng.normal(size=(4, 3)).astype("float32"))
prototypes = tf.Variable(tf.zeros((3, 3)), trainable=False)


@tf.function
def train_step(x, y, pull):
    onehot = tf.one_hot(y, 3)
    with tf.GradientTape() as tape:
        z = x @ w
        loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(onehot, z))
        if pull:
            loss += 0.1 * tf.reduce_mean(tf.square(z - tf.gather(prototypes, y)))
    w.assign_sub(0.1 * tape.gradient(loss, w))
    sums = tf.matmul(onehot, z, transpose_a=True)
    counts = tf.reduce_sum(onehot, axis=0)[:, None]
    means = sums / counts
    prototypes.assign(0.9 * prototypes + 0.1 * means)
    return loss


for step, y in enumerate(labels):
    x = rng.normal(size=(9, 4)).astype("float32")
    print(f"step {step} loss {float(train_step(x, y, step >= 4)):.4f}")
