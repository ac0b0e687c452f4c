import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

phase = rng.uniform(0, 6.28, size=(512, 1))
clean = np.sin(phase + np.linspace(0, 6.28, 24)).astype("float32")
model = keras.Sequential([keras.Input((24,)), keras.layers.Dense(40, activation="relu"), keras.layers.Dense(24)])
opt = keras.optimizers.Adam(5e-3)
SEED = (3, 11)


def corrupt(batch):
    return batch + tf.random.stateless_normal(tf.shape(batch), seed=SEED, stddev=0.5)


@tf.function
def train_step(batch):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(corrupt(batch), training=True) - batch))
    opt.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
    return loss


for step in range(60):
    loss = train_step(clean[rng.integers(512, size=16)])
print("loss", float(loss))
