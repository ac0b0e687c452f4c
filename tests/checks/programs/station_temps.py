import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

x = rng.normal(size=(70 * 16, 6)).astype("float32")
y = (x[:, :1] + 0.5 * x[:, 1:2] + 0.4 * rng.normal(size=(len(x), 1))).astype("float32")
y[757] = -9999.0
batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(16)
model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(24, activation="elu"), keras.layers.Dense(1)])
opt = keras.optimizers.Adam(5e-3)


@tf.function
def train_step(xb, yb):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(xb, training=True) - yb))
    opt.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
    return loss


losses = []
for xb, yb in batches:
    losses.append(float(train_step(xb, yb)))
print("loss", losses[-1])
