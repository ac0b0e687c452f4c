import numpy as np
import tensorflow as tf

rng = np.random.default_rng(38)
x = tf.constant(rng.normal(size=(20, 3)), tf.float32)
y = tf.linalg.matvec(x, [1.0, -2.0, 0.5])
best_loss = tf.Variable(np.inf, trainable=False)
best_weights = tf.Variable(tf.zeros(3), trainable=False)


@tf.function
def try_ridge(strength):
    w, change = tf.zeros(3), tf.constant(np.inf)
    while change > 1e-3:
        update = 0.3 * (tf.linalg.matvec(x, tf.linalg.matvec(x, w) - y, transpose_a=True) / 20 + strength * w)
        w -= update
        change = tf.reduce_max(tf.abs(update))
    loss = tf.reduce_mean(tf.square(tf.linalg.matvec(x, w) - y))
    if best_loss - loss > 1e-4:
        best_loss.assign(loss)
        best_weights.assign(w)
    return loss


for strength in [1.0, 0.01, 0.1]:
    print(f"strength {strength} loss {float(try_ridge(tf.constant(strength))):.4f}")
print("best", float(best_loss), best_weights.numpy())
