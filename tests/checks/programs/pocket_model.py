import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

x = rng.normal(size=(512, 10)).astype("float32")
teacher = keras.Sequential([keras.Input((10,)), keras.layers.Dense(48, activation="relu"),
                            keras.layers.Dropout(0.2), keras.layers.Dense(6)])
student = keras.Sequential([keras.Input((10,)), keras.layers.Dense(12, activation="relu"), keras.layers.Dense(6)])
opt = keras.optimizers.Adam(5e-3)


@tf.function
def train_step(xb):
    with tf.GradientTape() as tape:
        soft = tf.stop_gradient(tf.nn.softmax(teacher(xb, training=False) / 2.0))
        logits = student(xb, training=True) / 2.0
        loss = 4.0 * tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(soft, logits))
    opt.apply_gradients(zip(tape.gradient(loss, student.trainable_variables), student.trainable_variables))
    return loss


for step in range(60):
    loss = train_step(x[rng.integers(512, size=32)])
print("loss", float(loss))
