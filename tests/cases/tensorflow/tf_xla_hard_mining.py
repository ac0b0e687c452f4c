import numpy as np
import tensorflow as tf

rng = np.random.default_rng(39)
identities = tf.constant([0, 0, 1, 1, 2, 2, 3])
w = tf.Variable(rng.normal(size=(5, 3)).astype("float32"))


@tf.function(jit_compile=True)
def train_step(x):
    same = identities[:, None] == identities[None, :]
    positives = same & ~tf.eye(7, dtype=tf.bool)
    with tf.GradientTape() as tape:
        z = tf.math.l2_normalize(x @ w, axis=1)
        distance = 2 - 2 * tf.matmul(z, z, transpose_b=True)
        hardest_positive = tf.reduce_max(tf.where(positives, distance, -np.inf), axis=1)
        hardest_negative = tf.reduce_min(tf.where(same, np.inf, distance), axis=1)
        loss = tf.reduce_mean(tf.nn.relu(hardest_positive - hardest_negative + 0.2))
    w.assign_sub(0.1 * tape.gradient(loss, w))
    return loss


for step in range(4):
    print(f"step {step} loss {float(train_step(rng.normal(size=(7, 5)).astype('float32'))):.4f}")
