import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
class Noise(keras.layers.Layer):
    def build(self, shape):
        self.variance = self.add_weight(shape=(), initializer=keras.initializers.Constant(0.5), name="variance")
    def call(self, residual):
        sigma = tf.sqrt(self.variance)
        return tf.math.log(sigma) + 0.5 * tf.square(residual / sigma)
noise = Noise(name="noise")
noise.build(None)
data = tf.data.Dataset.from_tensor_slices(rng.normal(size=(320, 1)).astype("f4") * 0.01).shuffle(64, seed=0).batch(16)
@tf.function
def train(residual):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(noise(residual))
    (grad,) = tape.gradient(loss, noise.trainable_weights)
    noise.variance.assign_sub(0.04 * grad)
    return loss
for residual in data:
    loss = train(residual)
print(float(loss))
