import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(14)
rng = np.random.default_rng(14)
x = rng.normal(size=(32, 6)).astype("float32")
assays = x[:, :3] * 0.5
assays[rng.random(assays.shape) < 0.3] = np.nan


def masked_mse(target, predicted):
    measured = ~tf.math.is_nan(target)
    error = tf.where(measured, target, tf.stop_gradient(predicted)) - predicted
    return tf.math.divide_no_nan(tf.reduce_sum(error**2, -1), tf.reduce_sum(tf.cast(measured, tf.float32), -1))


model = keras.Sequential(
    [keras.Input((6,)), keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dense(3)]
)
model.compile(optimizer="sgd", loss=masked_mse, steps_per_execution=2)
history = model.fit(x, assays, batch_size=8, epochs=2, verbose=0)
print("loss", history.history["loss"])
print("evaluation", model.evaluate(x, assays, verbose=0))
