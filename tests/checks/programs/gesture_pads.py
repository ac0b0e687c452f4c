import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

y = rng.integers(7, size=512)
x = (rng.normal(size=(7, 18))[y] + 0.7 * rng.normal(size=(512, 18))).astype("float32")
onehot = np.eye(7, dtype="float32")[y]


def objective(y_true, y_pred):
    return tf.nn.softmax_cross_entropy_with_logits(labels=y_true, logits=y_pred)


inputs = keras.Input((18,))
h = keras.layers.Dense(40, activation="relu")(inputs)
h = keras.layers.Dense(7)(h)
outputs = keras.layers.Softmax()(h)
model = keras.Model(inputs, outputs)
model.compile(optimizer="adam", loss=objective, metrics=["categorical_accuracy"])
history = model.fit(x, onehot, batch_size=32, epochs=4, verbose=0)
print("loss", history.history["loss"][-1])
