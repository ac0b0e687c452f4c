import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

x = rng.normal(size=(512, 9)).astype("float32")
relevance = np.digitize(x[:, 0] + x[:, 1] + 0.4 * rng.normal(size=512), [-1, 0, 1]).astype("float32")


def pair_loss(y_true, y_pred):
    grades = tf.reshape(y_true, [-1])
    gap = y_pred - tf.reshape(y_pred, [-1])
    better = tf.cast(grades[:, None] > grades[None, :], tf.float32)
    return tf.reduce_sum(better * tf.nn.relu(1.0 - gap)) / tf.maximum(tf.reduce_sum(better), 1.0)


model = keras.Sequential([
    keras.Input((9,)),
    keras.layers.Dense(20, activation="tanh"),
    keras.layers.Dense(1, use_bias=False),
])
model.compile(optimizer=keras.optimizers.Adam(1e-2), loss=pair_loss)
print("loss", model.fit(x, relevance, batch_size=32, epochs=4, verbose=0).history["loss"][-1])
