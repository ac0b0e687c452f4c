import keras
import numpy as np
import tensorflow as tf


class Normalise(keras.layers.Layer):
    def call(self, x):
        power = tf.reduce_sum(tf.square(x), -1, keepdims=True)
        return x * tf.math.rsqrt(tf.reshape(power, [-1, 1]))


x = np.random.default_rng(0).uniform(1, 2, (24, 4)).astype("float32")
x[13] *= 300
model = keras.Sequential([keras.Input([4]), Normalise(dtype="float16"), keras.layers.Dense(1)])
model.compile("sgd", "mse", jit_compile=False)
model.fit(x, x[:, :1] * 0, batch_size=4, shuffle=False, verbose=0)
