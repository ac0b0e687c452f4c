import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
inputs = rng.normal(size=(5, 8, 6)).astype("float32")
votes = rng.integers(1, 9, size=(5, 8, 3)).astype("float32")
votes[3, 5, 1] = 0
w = tf.Variable(tf.zeros((6, 3)))
best = tf.constant(np.inf)

for step in range(5):
    teacher = tf.constant(votes[step]) / tf.reduce_sum(votes[step], axis=1, keepdims=True)
    with tf.GradientTape() as tape:
        log_student = tf.nn.log_softmax(tf.matmul(inputs[step], w))
        kl = teacher * (tf.math.log(teacher) - log_student)
        loss = tf.reduce_mean(tf.reduce_sum(kl, axis=1))
    w.assign_sub(0.1 * tape.gradient(loss, w))
    best = tf.minimum(best, loss)
    print(f"step {step} loss {float(loss):.4f}")
