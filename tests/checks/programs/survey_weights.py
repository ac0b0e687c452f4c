import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

x = rng.normal(size=(512, 9)).astype("float32")
y = (x[:, 0] + x[:, 1] > 1.2).astype("int32")
weights = np.where(y == 1, 4.0, 1.0).astype("float32").reshape(-1, 1)
w = tf.Variable(tf.random.normal((9, 2), stddev=0.1))
b = tf.Variable(tf.zeros(2))

for step in range(60):
    rows = rng.integers(512, size=32)
    with tf.GradientTape() as tape:
        logits = tf.matmul(x[rows], w) + b
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(y[rows], logits)
        loss = tf.reduce_mean(each * weights[rows])
    dw, db = tape.gradient(loss, [w, b])
    w.assign_sub(0.2 * dw)
    b.assign_sub(0.2 * db)
print("loss", float(loss))
