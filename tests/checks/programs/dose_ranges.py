import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

x = rng.normal(size=(448, 6)).astype("float32")
y = np.sin(x[:, 0]) + 0.5 * x[:, 1]
model = keras.Sequential([
    keras.Input((6,)),
    keras.layers.Dense(40, activation="relu"),
    keras.layers.Dropout(0.2),
    keras.layers.Dense(1),
])
model.compile(optimizer=keras.optimizers.RMSprop(5e-3), loss="mae")
model.fit(x[:384], y[:384], batch_size=32, epochs=5, verbose=0)

held_out = tf.constant(x[384:])
draws = np.stack([model(held_out, training=True).numpy()[:, 0] for _ in range(30)])
print("error", np.abs(draws.mean(0) - y[384:]).mean())
print("spread", draws.std(0).mean())
