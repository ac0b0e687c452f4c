import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

x = rng.normal(size=(512, 8)).astype("float32")
views = rng.integers(0, 4, size=(512, 1)).astype("float32")
clicks = np.floor(views * rng.uniform(size=(512, 1))).astype("float32")
y = x[:, :4].argmax(1)
gate = tf.Variable(tf.random.normal((9, 4), stddev=0.1))
experts = tf.Variable(tf.random.normal((4, 9, 4), stddev=0.1))
opt = keras.optimizers.Adam(2e-2)

for step in range(40):
    rows = rng.integers(512, size=32)
    seen = tf.constant(views[rows])
    h = tf.concat([x[rows], tf.where(seen > 0, tf.constant(clicks[rows]) / seen, 0.0)], 1)
    with tf.GradientTape() as tape:
        shares = tf.nn.softmax(h @ gate)
        logits = tf.einsum("be,bec->bc", shares, tf.einsum("bf,efc->bec", h, experts))
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y[rows], logits))
    opt.apply_gradients(zip(tape.gradient(loss, [gate, experts]), [gate, experts]))
print("loss", float(loss))
