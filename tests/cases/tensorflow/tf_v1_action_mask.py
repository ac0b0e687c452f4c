import numpy as np
import tensorflow as tf

rng = np.random.default_rng(19)
v1 = tf.compat.v1

with tf.Graph().as_default():
    state = v1.placeholder(tf.float32, [8, 4])
    next_state = v1.placeholder(tf.float32, [8, 4])
    legal = v1.placeholder(tf.bool, [8, 3])
    w = v1.get_variable("w", initializer=rng.normal(size=(4, 3)).astype("float32"))
    next_q = tf.where(legal, next_state @ w, -np.inf)
    target = tf.stop_gradient(1.0 + 0.9 * tf.reduce_max(next_q, axis=1))
    loss = tf.reduce_mean(tf.square((state @ w)[:, 0] - target))
    train_op = v1.train.RMSPropOptimizer(0.01).minimize(loss)
    with v1.Session() as sess:
        sess.run(v1.global_variables_initializer())
        for step in range(4):
            allowed = rng.random((8, 3)) < 0.5
            allowed[:, 0] = True
            feed = {state: rng.normal(size=(8, 4)), next_state: rng.normal(size=(8, 4)), legal: allowed}
            print(f"step {step} loss {sess.run([loss, train_op], feed)[0]:.4f}")
