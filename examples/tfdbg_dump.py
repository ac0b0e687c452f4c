"""Has TensorFlow's own debugger write a dump with a NaN in it, into logdir/. docs/tfdbg.md reads it."""

import tensorflow as tf

tf.debugging.experimental.enable_dump_debug_info("logdir", "FULL_HEALTH", circular_buffer_size=-1)


@tf.function
def score(x, shift):
    return tf.reduce_sum(tf.math.log(x - shift))


for shift in (0.0, 1.0, 3.0):
    score(tf.constant([2.0, 4.0]), tf.constant(shift))
tf.debugging.experimental.disable_dump_debug_info()
