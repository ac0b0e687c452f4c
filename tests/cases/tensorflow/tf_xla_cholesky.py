import numpy as np
import tensorflow as tf

rng = np.random.default_rng(7)
points = (np.arange(6) + rng.uniform(-0.2, 0.2, size=(4, 6))).astype("float32")
points[2, 1] = points[2, 0]
log_length = tf.Variable(-0.5)


@tf.function(jit_compile=True)
def train_step(x, y):
    with tf.GradientTape() as tape:
        gaps = (x[:, None] - x[None, :]) * tf.exp(-log_length)
        kernel = tf.exp(-0.5 * tf.square(gaps))
        factor = tf.linalg.cholesky(kernel)
        white = tf.linalg.triangular_solve(factor, y[:, None])
        loss = 0.5 * tf.reduce_sum(white**2) + tf.reduce_sum(tf.math.log(tf.linalg.diag_part(factor)))
    log_length.assign_sub(0.01 * tape.gradient(loss, log_length))
    return loss


for step, x in enumerate(points):
    print(f"step {step} loss {float(train_step(x, np.sin(x))):.4f}")
