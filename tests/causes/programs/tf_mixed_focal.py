import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
keras.mixed_precision.set_global_policy("mixed_float16")
x = rng.normal(size=(64, 4)).astype("f4") * 0.3
x[37] = 40.0
y = (rng.random((64, 1)) < 0.5).astype("f4")
y[37] = 0
def focal(y_true, p):
    y_true = tf.cast(y_true, p.dtype)
    p = tf.clip_by_value(p, 1e-8, 1 - 1e-8)
    hit = y_true * p + (1 - y_true) * (1 - p)
    return -tf.square(1 - hit) * tf.math.log(hit)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid", kernel_initializer=keras.initializers.Constant(0.1))])
model.compile("sgd", focal)
model.fit(x, y, batch_size=8, epochs=1, verbose=0)
