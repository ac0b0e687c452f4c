import keras
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(3)
w, total = tf.Variable(tf.ones(4)), tf.Variable(tf.zeros(4), trainable=False)
optimizer = keras.optimizers.SGD()


@tf.function
def accumulate(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((w - tf.math.log(x)) ** 2)
    total.assign_add(tape.gradient(loss, w))


for number in range(5):
    for part in range(3):
        accumulate(tf.constant(rng.uniform(1, 2, 4) - 2 * ((number, part) == (2, 1)), tf.float32))
    if tf.reduce_all(tf.math.is_finite(total)):
        optimizer.apply([tf.convert_to_tensor(total)], [w])
    total.assign(tf.zeros(4))
