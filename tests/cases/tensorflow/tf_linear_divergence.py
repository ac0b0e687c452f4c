import keras
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(13)
area = rng.uniform(40, 200, size=(32, 2)).astype("float32")
price = area @ np.array([[3.0], [1.5]], "float32")
w = tf.Variable(tf.zeros((2, 1)))
optimizer = keras.optimizers.SGD(0.05)


@tf.function
def train_step():
    with tf.GradientTape() as tape:
        error = area @ w - price
        loss = tf.reduce_mean(tf.square(error))
    optimizer.apply_gradients([(tape.gradient(loss, w), w)])
    return loss


for step in range(9):
    print(f"step {step} loss {float(train_step()):.4g}")
