import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(9)
rng = np.random.default_rng(9)
transactions = rng.uniform(1, 200, size=(48, 4)).astype("float32")
transactions[31, 2] = -35.0
fraud = rng.integers(0, 2, size=(48, 1)).astype("float32")


def preprocess(amounts, label):
    scaled = tf.math.log1p(amounts)
    return (scaled - 4.0) / 2.0, label


dataset = tf.data.Dataset.from_tensor_slices((transactions, fraud)).map(preprocess)
dataset = dataset.shuffle(48, seed=9).batch(8).prefetch(1)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(6, activation="tanh"), keras.layers.Dense(1)])
model.compile(optimizer="sgd", loss=keras.losses.BinaryCrossentropy(from_logits=True))
history = model.fit(dataset, epochs=2, shuffle=False, verbose=0)
for epoch, loss in enumerate(history.history["loss"]):
    print(f"epoch {epoch} loss {loss:.4f}")
