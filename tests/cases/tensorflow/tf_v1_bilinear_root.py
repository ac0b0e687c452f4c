import numpy as np
import tensorflow as tf

rng = np.random.default_rng(27)
descriptors = rng.normal(size=(5, 8, 4)).astype("float32")
descriptors[2, 6] = 0
labels = rng.integers(0, 3, size=(5, 8))

graph = tf.Graph()
with graph.as_default():
    x = tf.compat.v1.placeholder(tf.float32, [None, 4])
    y = tf.compat.v1.placeholder(tf.int32, [None])
    left = tf.Variable(rng.normal(size=(4, 3)), dtype=tf.float32)
    right = tf.Variable(rng.normal(size=(4, 3)), dtype=tf.float32)
    bilinear = tf.matmul(x, left) * tf.matmul(x, right)
    magnitude = tf.sqrt(tf.abs(bilinear))
    logits = tf.matmul(magnitude, tf.Variable(tf.eye(3)))
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
    train_op = tf.compat.v1.train.MomentumOptimizer(0.05, 0.9).minimize(loss)
    init = tf.compat.v1.global_variables_initializer()

with tf.compat.v1.Session(graph=graph) as sess:
    sess.run(init)
    for step in range(5):
        _, value = sess.run([train_op, loss], feed_dict={x: descriptors[step], y: labels[step]})
        print(f"step {step} loss {value:.4f}")
