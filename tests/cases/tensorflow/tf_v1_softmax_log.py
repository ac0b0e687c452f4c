import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
tf.set_random_seed(10)
rng = np.random.default_rng(10)
images = rng.uniform(0, 1, size=(6, 8, 16)).astype("float32")
images[3] *= 255
classes = np.eye(4, dtype="float32")[rng.integers(0, 4, size=(6, 8))]

x = tf.placeholder(tf.float32, [None, 16], name="x")
y = tf.placeholder(tf.float32, [None, 4], name="y")
with tf.variable_scope("classifier"):
    w = tf.get_variable("w", [16, 4], initializer=tf.truncated_normal_initializer(stddev=0.5))
    b = tf.get_variable("b", [4], initializer=tf.zeros_initializer())
    probs = tf.nn.softmax(tf.matmul(x, w) + b)
log_probs = tf.log(probs)
loss = -tf.reduce_mean(tf.reduce_sum(y * log_probs, axis=1))
train_op = tf.train.AdamOptimizer(0.01).minimize(loss)

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for step in range(6):
        value, _ = sess.run([loss, train_op], {x: images[step], y: classes[step]})
        print(f"step {step} loss {value:.4f}")
