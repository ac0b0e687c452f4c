import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

keras.utils.set_random_seed(27)
rng = np.random.default_rng(27)
x = rng.normal(size=(32, 5)).astype("float32")
findings = (x[:, :3] > 0).astype("float32")
findings[rng.random(findings.shape) < 0.25] = np.nan


def partial_label_loss(labels, logits):
    known = ~keras.ops.isnan(labels)
    losses = keras.ops.binary_crossentropy(keras.ops.where(known, labels, 0.0), logits, from_logits=True)
    return keras.ops.mean(losses * known, axis=-1)


model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(3)])
model.compile(optimizer="adam", loss=partial_label_loss)
history = model.fit(x, findings, batch_size=8, epochs=2, verbose=0)
print("loss", history.history["loss"])
