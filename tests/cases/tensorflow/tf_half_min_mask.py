import numpy as np
import tensorflow as tf

rng = np.random.default_rng(36)
projection = tf.constant(rng.normal(size=(8, 8)), tf.float16)
lengths = tf.constant([6, 2, 4])


@tf.function
def attend(x, lengths):
    padding = 1 - tf.sequence_mask(lengths, 6, tf.float16)
    scores = tf.matmul(x @ projection, x, transpose_b=True)
    scores += padding[:, None, :] * tf.float16.min
    return tf.nn.softmax(scores) @ x, scores


for batch in range(3):
    x = tf.constant(2 * rng.normal(size=(3, 6, 8)), tf.float16)
    context, _ = attend(x, lengths)
    print(f"batch {batch} mean activation {float(tf.reduce_mean(tf.abs(context))):.4f}")
