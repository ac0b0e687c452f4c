import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

x = rng.normal(size=(512, 16)).astype("float32")
y = (x[:, :1] - x[:, 1:2]) * 0.5
policy = "bfloat16"

model = keras.Sequential([
    keras.Input((16,)),
    keras.layers.Dense(32, activation="relu", dtype=policy),
    keras.layers.Dense(1, dtype=policy),
])
model.compile(
    optimizer=keras.optimizers.SGD(2e-4),
    loss="mse",
)
history = model.fit(x, y, batch_size=32, epochs=4, verbose=0)
print("loss", history.history["loss"][-1])
