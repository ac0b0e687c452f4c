import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

data = (rng.normal(size=(512, 3)) @ rng.normal(size=(3, 14))).astype("float32")
encoder = keras.Sequential([keras.Input((14,)), keras.layers.Dense(20, activation="gelu"), keras.layers.Dense(4)])
decoder = keras.Sequential([keras.Input((4,)), keras.layers.Dense(20, activation="gelu"), keras.layers.Dense(14)])
opt = keras.optimizers.Adam(5e-3)


@tf.function
def train_step(batch):
    with tf.GradientTape() as tape:
        rebuilt = decoder(encoder(batch, training=True), training=True)
        loss = tf.reduce_mean(tf.square(rebuilt - batch))
    grads = tape.gradient(loss, encoder.trainable_variables + decoder.trainable_variables)
    opt.apply_gradients(zip(grads, encoder.trainable_variables))
    return loss, tf.linalg.global_norm(grads)


for step in range(60):
    loss, norm = train_step(data[rng.integers(512, size=32)])
print("loss", float(loss), "norm", float(norm))
